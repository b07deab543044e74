"""Environment steps, including those of the search, until 80% success on DoorKey."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import projgrad as pg
from benchmarks.harness.sections import Config, Row
from benchmarks.quality._door_key_task import DoorKey, compute_logits, init_policy

IS_SLOW = True
KEY_FIELDS = ("room", "method")
COLUMNS = {
    "Room": "{room}",
    "Method": "{method}",
    "Median (thousands)": "{median:,.0f}|over {limit:,.0f}",
    "Best": "{minimum:,.0f}|over {limit:,.0f}",
    "Worst": "{maximum:,.0f}|over {limit:,.0f}",
}

EVALUATION_EPISODE_COUNT, TUNING_SEEDS, SEEDS = 200, (100, 101), range(5)
STEP_LIMITS = {DoorKey(8, horizon=100): 3_000_000, DoorKey(16, horizon=200): 6_000_000}
"""The number of steps after which a run is stopped, for each room."""


def _sample_rollouts(task: DoorKey, params: dict, key: Array, episode_count: int) -> tuple:
    """Return states, actions, rewards and an activity mask, for each episode and time step."""

    def run_episode(key: Array) -> tuple:
        def step(carry: tuple, key: Array) -> tuple:
            state, is_active = carry
            action = jax.random.categorical(key, compute_logits(params, state))
            next_state, reward, done = task.step(key, state, action)
            return (next_state, is_active & ~done), (state, action, reward * is_active, is_active)

        keys = jax.random.split(key, task.horizon + 1)
        return jax.lax.scan(step, (task.reset(keys[0]), True), keys[1:])[1]

    return jax.vmap(run_episode)(jax.random.split(key, episode_count))


@dataclass(frozen=True)
class Reinforce:
    """REINFORCE with an entropy bonus, and the batch's mean return-to-go as the baseline."""

    episode_count: int
    is_shaped: bool = False
    """Whether each reward includes the change in the search's bound."""

    def compute_gradient(
        self, task: DoorKey, params: dict, key: Array, entropy_weight: float
    ) -> tuple[dict, Array]:
        states, actions, rewards, is_active = _sample_rollouts(
            task, params, key, self.episode_count
        )
        if self.is_shaped:
            bounds = jax.vmap(jax.vmap(task.compute_bound))(states)
            rewards += 10 * jnp.diff(bounds, append=bounds[:, -1:]) * jnp.roll(is_active, -1, 1)
        returns = jax.lax.cumsum(rewards, 1, reverse=True)
        advantages = (
            returns - returns.sum(0, keepdims=True) / is_active.sum(0, keepdims=True).clip(1)
        ) * is_active

        def loss_fn(params: dict) -> Array:
            log_policy = jax.nn.log_softmax(
                jax.vmap(jax.vmap(functools.partial(compute_logits, params)))(states)
            )
            action_log_probs = jnp.take_along_axis(log_policy, actions[..., None], -1)[..., 0]
            return (
                entropy_weight * (jnp.exp(log_policy) * log_policy).sum(-1) * is_active
                - advantages * action_log_probs
            ).mean()

        return jax.grad(loss_fn)(params), is_active.sum()


@dataclass(frozen=True)
class Direct:
    """One search for each update, which stops at the first improvement."""

    has_bound: bool

    def compute_gradient(
        self, task: DoorKey, params: dict, key: Array, hyperparameters: tuple
    ) -> tuple[dict, Array]:
        eps_per_step, alpha = hyperparameters
        eps = eps_per_step * task.horizon
        reset_key, key = jax.random.split(key)
        result = pg.direct_policy_search(
            key,
            functools.partial(compute_logits, params),
            task.step if self.has_bound else task.step_with_terminal_reward,
            task.reset(reset_key),
            eps,
            horizon=task.horizon,
            budget=10 * task.horizon,
            bound=task.compute_bound if self.has_bound else None,
            alpha=alpha,
            first_improvement=True,
        )

        def loss_fn(params: dict) -> Array:
            return pg.direct_policy_loss(functools.partial(compute_logits, params), result, eps)

        return jax.grad(loss_fn)(params), result.interactions


@functools.partial(jax.jit, static_argnums=(0, 1))
def _train(
    task: DoorKey,
    method: Reinforce | Direct,
    learning_rate: float,
    hyperparameters: object,
    carry: tuple,
    step_limit: int,
) -> tuple:
    def update(carry: tuple) -> tuple:
        params, state, key, step_count = carry
        key, update_key = jax.random.split(key)
        gradient, new_step_count = method.compute_gradient(
            task, params, update_key, hyperparameters
        )
        updates, state = optax.adam(learning_rate).update(gradient, state)
        return optax.apply_updates(params, updates), state, key, step_count + new_step_count

    return jax.lax.while_loop(lambda carry: carry[3] < step_limit, update, carry)


@functools.partial(jax.jit, static_argnums=0)
def _compute_success_rate(task: DoorKey, params: dict, key: Array) -> Array:
    return (_sample_rollouts(task, params, key, EVALUATION_EPISODE_COUNT)[2].sum(1) > 0).mean()


def _count_steps_to_success(task: DoorKey, setting: tuple, seed: int, step_limit: int) -> float:
    """Evaluate after each 20% increase in steps. Return infinity past `step_limit`."""
    init_key, train_key, evaluation_key = jax.random.split(jax.random.key(seed), 3)
    params = init_policy(init_key)
    carry, step_count = (params, optax.adam(1.0).init(params), train_key, jnp.int32(0)), 0
    while step_count < step_limit:
        carry = _train(task, *setting, carry, min(max(int(1.2 * step_count), 30_000), step_limit))
        step_count = int(carry[3])
        key = jax.random.fold_in(evaluation_key, step_count)
        if _compute_success_rate(task, carry[0], key) >= 0.8:
            return step_count
    return np.inf


def _select_setting(task: DoorKey, settings: list[tuple]) -> tuple:
    """Return the setting with the fewest steps on `TUNING_SEEDS`, or the first if all fail."""
    best_setting, min_total_steps = settings[0], len(TUNING_SEEDS) * STEP_LIMITS[task]
    for setting in settings:
        total_steps = 0
        for seed in TUNING_SEEDS:
            if total_steps < min_total_steps:
                total_steps += _count_steps_to_success(
                    task, setting, seed, min(min_total_steps - total_steps, STEP_LIMITS[task])
                )
        if total_steps < min_total_steps:
            best_setting, min_total_steps = setting, total_steps
    return best_setting


def _make_search_spaces() -> dict[str, list[tuple]]:
    def make_grid(methods: list, hyperparameters: tuple) -> list[tuple]:
        return list(itertools.product(methods, (3e-3, 1e-2, 1e-3), hyperparameters))

    entropy_weights = 1e-3, 0.0, 1e-2
    return {
        "Direct, with the bound": make_grid([Direct(True)], ((2.0, 4.0), (0.5, 12.0), (2.0, 1.0))),
        "Direct, no bound": make_grid([Direct(False)], ((2.0, 1.0), (10.0, 1.0))),
        "REINFORCE": make_grid([Reinforce(16), Reinforce(4)], entropy_weights),
        "REINFORCE, shaped by the bound": make_grid(
            [Reinforce(16, True), Reinforce(4, True)], entropy_weights
        ),
    }


def generate_rows(config: Config) -> Iterator[Row]:
    for task, step_limit in STEP_LIMITS.items():
        for name, settings in _make_search_spaces().items():
            labels = {"room": f"{task.side}x{task.side}", "method": name}
            if not config.is_selected(*labels.values()):
                continue
            setting = settings[0] if config.is_small else _select_setting(task, settings)
            run_limit = 2000 if config.is_small else step_limit
            step_counts = [
                _count_steps_to_success(task, setting, seed, run_limit) for seed in SEEDS
            ]
            statistics = {
                "median": np.median(step_counts),
                "minimum": min(step_counts),
                "maximum": max(step_counts),
                "limit": run_limit,
            }
            yield labels | {
                field: steps / 1000 if steps < np.inf else None
                for field, steps in statistics.items()
            }
