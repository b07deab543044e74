"""The bias of the beam's gradient against its width, on trees that can be enumerated."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import projgrad as pg
from benchmarks.harness.sections import Config, Row

KEY_FIELDS = "trajectory_count", "width"
EPS_VALUES = {"small": 0.1, "positive": 1.0, "negative": -1.0}
COLUMNS = {"Trajectories": "{trajectory_count}", "Width": "{width}"} | {
    f"eps = {eps:g}": f"{{{name}_bias:.0%}}, {{{name}_angle:.0f}}°"
    for name, eps in EPS_VALUES.items()
}
ACTION_COUNT, SEARCH_COUNT = 3, 20_000


def _compute_objective(logits: Array, rewards: Array, eps: float, horizon: int) -> Array:
    """Return `-log E exp(eps * return) / eps`, by dynamic programming over the tree."""
    values = jnp.zeros(len(logits))
    for _ in range(horizon):
        child_values = jnp.zeros(logits.size).at[: len(logits) - 1].set(values[1:])
        exponents = jax.nn.log_softmax(logits) + eps * rewards + child_values.reshape(logits.shape)
        values = jax.nn.logsumexp(exponents, 1)
    return -values[0] / eps


@jax.jit(static_argnums=(4, 5))
def _compute_mean_gradient(
    logits: Array, rewards: Array, eps: float, keys: Array, horizon: int, width: int
) -> Array:
    def step_fn(key: Array, node: Array, action: Array) -> tuple:
        return ACTION_COUNT * node + action + 1, rewards[node, action], False

    def run_search(key: Array) -> pg.BeamSearchResult:
        return pg.direct_policy_beam_search(
            key, logits.__getitem__, step_fn, 0, eps, horizon=horizon, width=width
        )

    result = jax.vmap(run_search)(keys)
    return jax.grad(lambda x: pg.direct_policy_loss(x.__getitem__, result).mean())(logits)


def generate_rows(config: Config) -> Iterator[Row]:
    keys = jax.random.split(jax.random.key(0), 100 if config.is_small else SEARCH_COUNT)
    for horizon, widths in (3, (2, 4, 8, 16, 27)), (6, (2, 8, 32)):
        shape = (ACTION_COUNT**horizon - 1) // (ACTION_COUNT - 1), ACTION_COUNT
        logits, rewards = np.float32(np.random.default_rng(0).normal(size=(2, *shape)))
        rewards /= horizon**0.5
        for width in widths:
            row = {"trajectory_count": ACTION_COUNT**horizon, "width": width}
            if not config.is_selected(*row.values()):
                continue
            for name, eps in EPS_VALUES.items():
                expected = np.ravel(jax.grad(_compute_objective)(logits, rewards, eps, horizon))
                actual = np.ravel(
                    _compute_mean_gradient(logits, rewards, eps, keys, horizon, width)
                )
                cosine = actual @ expected / (np.linalg.norm(actual) * np.linalg.norm(expected))
                row[f"{name}_bias"] = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
                row[f"{name}_angle"] = np.degrees(np.arccos(min(cosine, 1)))
            yield row
