"""Each penalty and its matching set, in an Adam step of `constrain`."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import optax

import projgrad as pg
from benchmarks.speed._adam_step import LEARNING_RATE, apply_step

CASES = {
    "L1 / L1Ball": (pg.penalties.L1(0.5), pg.sets.L1Ball(1e4), (2048, 256)),
    "ElasticNet / L1Ball": (pg.penalties.ElasticNet(0.5), pg.sets.L1Ball(1e4), (2048, 256)),
    "GroupL1 / GroupL1Ball": (
        pg.penalties.GroupL1(10.0, group_axis=0),
        pg.sets.GroupL1Ball(1e3, group_axis=0),
        (2048, 256),
    ),
    "Nuclear / NuclearBall": (pg.penalties.Nuclear(5.0), pg.sets.NuclearBall(500.0), (256, 128)),
    "TotalVariation / Monotone": (
        pg.penalties.TotalVariation(0.5, axis=1),
        pg.sets.Monotone(axis=1),
        (64, 512),
    ),
}


def make_step(rule: pg.Constraints, shape: tuple[int, int]) -> tuple[Callable, tuple, list]:
    """Return the step function, its initial carry, and gradients that keep a set active."""
    start, *noise = np.random.default_rng(0).normal(size=(4, *shape)).astype(np.float32)
    tx, params = pg.constrain(optax.adam(LEARNING_RATE), rule), pg.project(start, rule)
    gradients = [jax.device_put(sample - start) for sample in noise]
    step_fn = functools.partial(apply_step, tx)
    return step_fn, (jax.device_put(params), tx.init(params)), gradients
