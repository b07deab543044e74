"""Projection of a batch of vectors onto a polyhedron, and its derivative."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from projgrad._core.dtypes import compute_binary_scale, get_epsilon
from projgrad._core.float64 import call_with_float64
from projgrad._kernels.active_set import Constraints, factor_basis, solve_active_set
from projgrad._kernels.linalg import matmul
from projgrad._kernels.solution import Limits, Solution

_MAX_CHUNK_SIZE = 2**22
"""The most entries that the factorizations of the vectors in one loop may have."""


def _map_chunks(fn: Callable[..., Any], rows: Array, *batches: Array) -> Any:
    chunk_size = max(_MAX_CHUNK_SIZE // (min(rows.shape) * rows.shape[1]), 1)
    batches = tuple(batch.astype(float) for batch in batches)
    if len(batches[0]) == 1:  # Under `vmap`, slices would be gathers.
        return jax.tree.map(lambda result: result[None], fn(*(batch[0] for batch in batches)))
    if len(batches[0]) <= chunk_size:
        return jax.vmap(fn)(*batches)
    return lax.map(lambda arguments: fn(*arguments), batches, batch_size=chunk_size)


def _normalize(rows: Array, lower: Array, upper: Array, tolerance: float) -> tuple:
    """Return the `Constraints`, and the norms of the rows."""
    # An entry with a short mantissa, such as a small integer, is taken as exact.
    is_exact = lax.reduce_precision(rows, jnp.finfo(rows.dtype).nexp, 10) == rows
    relative_error = jnp.where(is_exact, 0, get_epsilon(rows.dtype) / 2)
    rows, lower, upper = (part.astype(float) for part in (rows, lower, upper))
    norms = jnp.maximum(jnp.linalg.norm(rows, axis=1), 1)
    rows = rows / norms[:, None]
    gram = matmul(rows, rows.T) if len(rows) <= rows.shape[1] else None
    row_error = abs(rows) * relative_error
    return Constraints(rows, lower / norms, upper / norms, row_error, gram, tolerance), norms


def _solve_batch(
    tolerance: float,
    max_iterations: int,
    x: Array,
    signs: Array,
    inequalities: tuple[Array, Array, Array],
) -> Solution:
    constraints, norms = _normalize(*inequalities, tolerance)
    z, point, iteration_count, status = _map_chunks(
        lambda x, signs: solve_active_set(constraints, x, signs, max_iterations),
        constraints.rows,
        x,
        signs,
    )
    # Entries that only the solver's rounding separates from zero are zero.
    z = jnp.where(abs(z) < 2.0**-50 * abs(z).max(1, keepdims=True), 0, z)
    state = (point.multipliers / norms[None]).astype(x.dtype), point.signs.astype(x.dtype)
    return Solution(z.astype(x.dtype), state, iteration_count.max(), status)


def _solve_kkt_batch(rows: Array, signs: Array, first: Array, second: Array) -> tuple[Array, Array]:
    """Solve `dz + dm @ rows == first` and `where(is_active, rows @ dz, dm) == second`."""
    constraints, norms = _normalize(rows, jnp.zeros(len(rows)), jnp.zeros(len(rows)), 0.0)

    def solve(signs: Array, first: Array, second: Array) -> tuple[Array, Array]:
        basis = factor_basis(constraints, abs(signs), 0.0)
        shift = matmul(matmul(basis.rows, first) - (second / norms)[basis.indices], basis.inverse)
        dm = jnp.zeros(len(signs)).at[basis.indices].set(matmul(basis.inverse, shift))
        return first - shift, jnp.where(signs == 0, second, dm / norms)

    results = _map_chunks(solve, rows, signs, first, second)
    return results[0].astype(first.dtype), results[1].astype(first.dtype)


def get_entry_bounds(rows: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Return the bounds on each entry that the rows with one non-zero coefficient give."""
    rows, lower, upper = lax.stop_gradient((rows, lower, upper))
    is_bound = (rows != 0) & ((rows != 0).sum(1, keepdims=True) == 1)
    ends = lower[:, None] / rows, upper[:, None] / rows
    low = jnp.where(is_bound, jnp.minimum(*ends), -jnp.inf).max(0, initial=-jnp.inf)
    high = jnp.where(is_bound, jnp.maximum(*ends), jnp.inf).min(0, initial=jnp.inf)
    return jnp.minimum(low, high) + 0, high


def project_polyhedron(
    x: Array,
    rows: Array,
    lower: Array,
    upper: Array,
    signs: Array,
    limits: Limits,
) -> Solution:
    """Project each `x[i]` onto `lower <= rows @ z <= upper`.

    Args:
        x: The vectors, of shape `[batch, length]`.
        rows: The coefficients, of shape `[row_count, length]`.
        lower: The lower bounds, of shape `[row_count]`. They may be `-inf`.
        upper: The upper bounds. A row with equal bounds is an equation.
        signs: The state of an earlier solution, or zeros, of shape `[batch, row_count]`.
        limits: The iteration limit of both methods together, and `Constraints.tolerance`.
    """
    tolerance = limits.tolerance or 64 * get_epsilon(x.dtype)
    max_iterations = limits.max_iterations or 100 + 10 * sum(rows.shape)
    scale = compute_binary_scale(abs(rows).max(1))
    rows, lower, upper = rows * scale[:, None], lower * scale, upper * scale
    solve = functools.partial(_solve_batch, tolerance, max_iterations)
    finite_x = jnp.where(jnp.isfinite(x), x, 0)
    solution = call_with_float64(solve, finite_x, signs, (rows, lower, upper))
    multipliers, signs = solution.state
    low, high = get_entry_bounds(rows, lower, upper)

    def compute_kkt_residuals(point: tuple[Array, Array]) -> tuple[Array, Array]:
        z, multipliers = point
        targets = jnp.where(signs > 0, upper[None], jnp.where(signs < 0, lower[None], 0))
        gradient = z - x + matmul(jnp.where(signs == 0, 0, multipliers), rows)
        return gradient, jnp.where(signs == 0, multipliers, matmul(z, rows.T) - targets)

    def solve_kkt(_: Any, residuals: tuple[Array, Array]) -> tuple[Array, Array]:
        return call_with_float64(_solve_kkt_batch, rows, signs, *residuals)

    z, _ = lax.custom_root(
        compute_kkt_residuals,
        (jnp.clip(solution.point, low[None], high[None]), multipliers),
        lambda _, point: point,
        lambda matvec, target: lax.custom_linear_solve(matvec, target, solve_kkt, symmetric=True),
    )
    is_finite = jnp.isfinite(x).all(1, keepdims=True)
    return solution._replace(point=jnp.where(is_finite, z, jnp.nan), state=signs)
