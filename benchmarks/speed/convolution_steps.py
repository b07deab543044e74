"""Adam steps on a He-initialized 3x3x32x32 kernel under `ConvSpectralBall(1.0, (16, 16))`."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

import projgrad as pg
from benchmarks.harness.sections import Config, Row, at_most
from benchmarks.harness.timing import time_call, time_compile

COLUMNS = {
    "Transformation": "{transformation}",
    "Gradient": "{gradient}",
    "Mean step": "{seconds:duration}",
    "Largest norm": "{max_norm:.6f}",
}
KEY_FIELDS = ("transformation", "gradient")
SHAPE, INPUT_SHAPE = (3, 3, 32, 32), (16, 16)


def _train(tx: optax.GradientTransformation, pull: float, step_count: int) -> Row:
    """Each gradient is noise, plus `pull` times the offset from the infeasible initial kernel."""
    rng = np.random.default_rng(0)
    target = np.float32(rng.normal(size=SHAPE) * (2 / np.prod(SHAPE[:-1])) ** 0.5)

    def step_fn(kernel: Array, state: Any, noise: Array) -> tuple[Array, Any]:
        updates, state = tx.update(pull * (kernel - target) + noise, state, kernel)
        return optax.apply_updates(kernel, updates), state

    kernel, state = jax.device_put(target), tx.init(target)
    step, durations, norms = time_compile(step_fn, kernel, state, kernel)[0], [], []
    for noise in np.float32(rng.normal(size=(step_count, *SHAPE)) / 10):
        (kernel, state), seconds = time_call(step, kernel, state, noise)
        spectrum = np.fft.fft2(np.float64(kernel), INPUT_SHAPE, (0, 1))
        durations.append(seconds)
        norms.append(np.linalg.norm(spectrum, 2, (2, 3)).max())
    # The second half of the run presses against the boundary in every step.
    return {"seconds": np.mean(durations[step_count // 2 :]), "max_norm": max(norms)}


def generate_rows(config: Config) -> Iterator[Row]:
    ball, adam = pg.sets.ConvSpectralBall(1.0, INPUT_SHAPE), optax.adam(1e-3)
    transformations = {
        "constrain": pg.constrain(adam, ball),
        "project_onto": optax.chain(adam, pg.project_onto(ball)),
    }
    for name, tx in transformations.items():
        for gradient, pull in ("outward, with noise", 1.0), ("noise", 0.0):
            if config.is_selected(name, gradient):
                row = _train(tx, pull, 4 if config.is_small else 40)
                targets = {"seconds": at_most(5 / 30), "max_norm": at_most(1.0)}
                yield {"transformation": name, "gradient": gradient, **row, "targets": targets}
