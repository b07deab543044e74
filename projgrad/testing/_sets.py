"""The contract test of a set."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from projgrad._core.dtypes import get_epsilon
from projgrad.constraints import project, violation
from projgrad.sets import AbstractSet, Set


def _check_at_most(errors: np.ndarray, limits: np.ndarray, inputs: Any, message: str) -> None:
    if (failed := np.flatnonzero(~(errors <= limits))).size:
        i = failed[0]
        raise AssertionError(
            f"{message}: error {errors[i]:.3g}, limit {limits[i]:.3g}.\n{inputs[i]}"
        )


def check_set(
    constraint: Set,
    shape: Sequence[int],
    *,
    reference: Callable[[np.ndarray], np.ndarray] | None = None,
    dtypes: Sequence[DTypeLike] = (jnp.float32, jnp.bfloat16, jnp.float16),
    tolerance: float = 1e-4,
    trials: int = 8,
    seed: int = 0,
) -> None:
    """Check that `constraint.project` is a Euclidean projection, under `jit` and `vmap`.

    For random inputs `x` of scale 0.1, 1 and 10, the result `z` must keep the shape, be finite,
    be its own projection and have no violation. No other projection `y`, of a point near
    `z` or of another input, may be nearer to `x`. For an `AbstractSet` whose `is_convex` is true,
    `<x - z, y - z> <= 0` must hold too.

    Args:
        constraint: A set from `pg.sets`, an `AbstractSet`, or an object with a `project` method.
        shape: The shape of one input.
        reference: An independent projection of a float64 NumPy array, which `z` must match. Only
            this shows that `constraint` describes the intended set.
        dtypes: The dtypes whose results must match float32's, up to their rounding.
        tolerance: The allowed error, relative to the largest entry of `x` or `z`.
        trials: The number of inputs of each scale.
        seed: The seed of the inputs.

    Raises:
        AssertionError: With the first property that fails, and the input for which it does.

    Examples:
        >>> check_set(pg.sets.NonNegative(), (3,), reference=lambda x: x.clip(0))
    """
    project_batch = jax.jit(jax.vmap(lambda x: project(x, constraint)))

    def project_rows(rows: np.ndarray, dtype: DTypeLike = jnp.float32) -> np.ndarray:
        result = project_batch(jnp.asarray(rows.reshape(-1, *shape), dtype))
        return np.asarray(result, np.float64).reshape(rows.shape)

    noise = np.random.default_rng(seed).normal(size=(9, 3 * trials, int(np.prod(shape))))
    # Inputs with 8 significant bits are exact in every dtype.
    x = (noise[0] * np.repeat([0.1, 1, 10], trials)[:, None]).astype(jnp.bfloat16).astype(float)
    z, inputs = project_rows(x), x.reshape(-1, *shape)
    _check_at_most(np.sum(~np.isfinite(z), 1), np.zeros(len(z)), inputs, "Non-finite projection")
    scale = np.maximum(abs(x).max(1), abs(z).max(1))

    def check(errors: np.ndarray, message: str, tolerance: float = tolerance) -> None:
        _check_at_most(errors.reshape(len(x), -1).max(1), tolerance * scale, inputs, message)

    check(abs(project_rows(z) - z), "The projection is not idempotent")
    violations = jax.vmap(lambda z: violation(z, constraint))(np.float32(z).reshape(inputs.shape))
    check(np.asarray(violations), "The projection has a violation")
    if reference is not None:
        check(abs(np.reshape(list(map(reference, inputs)), x.shape) - z), "The reference differs")
    distance = np.linalg.norm(x - z, axis=1)
    nearby = [project_rows(z + 0.05 * abs(z).max(1, keepdims=True) * n) for n in noise[1:]]
    for y in [*nearby, z[::-1]]:
        check(distance - np.linalg.norm(x - y, axis=1), "Another point of the set is nearer")
        if isinstance(constraint, AbstractSet) and constraint.is_convex:
            overlap = ((x - z) * (y - z)).sum(1) / (scale * x.shape[1] ** 0.5)
            check(overlap, "The set is not convex, or the projection is not Euclidean")
    for dtype in dtypes:
        limit = tolerance + 4 * get_epsilon(dtype)
        check(abs(project_rows(x, dtype) - z), f"The {np.dtype(dtype)} result differs", limit)
