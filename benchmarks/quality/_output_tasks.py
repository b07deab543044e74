"""Three constraints on a classifier's outputs, on scikit-learn's digits."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits

import projgrad as pg

SEED_COUNT, LEARNING_RATE, HIDDEN_SIZE, TOLERANCE = 5, 0.02, 8, 0.005


class Task(NamedTuple):
    lower: float
    upper: float

    def make_lagrangian(self) -> pg.Lagrangian:
        return pg.Lagrangian(lower_bounds={"value": self.lower}, upper_bounds={"value": self.upper})

    def compute_violation(self, value: Any) -> Any:
        return abs(value - value.clip(self.lower, self.upper))


RECALL, GAP, ACTIVATION = "Recall at FPR <= 0.05", "Positive-rate gap <= 0.02", "Activation = 0.1"
TASKS = {RECALL: Task(-np.inf, 0.05), GAP: Task(-0.02, 0.02), ACTIVATION: Task(0.1, 0.1)}


@functools.cache
def load_splits() -> list[tuple[np.ndarray, ...]]:
    """Return the training, validation and test sets, each with a leading axis for the seeds.

    The label is whether the digit is 5 or more. The group is whether the image's upper half has
    more ink than the median.
    """
    images, digits = load_digits(return_X_y=True)
    ink = images[:, :32].sum(1)
    columns = (images - images.mean(0)) / 16, digits >= 5, ink > np.median(ink)
    rows = np.stack([np.random.default_rng(s).permutation(len(ink)) for s in range(SEED_COUNT)])
    parts = np.split(rows, [1079, 1438], axis=1)
    return [tuple(column[part].astype(np.float32) for column in columns) for part in parts]


def init_params(name: str) -> dict[str, np.ndarray]:
    """Return a linear model, or for the activation task a network with one hidden layer."""
    rng, size = np.random.default_rng(0), HIDDEN_SIZE if name == ACTIVATION else 1
    params = {"w": 0.1 * rng.normal(size=(64, size)), "b": np.zeros(size)}
    if name == ACTIVATION:
        params |= {"v": rng.normal(size=size), "c": np.zeros(())}
    return {key: value.astype(np.float32) for key, value in params.items()}


def predict_positive(scores: Array) -> Array:
    """Return `scores > 0`, with the direct gradient."""
    pairs = jnp.stack([jnp.zeros_like(scores), scores], -1)
    losses = jnp.broadcast_to(jnp.array([0.0, 1.0]), pairs.shape)
    return pg.direct_loss(pairs, losses, pg.oracles.Enumerated(), 1.0, central=True)


def compute_outputs(name: str, params: Any, data: tuple) -> tuple[Array, Array, Array]:
    """Return the loss, the constrained value, and the recall or accuracy."""
    images, labels, groups = data
    hidden = images @ params["w"] + params["b"][None]
    scores = hidden[:, 0] + params.get("group_offset", 0) * (groups - 0.5)
    if name == ACTIVATION:
        scores = jax.nn.sigmoid(hidden) @ params["v"] + params["c"]
    loss = optax.sigmoid_binary_cross_entropy(scores, labels).mean()
    accuracy = ((scores > 0) == labels).mean()
    if name == ACTIVATION:
        return loss, jax.nn.sigmoid(hidden).mean(), accuracy
    predictions = predict_positive(scores)

    def compute_rate(mask: Array) -> Array:
        return predictions @ mask / mask.sum()

    if name == GAP:
        return loss, compute_rate(groups) - compute_rate(1 - groups), accuracy
    return -compute_rate(labels), compute_rate(1 - labels), compute_rate(labels)


def train(
    name: str, data: tuple, step_count: int, batch_size: int | None, loss_fn: Callable | None = None
) -> tuple[Any, Array]:
    """Train with the Lagrangian, or on `loss_fn(params, batch)`. Also return each step's value."""
    lagrangian = TASKS[name].make_lagrangian()
    tx = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, step_count))

    def compute_loss(params: Any, dual_state: Any, batch: tuple) -> tuple[Array, Array]:
        if loss_fn is not None:
            return loss_fn(params, batch), jnp.zeros(())
        loss, value, _ = compute_outputs(name, params, batch)
        return loss + lagrangian.compute_penalty(dual_state, {"value": value}), value

    def take_step(carry: tuple, key: Array) -> tuple:
        params, state, dual_state = carry
        batch = data
        if batch_size is not None:
            rows = jax.random.randint(key, (batch_size,), 0, len(data[0]))
            batch = tuple(column[rows] for column in data)
        gradients, value = jax.grad(compute_loss, has_aux=True)(params, dual_state, batch)
        updates, state = tx.update(gradients, state)
        dual_state = lagrangian.update(dual_state, {"value": value})
        return (optax.apply_updates(params, updates), state, dual_state), value

    params = init_params(name)
    carry = params, tx.init(params), lagrangian.init({"value": 0.0})
    carry, values = jax.lax.scan(take_step, carry, jax.random.split(jax.random.key(0), step_count))
    return carry[0], values
