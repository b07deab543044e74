"""Reference projections in NumPy float64, by textbook methods that the library does not use."""

import numpy as np

import projgrad as pg

UNIT_ROUNDOFF = 2.0**-24
"""The unit roundoff of float32."""


def to_float64(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def compute_norm(x, order, axis=None):
    return np.sum(np.abs(to_float64(x)) ** order, axis, keepdims=True) ** (1 / order)


def project_simplex(x, total=1.0, axis=None):
    if axis is None:
        return project_simplex(np.ravel(x), total, 0).reshape(np.shape(x))
    x = np.moveaxis(to_float64(x).astype(np.longdouble), axis, -1)
    x = x - x.max(-1, keepdims=True)
    candidates = (np.cumsum(-np.sort(-x), -1) - total) / np.arange(1, x.shape[-1] + 1)
    return to_float64(np.moveaxis(np.maximum(x - candidates.max(-1, keepdims=True), 0), -1, axis))


def project_l1_ball(x, radius=1.0, axis=None):
    x = to_float64(x)
    return np.where(
        compute_norm(x, 1, axis) <= radius, x, np.sign(x) * project_simplex(abs(x), radius, axis)
    )


def project_l2_ball(x, radius=1.0, axis=None):
    return to_float64(x) * (radius / np.maximum(compute_norm(x, 2, axis), radius))


def project_l2_sphere(x, radius=1.0, axis=None):
    return to_float64(x) * (radius / compute_norm(x, 2, axis))


def compute_polar_factor(x):
    u, _, vh = np.linalg.svd(to_float64(x), full_matrices=False)
    return u @ vh


VECTOR_SETS = {
    pg.sets.L2Ball: project_l2_ball,
    pg.sets.L1Ball: project_l1_ball,
    pg.sets.L2Sphere: project_l2_sphere,
    pg.sets.Simplex: project_simplex,
}

BALL_ORDERS = {pg.sets.L1Ball: 1, pg.sets.L2Ball: 2}
"""The order of each ball's norm. Projections onto these sets are exactly feasible."""

CORE_SET_FACTORIES = {
    "NonNegative": (lambda: pg.sets.NonNegative(), lambda x: np.maximum(to_float64(x), 0)),
    "Box": (lambda: pg.sets.Box(-0.2, 0.3), lambda x: np.clip(to_float64(x), -0.2, 0.3)),
    "L2Ball": (lambda: pg.sets.L2Ball(1.1), lambda x: project_l2_ball(x, 1.1)),
    "L2Ball-per": (lambda: pg.sets.L2Ball(0.7, per=-1), lambda x: project_l2_ball(x, 0.7, 0)),
    "L2Ball-center": (
        lambda: pg.sets.L2Ball(center=0.25),
        lambda x: 0.25 + project_l2_ball(to_float64(x) - 0.25),
    ),
    "L1Ball": (lambda: pg.sets.L1Ball(2.0), lambda x: project_l1_ball(x, 2.0)),
    "L1Ball-center": (
        lambda: pg.sets.L1Ball(center=0.25),
        lambda x: 0.25 + project_l1_ball(to_float64(x) - 0.25),
    ),
    "L2Sphere": (lambda: pg.sets.L2Sphere(), project_l2_sphere),
    "Simplex": (lambda: pg.sets.Simplex(), project_simplex),
    "Simplex-axis": (lambda: pg.sets.Simplex(2.0, axis=1), lambda x: project_simplex(x, 2.0, 1)),
    "Stiefel": (lambda: pg.sets.Stiefel(), compute_polar_factor),
}
"""A factory for each core set, for a matrix input, with its reference projection."""

CORE_SETS = {name: (make(), reference) for name, (make, reference) in CORE_SET_FACTORIES.items()}


def compute_ulp_error(actual, expected, axis=None):
    """Return the maximum error in units of float32 roundoff times each vector's largest entry."""
    scale = np.abs(expected).max(axis, keepdims=True)
    return (
        np.abs(to_float64(actual) - expected) / np.where(scale > 0, scale, 1)
    ).max() / UNIT_ROUNDOFF
