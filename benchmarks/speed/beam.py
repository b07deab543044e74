"""The time of a beam search against `width` independent rollouts of the same MLP policy."""

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array

import projgrad as pg
from benchmarks.harness.sections import Config, Row, at_most
from benchmarks.harness.timing import time_compile, time_interleaved

KEY_FIELDS = "action_count", "width", "search_count"
COLUMNS = {
    "Actions": "{action_count:,}",
    "Width": "{width}",
    "Searches": "{search_count}",
    "Beam": "{seconds:duration}",
    "Rollouts": "{baseline_seconds:duration}",
    "Relative time": "{time_ratio:ratio}",
    "Scratch (MB)": "{scratch_mb:.2f}",
    "Compile (s)": "{compile_seconds:.1f}",
}

STATE_SIZE, HIDDEN_SIZE, HORIZON = 16, 64, 128


def _init_model(action_count: int) -> list[Array]:
    sizes = STATE_SIZE, HIDDEN_SIZE, HIDDEN_SIZE, action_count, STATE_SIZE
    keys = jax.random.split(jax.random.key(0), 4)
    return [
        jax.random.normal(key, shape) / shape[0] ** 0.5
        for key, shape in zip(keys, itertools.pairwise(sizes), strict=True)
    ]


def _compute_logits(model: list[Array], state: Array) -> Array:
    return jax.nn.relu(jax.nn.relu(state @ model[0]) @ model[1]) @ model[2]


def _step_environment(model: list[Array], key: Array, state: Array, action: Array) -> tuple:
    """A nearly free environment, so that it hides none of the search's overhead."""
    return 0.9 * state + model[3][action], state[0], False


def _run_beam(width: int, model: list[Array], key: Array) -> tuple:
    logits_fn, step_fn = (functools.partial(f, model) for f in (_compute_logits, _step_environment))
    result = pg.direct_policy_beam_search(
        key, logits_fn, step_fn, jnp.ones(STATE_SIZE), 1.0, horizon=HORIZON, width=width
    )
    return result.trajectories._replace(keys=None), result.weights


def _run_rollouts(width: int, model: list[Array], key: Array) -> tuple:
    def take_step(state: Array, key: Array) -> tuple:
        action = jax.random.categorical(key, _compute_logits(model, state))
        next_state, reward, _ = _step_environment(model, key, state, action)
        return next_state, (state, action, reward)

    def run_episode(keys: Array) -> tuple:
        states, actions, rewards = jax.lax.scan(take_step, jnp.ones(STATE_SIZE), keys)[1]
        return states, actions, rewards.sum()

    return jax.vmap(run_episode)(jax.random.split(key, (width, HORIZON)))


def _make_batched(function: Callable, width: int, search_count: int) -> Callable:
    function = functools.partial(function, width)
    return jax.vmap(function, (None, 0)) if search_count > 1 else function


def generate_rows(config: Config) -> Iterator[Row]:
    for shape in (4, 8, 1), (4, 8, 32), (4, 64, 1), (18, 16, 1), (1000, 8, 1), (50_000, 8, 1):
        if not config.is_selected(*shape):
            continue
        action_count, width, search_count = shape
        key = jax.random.key(1)
        keys = jax.random.split(key, search_count) if search_count > 1 else key
        arguments = _init_model(action_count), keys
        beam, rollouts = (_make_batched(f, width, search_count) for f in (_run_beam, _run_rollouts))
        executable, compile_seconds = time_compile(beam, *arguments)
        baseline, timing = time_interleaved(
            (rollouts, arguments), unjitted=[(executable, arguments)]
        )
        yield dict(zip(KEY_FIELDS, shape, strict=True)) | {
            "seconds": timing.seconds,
            "baseline_seconds": baseline.seconds,
            "time_ratio": timing.seconds / baseline.seconds,
            "scratch_mb": executable.memory_analysis().temp_size_in_bytes / 1e6,
            "compile_seconds": compile_seconds,
            "targets": {"time_ratio": at_most(2), "scratch_mb": at_most(40)},
        }
