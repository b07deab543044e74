"""The nearest non-negative matrix with given row and column sums, solved in float64.

The projection is `max(x + u[:, None] + v, 0)` for dual variables `u` and `v`. Any such matrix is
the exact projection for its own sums, and no entry is further from the answer than the L1 error of
those sums. That error is the certificate.

Semismooth Newton steps on the dual (Li, Sun and Toh 2020) converge fast from a previous solution,
or near the set. Otherwise the problem is close to a linear program, and an interior-point method
(Mehrotra 1992) takes over, whose iteration count hardly depends on the scales.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from projgrad._core.control_flow import cond, max_over_vmap, while_loop
from projgrad._core.derivatives import attach_jvp
from projgrad._core.dtypes import get_epsilon
from projgrad._core.float64 import call_with_float64
from projgrad._kernels.linalg import invert_small, matmul
from projgrad._kernels.solution import Limits, Solution, encode_status

_MAX_ITERATIONS, _MAX_NEWTON_ITERATIONS = 400, 20
_MAX_NEWTON_SPREAD = 6
"""The mean gap below a row's maximum, in largest sums, up to which a cold start tries Newton."""
_MAX_INVERSE_SIZE = 12

type _Pair = tuple[Array, Array]
"""A value for each row, and one for each column."""


def _add_outer(pair: _Pair) -> Array:
    return pair[0][..., :, None] + pair[1][..., None, :]


def _sum_lines(matrix: Array) -> _Pair:
    return matrix.sum(-1), matrix.sum(-2)


def _factor_laplacian(
    weights: Array, damping: Array | float, *, may_invert: bool = False
) -> Callable[[_Pair], _Pair]:
    """Return a solver for `_sum_lines(weights * _add_outer(p)) + damping * p == target`.

    With `may_invert`, a small system takes an explicit inverse, which is less accurate.
    """
    # Without the relative term, a constant could move from `u` to `v`.
    by_row, by_column = (total * (1 + 1e-13) + damping for total in _sum_lines(weights))
    schur = jnp.diag(by_column) - matmul(weights.T, weights / by_row[:, None])
    if may_invert and len(schur) <= _MAX_INVERSE_SIZE:
        solve_schur = functools.partial(matmul, invert_small(schur))
    else:
        factor = jnp.linalg.cholesky(schur, symmetrize_input=False)
        solve_schur = functools.partial(cho_solve, (factor, True))

    def solve(target: _Pair) -> _Pair:
        v = solve_schur(target[1] - matmul(target[0] / by_row, weights))
        return (target[0] - matmul(weights, v)) / by_row, v

    return solve


class _Marginals(NamedTuple):
    """The required sums, of which the largest is 1."""

    rows: Array
    columns: Array
    tolerance: float

    def compute_residuals(self, matrix: Array) -> _Pair:
        by_row, by_column = _sum_lines(matrix)
        return self.rows - by_row, self.columns - by_column

    def compute_error(self, shifted: Array) -> Array:
        return abs(jnp.concatenate(self.compute_residuals(jnp.maximum(shifted, 0)))).sum()


def _solve_newton(
    x: Array, marginals: _Marginals, duals: _Pair, is_usable: Array, max_iterations: int
) -> tuple[_Pair, Array, Array]:
    """Return the dual variables, the error and the iteration count."""

    def is_running(error: Array) -> Array:
        return is_usable & (error > marginals.tolerance)

    def body_fn(state: tuple) -> tuple:
        duals, error, iteration = state
        # A cold start first projects onto the sums alone, after which the support mostly shrinks.
        shifted = x + _add_outer(duals)
        support = (shifted > 0) | is_cold & (iteration == 0)
        residuals = marginals.compute_residuals(jnp.where(support, shifted, 0))
        ratio = jnp.linalg.norm(jnp.concatenate(residuals)) / norm
        damping = jnp.clip(ratio / 10, 1e-8, 0.1)
        step = _factor_laplacian(support.astype(float), damping, may_invert=True)(residuals)
        duals = jax.tree.map(lambda p, dp: jnp.where(is_running(error), p + dp, p), duals, step)
        return duals, marginals.compute_error(x + _add_outer(duals)), iteration + 1

    is_cold, norm = ~jnp.concatenate(duals).any(), jnp.linalg.norm(jnp.concatenate(marginals[:2]))
    state = duals, marginals.compute_error(x + _add_outer(duals)), jnp.int32(0)
    return while_loop(
        lambda s: max_over_vmap(is_running(s[1])) & (s[2] < max_iterations), body_fn, state
    )


class _InteriorPoint(NamedTuple):
    shifted: Array
    """`x + _add_outer(duals)`. It is updated in place, which keeps entries near 0 accurate."""
    primal: Array
    slack: Array
    duals: _Pair
    is_running: Array
    iteration: Array


def _step_interior(marginals: _Marginals, point: _InteriorPoint) -> _InteriorPoint:
    shifted, primal, slack = point[:3]
    # A sum of 0 would leave no interior.
    floor = marginals.tolerance / 64
    interior = marginals._replace(
        rows=marginals.rows + floor / len(shifted),
        columns=marginals.columns + floor / shifted.shape[1],
    )
    weights, gap = primal / (primal + slack), (primal * slack).mean()
    solve = _factor_laplacian(weights, 1e-200)

    def compute_direction(products: Array) -> tuple[_Pair, Array, Array, Array]:
        """Linearize a change of `primal * slack` by `products`. Also return the longest step."""
        base = (products + primal * (shifted + slack - primal)) / (primal + slack)
        dduals = solve(interior.compute_residuals(primal + base))
        dprimal = base + weights * _add_outer(dduals)
        dslack = (products - slack * dprimal) / primal
        length = 0.999 / jnp.maximum(-dprimal / primal, -dslack / slack).max(initial=0.999)
        return dduals, dprimal, dslack, length

    _, dprimal, dslack, length = compute_direction(-primal * slack)
    centering = (((primal + length * dprimal) * (slack + length * dslack)).mean() / gap) ** 3
    dduals, dprimal, dslack, length = compute_direction(
        centering * gap - primal * slack - dprimal * dslack
    )
    values = jax.tree.map(
        lambda value, change: jnp.where(point.is_running, value + length * change, value),
        tuple(point[:4]),
        (_add_outer(dduals), dprimal, dslack, dduals),
    )
    is_running = point.is_running & (marginals.compute_error(values[0]) > marginals.tolerance)
    return _InteriorPoint._make((*values, is_running, point.iteration + 1))


def _solve_interior(
    x: Array, marginals: _Marginals, is_needed: Array, iteration: Array, max_iterations: int
) -> Solution:
    """Return the shifted matrix and the dual variables."""
    row_max = x.max(1)
    column_max = (x - row_max[:, None]).max(0)
    gaps = column_max[None] - (x - row_max[:, None])
    is_finite = gaps < jnp.inf
    # Entries far below the rest, such as masks, would absorb the others in rounding. They are
    # raised to a cap first, which is exact if they stay out of the support.
    max_cap = 4 * sum(x.shape) * (jnp.where(is_finite, gaps, 0).max() + 1)
    least_gaps = jnp.where(is_finite & (gaps > 0), gaps, jnp.inf).min(1)
    first_cap = jnp.minimum(2.0**20 * (jnp.minimum(least_gaps.min(), max_cap) + 1), max_cap)
    ones = jnp.ones_like(x)

    def solve_capped(state: tuple) -> tuple:
        cap, is_running, last = state
        spread = jnp.minimum(gaps, cap).mean() + 1
        slack = jnp.minimum(gaps, cap) + spread
        primal = jnp.outer(marginals.rows + 1e-9, marginals.columns + 1e-9) / marginals.rows.sum()
        start = -slack, primal, slack, (-row_max, -column_max - spread)
        start = jax.tree.map(lambda new, old: jnp.where(is_running, new, old), start, last[:4])
        point = while_loop(
            lambda point: max_over_vmap(point.is_running) & (point.iteration < max_iterations),
            functools.partial(_step_interior, marginals),
            _InteriorPoint._make((*start, is_running, last.iteration)),
        )
        is_running &= ((gaps > cap) & (point.shifted > 0)).any() & (cap < max_cap)
        return jnp.where(is_running, jnp.minimum(cap * 2.0**40, max_cap), cap), is_running, point

    point = _InteriorPoint(ones, ones, ones, (row_max, column_max), is_needed, iteration)
    cap, _, point = while_loop(
        lambda state: max_over_vmap(state[1]) & (state[2].iteration < max_iterations),
        solve_capped,
        (first_cap, is_needed, point),
    )
    shifted = jnp.where(gaps > cap, -1, point.shifted)
    is_solved = marginals.compute_error(shifted) <= marginals.tolerance
    needs_mask = (~is_finite & (point.shifted > 0)).any() & ~point.is_running & (cap >= max_cap)
    status = encode_status(is_solved, needs_mask | (row_max.min() == -jnp.inf))
    return Solution(shifted, point.duals, point.iteration, status)


def _solve_matrix(limits: Limits, x: Array, duals: _Pair, sums: _Pair) -> Solution:
    dtype, max_iterations = x.dtype, limits.max_iterations or _MAX_ITERATIONS
    x, duals, (rows, columns) = jax.tree.map(lambda part: part.astype(float), (x, duals, sums))
    max_sum = jnp.maximum(rows.max(), columns.max())
    unit = jnp.where(max_sum == 0, 1, max_sum)
    columns *= jnp.where(max_sum == 0, 1, rows.sum() / columns.sum())
    tolerance = limits.tolerance or max(8 * get_epsilon(dtype), 1e-11)
    marginals = _Marginals(rows / unit, columns / unit, tolerance)
    x, duals = jax.tree.map(lambda part: part / unit, (x, duals))

    is_near = (x.max(1, keepdims=True) - x).mean() <= _MAX_NEWTON_SPREAD
    is_usable, limit = is_near | duals[0].any(), min(max_iterations, _MAX_NEWTON_ITERATIONS)
    duals, error, iteration = _solve_newton(x, marginals, duals, is_usable, limit)
    is_solved = (error <= tolerance) | (max_sum == 0)
    solution = Solution(x + _add_outer(duals), duals, iteration, encode_status(is_solved))
    is_needed = ~is_solved & (x < jnp.inf).all() & ~jnp.isnan(max_sum)

    def solve_remaining() -> Solution:
        result = _solve_interior(x, marginals, is_needed, iteration, max_iterations)
        return jax.tree.map(functools.partial(jnp.where, is_needed), result, solution)

    shifted, (u, v), iteration, status = cond(
        max_over_vmap(is_needed), solve_remaining, lambda: solution
    )
    z = jnp.clip(shifted * unit, 0, jnp.minimum(rows[:, None], columns[None]))
    offset = (u.mean() - v.mean()) / 2
    duals = ((u - offset) * unit).astype(dtype), ((v + offset) * unit).astype(dtype)
    return Solution(z.astype(dtype), duals, iteration, status)


def _apply_pseudoinverse(support: Array, target: _Pair) -> _Pair:
    damping, dtype = 1e-9, support.dtype
    solve = _factor_laplacian(support.astype(float), damping)
    target = jax.tree.map(lambda part: part.astype(float), target)
    for _ in range(3):  # Removes the null space, which has one vector for each component.
        target = jax.tree.map(lambda t, p: t - damping * p, target, solve(target))
    return jax.tree.map(lambda part: part.astype(dtype), solve(target))


def _transport_jvp(z: Array, inputs: tuple, tangents: tuple) -> Array:
    support, (dx, drows, dcolumns) = (z > 0).astype(z.dtype), tangents
    by_row, by_column = _sum_lines(support * dx)
    dduals = lax.custom_linear_solve(
        lambda duals: _sum_lines(support * _add_outer(duals)),
        (drows[None] - by_row, dcolumns[None] - by_column),
        lambda _, target: call_with_float64(jax.vmap(_apply_pseudoinverse), support, target),
        symmetric=True,
    )
    return support * (dx + _add_outer(dduals))


def project_transport(x: Array, sums: _Pair, duals: _Pair, limits: Limits) -> Solution:
    """Project each matrix in `x`, of shape `[batch, rows, columns]`.

    Args:
        x: The matrices. An entry of `-inf` gets weight 0.
        sums: The sums of the rows and of the columns, whose totals are equal up to rounding.
        duals: The state of an earlier solution, or zeros: `[batch, rows]` and `[batch, columns]`.
        limits: The tolerance bounds the error of every entry, relative to the largest sum.
    """
    if x.shape[1] < x.shape[2]:  # The factorization is that of the columns.
        solution = project_transport(x.mT, sums[::-1], duals[::-1], limits)
        return solution._replace(point=solution.point.mT, state=solution.state[::-1])
    solve = jax.vmap(functools.partial(_solve_matrix, limits), (0, 0, None))
    z, duals, iteration_counts, status = call_with_float64(solve, x, duals, sums)
    return Solution(attach_jvp(_transport_jvp, z, x, *sums), duals, iteration_counts.max(), status)
