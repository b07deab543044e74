"""Long-only portfolios by Adam, against a published efficient frontier."""

from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import projgrad as pg
from benchmarks.harness.sections import Config, Row, at_most
from benchmarks.quality.convergence import chain_with_projection

DATA_FILES = ("port1.txt", "portef1.txt")
COLUMNS = {
    "Adam with": "{method}",
    "Range of returns": "{min_return:.4f} to {max_return:.4f}",
    "Maximum relative error in variance": "{error:.1e}",
}

STEP_COUNT = 3000
RISK_TOLERANCES = np.geomspace(3e-3, 3, 40)
"""The weight of the return relative to the variance, for each point of the frontier."""


def _read_assets(path: Path) -> tuple[np.ndarray, np.ndarray]:
    asset_count = int(np.loadtxt(path, max_rows=1))
    mean, std = np.loadtxt(path, skiprows=1, max_rows=asset_count, unpack=True)
    row_numbers, column_numbers, values = np.loadtxt(path, skiprows=1 + asset_count, unpack=True)
    i, j, correlation = (
        row_numbers.astype(int) - 1,
        column_numbers.astype(int) - 1,
        np.zeros((asset_count, asset_count)),
    )
    correlation[i, j] = correlation[j, i] = values
    return mean, correlation * np.outer(std, std)


def _optimize_portfolios(
    wrap_optimizer: Callable, mean: np.ndarray, covariance: np.ndarray
) -> np.ndarray:
    tx = wrap_optimizer(
        optax.adam(optax.cosine_decay_schedule(0.01, STEP_COUNT)), pg.sets.Simplex(axis=-1)
    )

    def loss_fn(weights: Array) -> Array:
        return ((weights @ covariance) * weights).sum() - (weights @ mean) @ RISK_TOLERANCES

    def step(carry: tuple, _: None) -> tuple[tuple, None]:
        weights, state = carry
        updates, state = tx.update(jax.grad(loss_fn)(weights), state, weights)
        return (optax.apply_updates(weights, updates), state), None

    initial_weights = jnp.full((len(RISK_TOLERANCES), len(mean)), 1 / len(mean))
    return np.float64(
        jax.lax.scan(step, (initial_weights, tx.init(initial_weights)), length=STEP_COUNT)[0][0]
    )


def generate_rows(config: Config) -> Iterator[Row]:
    assets_path, frontier_path = (config.data_directory / name for name in DATA_FILES)
    mean, covariance = _read_assets(assets_path)
    frontier_returns, frontier_variances = np.loadtxt(frontier_path)[::-1].T
    for name, wrap_optimizer, max_error in (
        ("constrain", pg.constrain, 1e-4),
        ("project_onto", chain_with_projection, None),
    ):
        if not config.is_selected(name):
            continue
        weights = _optimize_portfolios(wrap_optimizer, mean, covariance)
        returns, variances = weights @ mean, ((weights @ covariance) * weights).sum(-1)
        expected_variances = np.interp(returns, frontier_returns, frontier_variances)
        yield {
            "method": name,
            "min_return": returns.min(),
            "max_return": returns.max(),
            "error": np.abs(variances / expected_variances - 1).max(),
            "targets": {"error": at_most(max_error)},
        }
