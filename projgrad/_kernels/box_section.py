"""Projection onto the intersection of a box and a hyperplane."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from projgrad._core.control_flow import max_over_vmap, while_loop
from projgrad._core.derivatives import attach_jvp
from projgrad._core.dtypes import compute_binary_scale, from_ordered_bits, to_ordered_bits
from projgrad._core.rounding import clip
from projgrad._kernels.vectors import Vectors

_NEWTON_ITERATIONS, _MAX_ITERATIONS, _MAX_REFINEMENTS = 40, 110, 12


class Section(NamedTuple):
    """The points with `lower <= z <= upper` and `sum(weights * z) == total`."""

    lower: Any
    upper: Any
    weights: Any
    total: Any

    def is_interior(self, x: Vectors) -> Vectors:
        return x.map(lambda v, low, high: (low < v) & (v < high), self.lower, self.upper)

    def compute_terms(self, x: Vectors) -> Vectors:
        return x.map(jnp.clip, self.lower, self.upper) * self.weights

    def compute_residual(self, x: Vectors) -> tuple[Array, Array]:
        """Return the weighted sum of the clipped `x` minus the total, and its slope."""
        # An entry at its upper bound counts: a search in a ball starts with all of them there.
        is_moving = x.map(lambda v, low, high: (low < v) & (v <= high), self.lower, self.upper)
        # Two float sums round as those in `_shift_to_total` do. A count would change their order.
        squares = (self.weights * self.weights).where(is_moving, 0)
        mass, slope = self.compute_terms(x).sum_fused(squares)
        return mass - self.total, slope


def bisect_floats(low: Array, high: Array) -> Array:
    """Return the median of the floats in a bracket, so that 64 bisections close any bracket."""
    a, b = to_ordered_bits(low), to_ordered_bits(high)
    return from_ordered_bits((a >> 1) + (b >> 1) + (a & b & 1), low.dtype)


def _find_multiplier(x: Vectors, section: Section, is_done: Array) -> Array:
    """Find `t` such that the clipped `x - t * weights` has the total, by bracketed Newton steps.

    With two bounds the sum is not convex in `t`, so `find_threshold` could cycle.
    """
    max_abs = x.map(lambda v: jnp.where(jnp.isinf(v), 0, v)).max_abs()

    def body_fn(state: tuple) -> tuple:
        is_done, iteration, t, low, high, last_residual, last_slope, was_newton = state
        residual, slope = section.compute_residual(x - section.weights * t)
        low, high = jnp.where(residual > 0, t, low), jnp.where(residual > 0, high, t)
        newton, next_t = t + residual / slope, bisect_floats(low, high)
        expansion = t + jnp.sign(residual) * (abs(t) + max_abs + abs(residual))
        for guess in expansion, low / 2 + high / 2, newton:  # In increasing order of preference.
            is_usable = (low < guess) & (guess < high) & (iteration < _NEWTON_ITERATIONS)
            next_t = jnp.where(is_usable, guess, next_t)
        # A step within one linear piece leaves only rounding error.
        piece_error = jnp.where((slope == last_slope) & (slope > 0), 1e-3 * abs(last_residual), 0)
        is_done |= ~(abs(residual) > jnp.maximum(2 * x.eps * abs(section.total), piece_error))
        # Another guess may land on an entry whose whole interval lies within one spacing of `t`.
        is_done |= was_newton & (newton == t) | (next_t <= low) | (next_t >= high)
        t, is_newton = jnp.where(is_done, t, next_t), next_t == newton
        return is_done, iteration + 1, t, low, high, residual, slope, is_newton

    zero = jnp.zeros(is_done.shape, x.dtype)
    state = is_done, jnp.int32(0), zero, zero - jnp.inf, zero + jnp.inf, zero, zero, zero != 0
    return while_loop(lambda s: max_over_vmap(~s[0]) & (s[1] < _MAX_ITERATIONS), body_fn, state)[2]


def _shift_to_total(x: Vectors, section: Section, is_active: Array) -> tuple[Vectors, Array]:
    """Return `x - t * weights`, or NaN if the total is not reached, and `t`.

    One float cannot resolve `t` among large entries, so each refinement searches again on the
    shifted entries.
    """

    def body_fn(state: tuple) -> tuple:
        error, iteration, x, t = state
        step = _find_multiplier(x, section, ~(error > 0))
        x = x - section.weights * step
        mass, magnitude = section.compute_terms(x).sum_fused(abs(section.compute_terms(x)))
        error = jnp.where(is_active, abs(mass - section.total) - 8 * x.eps * magnitude, 0)
        return error, iteration + 1, x, t + step

    zero = jnp.zeros(x.reduced_shape, x.dtype)
    state = zero + is_active.astype(x.dtype), jnp.int32(0), x, zero
    state = while_loop(
        lambda s: max_over_vmap(s[0] > 0) & (s[1] < _MAX_REFINEMENTS), body_fn, state
    )
    error, _, x, t = state
    return x.where(error <= 0, jnp.nan), t


def _project_section_jvp(z: Vectors, inputs: tuple, tangents: tuple) -> Vectors:
    (_, section, shifted, t, is_active), (dx, dsection, *_) = inputs, tangents
    is_unclipped = shifted.map(
        lambda v, z, low, high: ~is_active & (v == z) & (low < high), z, *section[:2]
    )
    is_interior = section.is_interior(shifted).map(jnp.logical_or, is_unclipped)
    (slope,) = (section.weights * section.weights).where(is_interior, 0).sum_fused()
    dbound = dsection.lower.where(shifted.map(jnp.less_equal, section.lower), dsection.upper)
    dz = (dx - dsection.weights * t).where(is_interior, dbound)
    dresidual = (dz * section.weights + dsection.weights * z).sum() - dsection.total
    dt = jnp.where(is_active, dresidual / jnp.where(slope > 0, slope, 1), 0)
    return dz - (section.weights * dt).where(is_interior, 0)


def project_section(x: Vectors, section: Section, *, slack: float | None = None) -> Vectors:
    """Project `x` onto `section`. The result is NaN if the section is empty.

    With a `slack`, the total is an upper bound, which a clipped `x` may exceed by that fraction.
    """
    lower, upper, weights = (
        x.map(lambda v, part: jnp.array(part, v.dtype, ndmin=v.ndim), part) for part in section[:3]
    )
    scale = compute_binary_scale(abs(weights).max())
    section = Section(lower, upper, weights * scale, section.total * scale)
    is_active = jnp.asarray(True)
    if slack is not None:
        is_active = ~(section.compute_terms(x).sum_fused()[0] <= section.total * (1 + slack))
    shifted, t = _shift_to_total(*lax.stop_gradient((x, section)), is_active)
    z = shifted.map(clip, lower, upper)
    return attach_jvp(_project_section_jvp, z, x, section, shifted, t, is_active)
