"""The optimizer step and the constraints that the step benchmarks share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import projections

import projgrad as pg

LEARNING_RATE = 1e-4


def project_stiefel_by_svd(x: Array) -> Array:
    u, _, vh = jnp.linalg.svd(x, full_matrices=False)
    return jnp.matmul(u, vh, precision="highest")


def project_spectral_ball_by_svd(x: Array) -> Array:
    u, singular_values, vh = jnp.linalg.svd(x, full_matrices=False)
    return jnp.matmul(u * jnp.minimum(singular_values, 1), vh, precision="highest")


def map_over_leaves(project: Callable) -> Callable:
    return lambda params: jax.tree.map(project, params)


STEP_CASES = {
    "Box": (
        pg.sets.Box(-0.01, 0.01),
        map_over_leaves(lambda x: projections.projection_box(x, -0.01, 0.01)),
    ),
    "L2Ball, whole tree": (pg.sets.L2Ball(), projections.projection_l2_ball),
    "L2Ball, per unit": (
        {"*": pg.sets.L2Ball(per=-1)},
        map_over_leaves(jax.vmap(projections.projection_l2_ball, 1, 1)),
    ),
    "Simplex, rows": (
        {"*": pg.sets.Simplex(axis=-1)},
        map_over_leaves(jax.vmap(projections.projection_simplex)),
    ),
    "L1Ball, whole tree": (pg.sets.L1Ball(), projections.projection_l1_ball),
    "Stiefel": ({"*": pg.sets.Stiefel()}, map_over_leaves(project_stiefel_by_svd)),
}
"""Each case's constraints, and the peer's projection onto them."""


def apply_step(
    tx: optax.GradientTransformation,
    carry: tuple,
    gradients: Any,
    project_fn: Callable = lambda params: params,
) -> tuple:
    """Update `carry = (params, state)`, then apply `project_fn` to the parameters."""
    params, state = carry
    updates, state = tx.update(gradients, state, params)
    return project_fn(optax.apply_updates(params, updates)), state


def make_optimizers(constraints: pg.Constraints) -> dict[str, optax.GradientTransformation]:
    adam = optax.adam(LEARNING_RATE)
    return {
        "Adam": adam,
        "project_onto": optax.chain(adam, pg.project_onto(constraints)),
        "constrain": pg.constrain(adam, constraints),
    }
