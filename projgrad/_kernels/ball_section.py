"""Projection onto the part of a set that lies in a ball, by a search for the ball's multiplier."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from projgrad._core.control_flow import max_over_vmap, while_loop
from projgrad._core.rounding import add_toward_center, clip
from projgrad._kernels.box_section import Section, bisect_floats, project_section
from projgrad._kernels.vectors import Vectors

_SECANT_ITERATIONS, _MAX_ITERATIONS = 30, 100
_MARGIN = 12
"""In eps, how far below the radius a search aims, to cover the rounding of its sums."""


def project_l1_box(x: Vectors, center: Any, radius: Array, lower: Any, upper: Any) -> Vectors:
    """Project onto an L1 ball and a box. The result is NaN if they are disjoint."""
    center = x.map(lambda v, c: jnp.array(c, v.dtype, ndmin=v.ndim), center)
    nearest, farthest = (v.map(clip, lower, upper) for v in (center, x))
    low, high = abs(nearest - center), abs(farthest - center)
    min_total = x.map(lambda v, low: jnp.broadcast_to(low, v.shape), low).sum()
    total = radius - _MARGIN * x.eps * jnp.maximum(jnp.minimum(radius, 1e37) - min_total, 0)
    section = Section(low, high, 1.0, total)
    distances = project_section(abs(x - center), section, slack=_MARGIN / 2 * x.eps)
    offsets = (farthest - center).map(jnp.sign) * distances
    z = offsets.map_components(add_toward_center, center).map(clip, lower, upper)
    z = farthest.where(distances.map(jnp.greater_equal, high), z)
    # Where both ends are equal, the derivative depends on whether the ball binds.
    is_active = high.sum() > total
    return nearest.where(distances.map(lambda d, low: is_active & (d <= low), low), z)


class _Search(NamedTuple):
    fraction: Array
    last_fraction: Array
    last_excess: Array
    low: Array
    high: Array
    target: Array
    is_done: Array
    iteration: Array


def _find_fraction(compute_excess: Callable[[Array], Array], zero: Array, eps: float) -> Array:
    """Return a root in [0, 1] of an increasing function, 1 if it is negative, or else NaN.

    It is piecewise linear in the square of its argument for a polyhedron, so that is the variable
    of the secant steps. The first two iterations evaluate the ends.
    """

    def body_fn(s: _Search) -> _Search:
        fraction, excess = s.fraction, compute_excess(s.fraction)
        is_first, is_second = s.iteration == 0, s.iteration == 1
        target = jnp.where(is_second, 2 * _MARGIN * eps * excess, s.target)
        is_found = jnp.where(is_second, excess >= -4 * eps, abs(excess - target) <= -target / 2)
        is_found = jnp.where(is_first, excess <= -_MARGIN / 2 * eps, is_found) | jnp.isnan(excess)
        is_invalid = jnp.isnan(excess) | is_second & (excess > 2 * _MARGIN * eps)
        is_above = excess > target
        low = jnp.where(is_above | is_first, s.low, fraction)
        high = jnp.where(is_above, fraction, s.high)
        unit = jnp.maximum(fraction, s.last_fraction)
        square, last_square = (fraction / unit) ** 2, (s.last_fraction / unit) ** 2
        weight = (excess - target) / (excess - s.last_excess)
        secant = unit * jnp.sqrt(square + weight * (last_square - square))
        is_usable = (low < secant) & (secant < high) & (s.iteration < _SECANT_ITERATIONS)
        guess = jnp.where(is_usable, secant, bisect_floats(low, high))
        is_closed = ~is_first & ((high - low <= 4 * eps * high) | (guess <= low))
        guess = jnp.where(is_first, 0, jnp.where(is_closed, low, guess))
        guess = jnp.where(is_found, jnp.where(is_invalid, jnp.nan, fraction), guess)
        is_done = s.is_done | is_found | is_closed
        guess = jnp.where(s.is_done, fraction, guess)
        return _Search(guess, fraction, excess, low, high, target, is_done, s.iteration + 1)

    state = _Search(zero + 1, zero, zero, zero, zero + 1, zero, zero != 0, jnp.int32(0))
    return while_loop(
        lambda s: max_over_vmap(~s.is_done) & (s.iteration < _MAX_ITERATIONS), body_fn, state
    ).fraction


def project_l2_section(
    x: Vectors, center: Any, radius: Array, project: Callable[[Vectors], Vectors]
) -> Vectors:
    """Project onto an L2 ball and a convex set. The result is NaN if they are disjoint.

    It is `project(center + fraction * (x - center))`, for the largest fraction up to 1 at which
    that is in the ball.
    """
    unit = 1 / jnp.maximum(radius, jnp.finfo(x.dtype).tiny)

    def project_fraction(fraction: Array) -> Vectors:
        shrunk = ((x - center) * fraction).where(fraction != 0, 0) + center
        return project(x.where(fraction == 1, shrunk))

    def compute_squares(fraction: Array) -> Vectors:
        return ((project_fraction(fraction) - center) * unit).map(lambda v: (v * v.conj()).real)

    zero = jnp.zeros(x.reduced_shape, x.dtype)
    fraction = _find_fraction(lambda f: compute_squares(f).sum_fused()[0] - 1, zero, x.eps)
    is_active = (fraction > 0) & (fraction < 1)

    def solve_tangent(matvec: Callable[[Array], Array], target: Array) -> Array:
        slope = matvec(jnp.ones_like(fraction))
        return target / jnp.where(slope > 0, slope, jnp.inf)

    # The root is a factor, so that its derivative has the same scale for any fraction.
    factor = lax.custom_root(
        lambda factor: compute_squares(jnp.where(is_active, fraction * factor, 0)).sum(),
        jnp.ones_like(fraction),
        lambda _, factor: factor,
        solve_tangent,
    )
    z = project_fraction(jnp.where(is_active, fraction * factor, fraction))
    return z.where(~jnp.isnan(fraction), jnp.nan)
