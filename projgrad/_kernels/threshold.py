"""The threshold `t` for which `sum(max(x - t, 0))` equals a given total.

Newton's method on this piecewise linear sum (Michelot 1986) needs only reductions, and no sort.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from projgrad._core.control_flow import while_loop
from projgrad._core.derivatives import attach_jvp
from projgrad._core.dtypes import compute_binary_scale, is_complex
from projgrad._kernels.vectors import Vectors

_MAX_ITERATIONS = 128
"""An iteration divides support size times residual by 4, so float32 needs fewer than 64."""


class Threshold(NamedTuple):
    """The threshold `high + low / scale` of each vector, and whether its total binds.

    One float cannot resolve it among a million entries whose fractions of the total are each
    below its spacing.
    """

    high: Array
    low: Array
    scale: Array
    is_active: Array

    def shrink(self, x: Vectors, total: Array) -> Vectors:
        """Return `max(x - threshold, 0)`, with the derivative of the projection."""
        scaled = (lax.stop_gradient(x) - self.high) * self.scale - self.low
        z = scaled.map(jnp.maximum, 0) * (1 / self.scale)
        return attach_jvp(_shrink_jvp, z, self.is_active.astype(x.dtype), x, total)


def _shrink_jvp(z: Vectors, inputs: tuple, tangents: tuple) -> Vectors:
    (is_active, _, _), (_, dx, dtotal) = inputs, tangents
    support = z.map(jnp.greater, 0)
    support_size = support.sum_fused()[0].astype(z.dtype)
    shift = (dx.where(support, 0).sum() - dtotal) * (is_active / jnp.maximum(support_size, 1))
    return (dx - shift).where(support, 0)


class _SearchState(NamedTuple):
    high: Array
    low: Array
    slope: Array
    was_below_total: Array
    is_done: Array
    iteration: Array


def project_simplex(x: Vectors, total: Array, guess: Vectors | None = None) -> Vectors:
    """Return `max(x - threshold, 0)`, with the threshold for which each vector sums to `total`."""
    return find_threshold(x, total, guess).shrink(x, total)


def find_threshold(
    x: Vectors,
    total: Array,
    guess: Vectors | None = None,
    *,
    use_magnitudes: bool = False,
    is_upper_bound: bool = False,
) -> Threshold:
    """Find the threshold of each vector.

    Args:
        x: The vectors.
        total: The sum to reach, for each vector.
        guess: Vectors whose non-zero entries estimate the support of the result.
        use_magnitudes: Whether to threshold `abs(x)`, which is never materialized.
        is_upper_bound: Whether a smaller sum is feasible, so that the threshold is at least 0.
    """
    x, total, guess = lax.stop_gradient((x, total, guess))
    eps, scale = x.eps, compute_binary_scale(total)
    total, inverse_scale = total * scale, 1 / scale
    if use_magnitudes and any(is_complex(leaf.dtype) for leaf in x.leaves):
        x = abs(x)

    values = abs(x) if use_magnitudes else x
    if guess is None:
        maximum = x.max_abs() if use_magnitudes else x.max()
        offset = jnp.broadcast_to(-total, maximum.shape)
    else:
        # The threshold of any subset is a lower bound: use the largest entry or the guess.
        support = guess.map(jnp.not_equal, 0)
        maximum, mass, count = values.max_fused((values * scale).where(support, 0), support)
        mean = (mass - total) / count.astype(x.dtype)
        offset = jnp.fmax(-total, mean - maximum * scale - 4 * eps * abs(mean))

    def renormalize(high: Array, low: Array) -> tuple[Array, Array]:
        # The largest entry gets at least the mean, so that rounding cannot empty the support.
        max_offset = -total / x.length
        is_too_high = (high - maximum) * scale + low > max_offset
        high, low = jnp.where(is_too_high, maximum, high), jnp.where(is_too_high, max_offset, low)
        new_high = high + low * inverse_scale
        low = low - (new_high - high) * scale
        if is_upper_bound:
            is_negative = ~(new_high * scale + low > 0)
            return jnp.where(is_negative, 0, new_high), jnp.where(is_negative, 0, low)
        return new_high, low

    def subtract(v: Array, high: Array) -> Array:
        # XLA would hoist `abs(v)` out of the loop and materialize it.
        return jnp.maximum(v - high, -high - v) if use_magnitudes else v - high

    def is_active(s: _SearchState) -> Array:
        return (s.high != 0) | (s.low != 0) | (not is_upper_bound)

    def body_fn(s: _SearchState) -> _SearchState:
        excess = x.map(subtract, s.high) * scale - s.low
        support = excess.map(jnp.greater, 0)
        mass, count = excess.where(support, 0).sum_fused(support)
        residual, support_size = mass - total, count.astype(mass.dtype)
        # Only rounding causes an overshoot. The slope there may be far smaller than the previous
        # one, which would make the search cycle, so the slope decreases gradually.
        damped_slope = jnp.where(s.was_below_total, s.slope / 16, s.slope)
        slope = jnp.where(residual < 0, jnp.maximum(support_size, damped_slope), support_size)
        high, low = renormalize(s.high, s.low + residual / jnp.maximum(slope, 1))
        # On the previous iteration's linear piece, one more step leaves only rounding error.
        # On another piece, a step back could add many entries just below the threshold.
        is_same_piece = (support_size == s.slope) & ~(s.was_below_total & (residual < 0))
        is_close = ~(jnp.abs(residual) > jnp.where(is_same_piece, 64 * eps, 2 * eps) * total)
        is_final = s.is_done | (~is_active(s) & (residual <= 4 * eps * total))
        is_final |= is_close & ~is_same_piece & (residual < 0)
        high, low = jnp.where(is_final, s.high, high), jnp.where(is_final, s.low, low)
        return _SearchState(high, low, slope, residual < 0, is_final | is_close, s.iteration + 1)

    zeros, is_nan = jnp.zeros_like(maximum), jnp.isnan(maximum)
    state = _SearchState(*renormalize(maximum, offset), zeros, zeros != 0, is_nan, jnp.int32(0))
    state = while_loop(lambda s: ~s.is_done.all() & (s.iteration < _MAX_ITERATIONS), body_fn, state)
    return Threshold(state.high, state.low, scale, is_active(state))
