"""Both policy searches against independent rollouts, on a tabular task and on a language model."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array

import projgrad as pg
from benchmarks.harness.cases import Case, sample_normal
from benchmarks.harness.sections import Config

TABLE_SHAPE, HORIZON, BUDGET, WIDTH = (500, 4), 20, 200, 8
HIDDEN_SIZE = 256

type Model = tuple[Callable, Callable, Array]
"""`logits_fn`, `step_fn` and the initial state."""


def _make_table_model(logits: Array, rewards: Array, transitions: Array) -> Model:
    def step_fn(key: Array, state: Array, action: Array) -> tuple:
        return transitions[state, action], rewards[state, action], False

    return logits.__getitem__, step_fn, jnp.int32(0)


def _make_language_model(embedding: Array, recurrent: Array) -> Model:
    def step_fn(key: Array, hidden: Array, token: Array) -> tuple:
        return jnp.tanh(hidden @ recurrent + embedding[token]), hidden[0], False

    return lambda hidden: embedding @ hidden / HIDDEN_SIZE**0.5, step_fn, embedding[0]


def _sample_rollouts(key: Array, logits_fn: Callable, step_fn: Callable, state: Array) -> tuple:
    def take_step(state: Array, key: Array) -> tuple:
        action = jax.random.categorical(key, logits_fn(state))
        state, reward, _ = step_fn(key, state, action)
        return state, (action, reward)

    scan_fn = functools.partial(jax.lax.scan, take_step, state)
    actions, rewards = jax.vmap(scan_fn)(jax.random.split(key, (WIDTH, HORIZON)))[1]
    return actions, rewards.sum(1)


def _run_beam(key: Array, *model: Callable | Array) -> tuple:
    result = pg.direct_policy_beam_search(key, *model, 1.0, horizon=HORIZON, width=WIDTH)
    return result.trajectories.actions, result.trajectories.total_reward, result.weights


def _run_astar(key: Array, *model: Callable | Array) -> tuple:
    result = pg.direct_policy_search(key, *model, 1.0, horizon=HORIZON, budget=BUDGET)
    return result.direct.actions, result.sampled.actions, result.direct.total_reward


def _run_batch(method: Callable, make_model: Callable, keys: Array, *arrays: Array) -> tuple:
    return jax.vmap(lambda key: method(key, *make_model(*arrays)))(keys)


def generate_cases(config: Config) -> Iterator[Case]:
    def make_table_arguments() -> tuple:
        keys = jax.random.split(jax.random.key(0), 4 if config.is_small else 1024)
        transitions = jax.random.randint(jax.random.key(1), TABLE_SHAPE, 0, TABLE_SHAPE[0])
        return keys, sample_normal(TABLE_SHAPE, 2), sample_normal(TABLE_SHAPE, 3), transitions

    def make_language_arguments() -> tuple:
        prompt_count, token_count = (2, 100) if config.is_small else (32, 50_000)
        recurrent = sample_normal((HIDDEN_SIZE, HIDDEN_SIZE), 2) / HIDDEN_SIZE**0.5
        keys = jax.random.split(jax.random.key(0), prompt_count)
        return keys, sample_normal((token_count, HIDDEN_SIZE), 1), recurrent

    methods: dict[str, Callable] = {
        f"{WIDTH} rollouts": _sample_rollouts,
        f"beam of width {WIDTH}": _run_beam,
        f"A* search of {BUDGET} steps": _run_astar,
    }
    for group, make_model, make_arguments in (
        ("1,024 episodes, 4 actions", _make_table_model, make_table_arguments),
        ("32 prompts, 50,000 actions", _make_language_model, make_language_arguments),
    ):
        for name, method in methods.items():
            yield Case(
                group, name, functools.partial(_run_batch, method, make_model), make_arguments
            )
