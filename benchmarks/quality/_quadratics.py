"""Constrained quadratics with known optima, and the optimizers that are run on them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

STEP_COUNT = 3000
SHAPE = (8, 5)
NOISE_STD = 0.03
"""The standard deviation of the noise on each entry of a noisy gradient."""


def _make_schedule(learning_rate: float) -> optax.Schedule:
    return optax.cosine_decay_schedule(learning_rate, STEP_COUNT)


OPTIMIZERS = {
    "sgd": optax.sgd(_make_schedule(1.0)),
    "momentum": optax.sgd(_make_schedule(0.1), 0.9),
    "adam": optax.adam(_make_schedule(0.03)),
    "rmsprop": optax.rmsprop(_make_schedule(0.03)),
    "adagrad": optax.adagrad(_make_schedule(0.5)),
    "lion": optax.lion(_make_schedule(0.01), weight_decay=0),
    "muon": optax.contrib.muon(_make_schedule(0.05)),
}


@dataclass(frozen=True)
class Quadratics:
    """`(x - target)' H (x - target) / 2`, with the eigenvalues of `H` between 1/30 and 1."""

    hessians: np.ndarray
    targets: np.ndarray
    initial_points: np.ndarray

    @classmethod
    def sample(cls, seed: int, problem_count: int) -> Self:
        rng, size = np.random.default_rng(seed), np.prod(SHAPE)
        bases = np.linalg.qr(rng.normal(size=(problem_count, size, size))).Q
        hessians = bases * np.geomspace(1, 1 / 30, size) @ bases.mT
        distances = np.geomspace(0.5, 3, problem_count)[:, None, None]
        targets, initial_points = rng.normal(size=(2, problem_count, *SHAPE))
        return cls(hessians, distances * targets, 0.3 * initial_points)

    def compute_relative_gaps(
        self, wrap_optimizer: Callable, optimizer: str, project: Callable
    ) -> tuple[float, float]:
        """Return the maximum of final over initial optimality gap, for exact and noisy gradients.

        The optimum comes from projected gradient descent in float64 with `project`. It runs
        from the initial point and from each result, because a non-convex set has local optima.
        """
        tx = wrap_optimizer(OPTIMIZERS[optimizer])
        initial_points = np.stack([project(initial_point) for initial_point in self.initial_points])

        def train(hessian: Array, target: Array, initial_point: Array, noise_std: Array) -> Array:
            def step(carry: tuple, key: Array) -> tuple[tuple, None]:
                x, state = carry
                gradient = (hessian @ (x - target).ravel()).reshape(SHAPE)
                updates, state = tx.update(
                    gradient + noise_std * jax.random.normal(key, SHAPE), state, x
                )
                return (optax.apply_updates(x, updates), state), None

            keys = jax.random.split(jax.random.key(0), STEP_COUNT)
            return jax.lax.scan(step, (initial_point, tx.init(initial_point)), keys)[0][0]

        train_all = jax.jit(jax.vmap(train, (0, 0, 0, None)))
        exact, noisy = (
            train_all(self.hessians, self.targets, initial_points, jnp.float32(n))
            for n in (0, NOISE_STD)
        )
        relative_gaps = []
        for hessian, target, *points in zip(
            self.hessians, self.targets, initial_points, exact, noisy, strict=True
        ):
            stored_points = np.asarray(points, np.float64)
            # Projecting must remove only float32 rounding, which could make a gap negative.
            points = [project(x) for x in stored_points]
            np.testing.assert_allclose(stored_points, points, atol=1e-5, equal_nan=False)
            initial_loss, *final_losses = (_compute_loss(hessian, target, x) for x in points)
            optimal_loss = min(
                _compute_loss(hessian, target, _run_projected_descent(hessian, target, x, project))
                for x in points
            )
            relative_gaps.append(
                (np.array(final_losses) - optimal_loss) / (initial_loss - optimal_loss)
            )
        return tuple(np.max(relative_gaps, axis=0))


def _compute_loss(hessian: np.ndarray, target: np.ndarray, x: np.ndarray) -> float:
    offset = (x - target).ravel()
    return offset @ hessian @ offset / 2


def _run_projected_descent(
    hessian: np.ndarray, target: np.ndarray, x: np.ndarray, project: Callable
) -> np.ndarray:
    for _ in range(600):
        x = project(x - (hessian @ (x - target).ravel()).reshape(SHAPE))
    return x
