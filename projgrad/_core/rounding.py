"""Directed rounding to a narrower floating-point dtype.

The functions take and return arrays of the working dtype whose values are representable in
`dtype`. A cast to `dtype` and back is not equivalent: XLA may remove it.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from projgrad._core.dtypes import get_epsilon

UP, NEAREST, DOWN = 1, 0, -1


def clip(x: Array, lower: Any, upper: Any) -> Array:
    """Like `jnp.clip`, but NaN if `lower > upper`, and with derivative 1 at distinct bounds."""
    clipped = jnp.where(
        jnp.where(lower == upper, x <= lower, x < lower), lower, jnp.where(x > upper, upper, x)
    )
    return jnp.where(lower <= upper, clipped, jnp.nan)


def _get_min_spacing(dtype: DTypeLike, working: DTypeLike) -> float:
    return max(float(jnp.finfo(dtype).smallest_subnormal), float(jnp.finfo(working).tiny))


def round_nearest(x: Array, dtype: DTypeLike) -> Array:
    """Round `x` to the precision of `dtype`. Values beyond its range stay finite."""
    info, working_info = jnp.finfo(dtype), jnp.finfo(x.dtype)
    if info.bits >= working_info.bits:
        return x
    rounded = lax.reduce_precision(x, working_info.nexp, info.nmant)
    if info.nexp == working_info.nexp:
        return rounded
    spacing = _get_min_spacing(dtype, x.dtype)
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x / spacing) * spacing, rounded)


def round_next(x: Array, dtype: DTypeLike, direction: int | Array) -> Array:
    """Return the value of `dtype` adjacent to the representable `x`, in `direction` (+1 or -1)."""
    # 5/8 of eps * |x| is between 0.5 and 1.5 spacings on both sides of a power of two.
    step = jnp.maximum(jnp.abs(x) * (0.625 * get_epsilon(dtype)), _get_min_spacing(dtype, x.dtype))
    return round_nearest(x + direction * step, dtype)


def add_toward_center(offset: Array, center: Array, dtype: DTypeLike) -> Array:
    """Return `center + offset`, rounded toward `center`."""
    z = center + offset
    correction = lax.stop_gradient(round_next(z, z.dtype, -jnp.sign(offset)) - z)
    return jnp.where(jnp.abs(z - center) > jnp.abs(offset), z + correction, z)


def round_toward(x: Array, dtype: DTypeLike, direction: int) -> Array:
    """Round `x` to `dtype` in `direction`: `UP`, `DOWN` or `NEAREST`."""
    rounded = round_nearest(x, dtype)
    if direction == NEAREST or jnp.finfo(dtype).bits >= jnp.finfo(x.dtype).bits:
        return rounded
    max_value = float(jnp.finfo(dtype).max)
    rounded = jnp.where(direction * rounded < -max_value, -direction * max_value, rounded)
    is_wrong_side = direction * rounded < direction * x
    return jnp.where(is_wrong_side, round_next(rounded, dtype, direction), rounded)


def round_between(x: Array, bound: Any, other_bound: Any, dtype: DTypeLike) -> Array:
    """Return the value of `dtype` nearest to `x` between two unordered bounds, or NaN if none."""
    bounds = jnp.asarray(bound, x.dtype), jnp.asarray(other_bound, x.dtype)
    lower = round_toward(jnp.minimum(*bounds), dtype, UP)
    upper = round_toward(jnp.maximum(*bounds), dtype, DOWN)
    return clip(round_nearest(x, dtype), lower, upper)


def round_concrete(x: Any, dtype: DTypeLike, direction: int) -> np.ndarray:
    """Apply `round_toward` to NumPy values, which may have more bits than JAX keeps."""
    exact = np.asarray(x, np.float64)
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        rounded = exact.astype(dtype)
        adjacent = np.nextafter(rounded, np.asarray(np.copysign(np.inf, direction), dtype))
        is_wrong_side = direction * rounded.astype(np.float64) < direction * exact
        return np.where(is_wrong_side, adjacent, rounded)
