"""The training loop and model selection that the quality benchmarks share."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

import projgrad as pg
from benchmarks.harness.sections import Row


def fit_params(
    loss_fn: Callable[[Any, Any, Array], Array],
    params: Any,
    tx: optax.GradientTransformation,
    data: Any,
    key: Array,
    *,
    epoch_count: int,
    batch_size: int,
) -> Any:
    """Minimize `loss_fn(params, examples, key)` over shuffled batches, dropping the remainder.

    Returns the parameters after each epoch.
    """
    row_count = len(jax.tree.leaves(data)[0])

    def run_step(carry: tuple, batch_inputs: tuple[Array, Array]) -> tuple[tuple, None]:
        params, state = carry
        indices, key = batch_inputs
        gradient = jax.grad(loss_fn)(params, jax.tree.map(lambda x: x[indices], data), key)
        updates, state = tx.update(gradient, state, params)
        return (optax.apply_updates(params, updates), state), None

    def run_epoch(carry: tuple, key: Array) -> tuple[tuple, Any]:
        keys = jax.random.split(key, row_count // batch_size + 1)
        permutation = jax.random.permutation(keys[0], row_count)
        indices = permutation[: row_count - row_count % batch_size].reshape(-1, batch_size)
        carry, _ = jax.lax.scan(run_step, carry, (indices, keys[1:]))
        return carry, carry[0]

    return jax.lax.scan(run_epoch, (params, tx.init(params)), jax.random.split(key, epoch_count))[1]


def make_oracle_losses(oracle: pg.oracles.Oracle, abs_eps: float) -> dict[str, Callable]:
    """Return the losses that use `oracle`, as functions of `(scores, targets, where, key)`."""

    def make_direct_loss(eps: float) -> Callable:
        return lambda scores, targets, where, key: pg.direct_loss(
            scores, targets, oracle, eps, where=where, key=key
        )

    return {
        "direct, eps > 0": make_direct_loss(abs_eps),
        "direct, eps < 0": make_direct_loss(-abs_eps),
        "hinge": lambda scores, targets, where, _: pg.structured_hinge_loss(
            scores, targets, oracle, where=where
        ),
        "perceptron": lambda scores, targets, where, _: pg.perceptron_loss(
            scores, targets, oracle, where=where
        ),
    }


def select_test_loss(runs: Any) -> float:
    """Return the test loss of the `(validation, test)` pair with the least validation loss."""
    validation_losses, test_losses = np.reshape(runs, (-1, 2)).T
    return test_losses[np.nanargmin(validation_losses)]


def summarize_seeds(field: str, values: Any) -> Row:
    """Return the mean of `values` as `field`, and their standard deviation as `<field>_std`."""
    return {field: np.mean(values), f"{field}_std": np.std(values, ddof=1)}
