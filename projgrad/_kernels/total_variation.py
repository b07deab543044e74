"""The proximal operator of one vector's total variation, by a parallel taut-string method.

The solution `z` is piecewise constant, and `dual = cumsum(z - x)` stays within `threshold` and
reaches it at each jump. Between two known jumps, the index where a constant exceeds that limit by
the most is a jump too. So each iteration splits every segment at once, as quickhull does. There
are typically `O(log n)` iterations of `O(n)` work, and at most `O(n)`.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from projgrad._core.control_flow import while_loop
from projgrad._core.derivatives import attach_jvp
from projgrad._core.dtypes import get_epsilon

_MAX_MERGE_ITERATIONS = 64
"""Rounding can select a wrong jump. It is removed only up to here, so that the loop terminates."""


def _shift_right(x: Array) -> Array:
    return jnp.pad(x[:-1], (1, 0))


def _compute_differences(x: Array) -> Array:
    return jnp.diff(x, append=x[-1:])


def _find_segments(signs: Array) -> tuple[Array, Array]:
    """Return the first and last index of each entry's segment. A non-zero sign ends a segment."""
    index = jnp.arange(signs.size, dtype=jnp.int32)
    first = lax.cummax(jnp.where(_shift_right(signs) != 0, index, 0))
    return first, lax.cummin(jnp.where(signs != 0, index, signs.size - 1), reverse=True)


def _solve(x: Array, threshold: Array) -> tuple[Array, Array, Array]:
    """Return the solution, the sign of the jump after each entry, and the dual variables."""
    index = jnp.arange(x.size, dtype=jnp.int32)
    limit = threshold * (1 + 16 * get_epsilon(x.dtype))

    def body_fn(state: tuple) -> tuple:
        z, signs, _, iteration, _ = state
        first, last = _find_segments(signs)
        # Correcting the previous solution keeps the cumulative sum small, and so accurate.
        z = z[first]
        dual = jnp.cumsum(z - x)
        error = threshold * signs - dual
        first_error = _shift_right(error)[first]
        correction = (error[last] - first_error) / (last - first + 1).astype(x.dtype)
        z += correction
        dual += first_error + correction * (index - first + 1).astype(x.dtype)
        magnitude = jnp.where(index == last, 0, abs(dual))
        maximum = jax.ops.segment_max(magnitude, first, x.size, indices_are_sorted=True)[first]
        splits = (magnitude == maximum) & (magnitude > limit)
        merges = (signs * jnp.sign(_compute_differences(z)) < 0) & (
            iteration < _MAX_MERGE_ITERATIONS
        )
        signs = jnp.where(splits, jnp.sign(dual), jnp.where(merges, 0, signs))
        return z, signs, dual, iteration + 1, (splits | merges).any()

    # No entry moves by more than twice the threshold, so a larger difference remains a jump.
    differences = _compute_differences(x)
    signs = jnp.where(abs(differences) > 4 * threshold, jnp.sign(differences), 0)
    initial_state = x, signs, jnp.zeros_like(x), jnp.int32(0), jnp.bool(True)
    return while_loop(lambda state: state[-1], body_fn, initial_state)[:3]


def _compute_tangent(z: Array, inputs: tuple, tangents: tuple) -> Array:
    (signs, _, _), (_, dx, dthreshold) = inputs, tangents
    first, last = _find_segments(signs)
    totals = jax.ops.segment_sum(dx + dthreshold * (signs - _shift_right(signs)), first, z.size)
    return totals[first] / (last - first + 1).astype(z.dtype)


def shrink_total_variation(x: Array, threshold: Array) -> tuple[Array, Array]:
    """Minimize `||z - x||**2 / 2 + threshold * sum(abs(diff(z)))`, for `x` of shape `[n]`.

    Returns:
        `z`, and the subgradient `s` of the total variation with `x = z + threshold * s`.
    """
    z, signs, dual = _solve(*lax.stop_gradient((x, threshold)))
    z = jnp.where(jnp.isfinite(x).all() & (threshold >= 0), z, jnp.nan)
    interior = jnp.clip(dual / jnp.where(threshold > 0, threshold, jnp.inf), -1, 1)
    slopes = jnp.where(signs != 0, signs, interior).at[-1].set(0)
    return attach_jvp(_compute_tangent, z, signs, x, threshold), _shift_right(slopes) - slopes
