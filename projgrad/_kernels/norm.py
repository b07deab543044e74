"""L1 and L2 norms that are accurate enough to decide whether a point is inside a ball.

A float32 sum can be off by dozens of ulps, depending on the order in which the compiler adds.
Here the entries are scaled by a power of two and split into an integer part, which is summed
exactly in int32, and a small remainder, which is summed in floating point.
"""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from projgrad._core.derivatives import attach_jvp
from projgrad._core.dtypes import compute_binary_scale, get_epsilon, is_complex
from projgrad._kernels.vectors import Vectors

_SUM_BITS = 30
"""The integer parts sum to at most about 2**30, which fits an int32."""


def _split_power(y: Array, order: int) -> tuple[Array, Array]:
    """Return `y ** order` as an exact integer and a remainder."""
    if order == 1:
        return jnp.round(y).astype(jnp.int32), y - jnp.round(y)
    # Adding this constant leaves the nearest integer in the low bits, faster than a cast.
    bias, int_type = y.dtype.type(1.5 / get_epsilon(y.dtype)), f"int{8 * y.dtype.itemsize}"
    integer = (lax.bitcast_convert_type(y + bias, int_type) - bias.view(int_type)).astype(jnp.int32)
    rounded = integer.astype(y.dtype)
    return integer * integer, (y - rounded) * (y + rounded)


_POWER_SUM_JVPS = {
    1: lambda _, inputs, tangents: tangents[0].sum(),
    2: lambda _, inputs, tangents: (tangents[0] * inputs[0] * 2).sum(),
}
"""For each order, the tangent of the full sum, which is attached to the remainder."""


def _get_real_components(x: Vectors) -> Vectors:
    parts = [(z.real, z.imag) if is_complex(z.dtype) else (z,) for z in x.leaves]
    return x.replace_leaves(sum(parts, ()))


@dataclass(frozen=True)
class Norm:
    """The norm of each vector: `(norm * scale) ** order == integer + remainder`."""

    order: int
    length: int
    entry_bound: Array
    has_one_nonzero: Array | bool
    """Whether the vector is known to have one non-zero entry, so that no sum rounded."""
    scale: Array
    integer: Array
    remainder: Array

    @property
    def _scaled_power(self) -> Array:
        return self.integer.astype(self.remainder.dtype) + self.remainder

    @property
    def _scaled_value(self) -> Array:
        if self.order == 1:
            return self._scaled_power
        # The derivative of the square root is infinite at 0.
        return jnp.where(self.is_zero, 0, jnp.sqrt(jnp.where(self.is_zero, 1, self._scaled_power)))

    @property
    def value(self) -> Array:
        return self._scaled_value / self.scale

    @property
    def is_zero(self) -> Array:
        return self._scaled_power == 0

    @property
    def relative_error_bound(self) -> Array:
        """6 eps of the fraction that was summed inexactly. It has no derivative."""
        mean_entry = (lax.stop_gradient(self._scaled_power) / self.length) ** (1 / self.order)
        return 6 * get_epsilon(self.remainder.dtype) / self.order / jnp.maximum(mean_entry, 1)

    def is_at_most(self, radius: ArrayLike, extra_error: Array | float = 0.0) -> Array:
        """Return whether the norm is certainly at most `radius`, given a relative `extra_error`."""
        # A radius above the cap is above the norm too, and would overflow the integer.
        cap = 2 ** ((_SUM_BITS + 0.5) / self.order)
        integer, remainder = _split_power(jnp.minimum(self.scale * radius, cap), self.order)
        excess = (self.integer - integer).astype(remainder.dtype) + (self.remainder - remainder)
        margin = -self.order * (self.relative_error_bound + extra_error) * self._scaled_power
        is_equal = (self.integer == integer) & (self.remainder == remainder)
        is_equal &= (remainder == 0) | self.has_one_nonzero
        return lax.optimization_barrier((excess <= margin) | is_equal | (radius == jnp.inf))

    def rescale(self, x: Vectors, radius: Array) -> Vectors:
        """Scale the measured vectors `x` to the norm `radius`. Zero vectors stay zero."""
        # One factor could underflow, as for entries of 1e30 and a radius of 1e-30.
        unit = compute_binary_scale(self.entry_bound)
        length = jnp.where(self.is_zero, 1, self._scaled_value * (unit / self.scale))
        unit, factor = lax.optimization_barrier((unit, radius / length))
        return x * unit * factor


def compute_norm(x: Vectors, order: int, *, estimate: Array | None = None) -> Norm:
    """Measure `x`. An `estimate` that the norms do not far exceed saves a pass."""
    parts = abs(x) if order == 1 else _get_real_components(x)
    bound, term_count = (parts.max_abs(), parts.length) if estimate is None else (estimate, 1)
    scale = compute_binary_scale(bound, (_SUM_BITS - math.ceil(math.log2(term_count))) // order - 1)
    scaled = parts * scale
    pairs = (_split_power(leaf, order) for leaf in lax.stop_gradient(scaled.leaves))
    integers, remainders = map(scaled.replace_leaves, zip(*pairs, strict=True))
    remainder, integer, nonzero_count = remainders.sum_fused(integers, parts.map(jnp.not_equal, 0))
    remainder = attach_jvp(_POWER_SUM_JVPS[order], remainder, scaled)
    has_one_nonzero = estimate is None and nonzero_count == 1
    return Norm(order, parts.length, bound, has_one_nonzero, scale, integer, remainder)
