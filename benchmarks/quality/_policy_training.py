"""Counting the environment steps that a policy gradient needs, with equal tuning for all."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.harness.sections import Config, Row, at_most

COLUMNS = {
    "Method": "{method}",
    "Selected setting": "{setting}",
    "Median of 5 seeds": "{median_of_5:,.0f}|over {step_limit:,}",
    "Median of 25": "{median_of_25:,.0f}|over {step_limit:,}",
    "Quartiles of 25": "{lower_quartile:,.0f} to {upper_quartile:,.0f}",
    "Relative steps, 5 and 25 seeds": "{ratio_of_5:ratio}, {ratio_of_25:ratio}",
}
TRAJECTORY_COUNTS = 2, 4, 8
TEST_SEEDS, TUNING_SEEDS = np.arange(25), np.arange(100, 112)


class Task(NamedTuple):
    """A task whose policy succeeds once `is_solved(params, key)`, which costs no counted step."""

    init_params: Callable[[Array], Any]
    is_solved: Callable[[Any, Array], Array]
    learning_rates: Sequence[float]
    step_limit: int


class Method(NamedTuple):
    """`compute_loss(params, key, trajectory_count, option)` returns a loss and a step count."""

    name: str
    compute_loss: Callable[..., tuple[Array, Array]]
    option_name: str
    options: Sequence[float]


@jax.jit(static_argnums=(0, 1, 2))
def _count_steps(
    task: Task, method: Method, trajectory_count: int, rate: float, option: float, seed: int
) -> Array:
    """Train with Adam until the task is solved. Return the steps, or infinity past the limit."""
    tx = optax.adam(rate)

    def update(carry: tuple) -> tuple:
        params, opt_state, key, step_count, _ = carry
        key, loss_key, evaluation_key = jax.random.split(key, 3)
        gradient_fn = jax.grad(method.compute_loss, has_aux=True)
        gradient, new_step_count = gradient_fn(params, loss_key, trajectory_count, option)
        updates, opt_state = tx.update(gradient, opt_state)
        params = optax.apply_updates(params, updates)
        is_solved = task.is_solved(params, evaluation_key)
        return params, opt_state, key, step_count + new_step_count, is_solved

    init_key, key = jax.random.split(jax.random.key(seed))
    params = task.init_params(init_key)
    *_, step_count, is_solved = jax.lax.while_loop(
        lambda carry: ~carry[4] & (carry[3] < task.step_limit),
        update,
        (params, tx.init(params), key, 0, False),
    )
    return jnp.where(is_solved, step_count, jnp.inf)


def _select_setting(count_steps: Callable, settings: list[tuple], step_limit: int) -> tuple:
    """Return the setting with the fewest steps on `TUNING_SEEDS`. A failure counts as the limit."""
    best_setting, min_total = settings[0], np.inf
    for setting in settings:
        total = 0
        for seed in TUNING_SEEDS:
            if total < min_total:
                total += min(float(count_steps(*setting, seed)), step_limit)
        if total < min_total:
            best_setting, min_total = setting, total
    return best_setting


def compare_methods(
    config: Config, task: Task, methods: Sequence[Method], max_ratio: float
) -> Iterator[Row]:
    """Yield a row for each method. The first is the baseline, and the last has the target."""
    baseline_medians = None
    task = task._replace(step_limit=500) if config.is_small else task
    for method in methods:
        count_steps = functools.partial(_count_steps, task, method)
        settings = list(itertools.product(TRAJECTORY_COUNTS, task.learning_rates, method.options))
        settings = settings[:1] if config.is_small else settings
        setting = _select_setting(count_steps, settings, task.step_limit)
        step_counts = [float(count_steps(*setting, seed)) for seed in TEST_SEEDS]
        medians = float(np.median(step_counts[:5])), float(np.median(step_counts))
        baseline_medians = baseline_medians or medians
        target = at_most(max_ratio if method is methods[-1] else None)
        yield {
            "method": method.name,
            "setting": "{} trajectories, rate {:g}, {name} {:g}".format(
                *setting, name=method.option_name
            ),
            "step_limit": task.step_limit,
            "median_of_5": medians[0],
            "median_of_25": medians[1],
            "lower_quartile": np.quantile(step_counts, 0.25, method="nearest"),
            "upper_quartile": np.quantile(step_counts, 0.75, method="nearest"),
            "ratio_of_5": medians[0] / baseline_medians[0],
            "ratio_of_25": medians[1] / baseline_medians[1],
            "targets": {"ratio_of_5": target, "ratio_of_25": target},
        }
