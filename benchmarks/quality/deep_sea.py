"""DeepSea: the rate of reaching a goal whose return has mean 0 and high variance, by eps."""

import functools
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure

import projgrad as pg
from benchmarks.harness.sections import Config, Row

IS_SLOW = True
COLUMNS = {"eps": "{eps:g}", "Goal rate": "{goal_rate:.3f}"}

HORIZON, EPISODE_COUNT, LEARNING_RATE, WINDOW_COUNT = 4, 400_000, 1e-3, 20
ABS_EPS_VALUES = np.array([0.13, 0.5, 1, 2, 4])
PLOT_PATH = Path("build/deep_sea.png")


def _step_environment(key: Array, state: tuple[Array, Array], action: Array) -> tuple:
    row, column = state[0] + 1, jnp.maximum(state[1] + 2 * action - 1, 0)
    return (
        (row, column),
        jnp.where(column == HORIZON, 1 + 10 * jax.random.normal(key), -action / 3),
        False,
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _compute_goal_rates(eps: Array, episode_count: int, learning_rate: float) -> Array:
    """Return the fraction of sampled episodes that reach the goal, for each eps and window."""
    tx = optax.adam(learning_rate)

    def run_episode(eps: Array, carry: tuple, key: Array) -> tuple[tuple, Array]:
        logits, state = carry
        result = pg.direct_policy_search(
            key, logits.__getitem__, _step_environment, (0, 0), eps, horizon=HORIZON, budget=30
        )
        gradient = jax.grad(lambda table: pg.direct_policy_loss(table.__getitem__, result, eps))(
            logits
        )
        updates, state = tx.update(gradient, state)
        return (logits + updates, state), result.sampled.actions.all()

    def train(eps: Array) -> Array:
        logits, keys = (
            jnp.zeros((HORIZON + 1, HORIZON + 1, 2)),
            jax.random.split(jax.random.key(0), episode_count),
        )
        _, is_success = jax.lax.scan(
            functools.partial(run_episode, eps), (logits, tx.init(logits)), keys
        )
        return is_success.reshape(WINDOW_COUNT, -1).mean(1)

    return jax.lax.map(train, eps)


def _save_plot(eps: np.ndarray, rates: np.ndarray) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for sign, color, label in (1, "tab:red", "eps > 0"), (-1, "tab:blue", "eps < 0"):
        has_sign = np.sign(eps) == sign
        lines = left.plot(
            np.arange(1, WINDOW_COUNT + 1) * EPISODE_COUNT / WINDOW_COUNT / 1000,
            rates[has_sign].T,
            color=color,
            lw=1,
        )
        lines[0].set_label(label)
        right.plot(eps[has_sign], rates[has_sign, -1], "o-", color=color)
    left.set(
        xlabel="thousands of episodes",
        ylabel="goal rate",
        ylim=(-0.03, 0.7),
        title="During training",
    )
    right.set(xlabel="eps", title="At the end")
    left.legend()
    PLOT_PATH.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT_PATH, dpi=100)


def generate_rows(config: Config) -> Iterator[Row]:
    eps_values = np.concatenate([-ABS_EPS_VALUES[::-1], ABS_EPS_VALUES])
    episode_count = 200 if config.is_small else EPISODE_COUNT
    goal_rates = np.asarray(_compute_goal_rates(eps_values, episode_count, LEARNING_RATE))
    _save_plot(eps_values, goal_rates)
    for eps, goal_rate in zip(eps_values, goal_rates[:, -1], strict=True):
        yield {"eps": eps, "goal_rate": goal_rate}
