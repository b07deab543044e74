"""Floating-point formats: the working dtype, and exact operations on a float's bits."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike


def is_complex(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def get_working_dtype(dtypes: Iterable[DTypeLike]) -> np.dtype:
    """Return the real dtype for arithmetic on the inexact `dtypes`: float32 or float64."""
    return np.dtype(np.float64 if any(jnp.finfo(t).bits == 64 for t in dtypes) else np.float32)


def cast_to_working(x: Array, working: DTypeLike) -> Array:
    """Cast `x` to the dtype `working`, or to its complex equivalent if `x` is complex."""
    return x.astype(np.result_type(working, np.complex64) if is_complex(x.dtype) else working)


def get_epsilon(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps)


def compute_binary_scale(magnitude: Array, exponent: int = 0) -> Array:
    """Return the power of two that scales `magnitude` into `[2**exponent, 2**(exponent + 1))`.

    Multiplying by it is exact. It and its inverse are normal, since XLA flushes subnormals.
    """
    info = jnp.finfo(magnitude.dtype)
    bias = info.maxexp - 1
    bits = lax.bitcast_convert_type(lax.stop_gradient(magnitude), f"int{info.bits}")
    biased_exponent = (bits >> info.nmant) & (2 * bias + 1)
    scale_exponent = jnp.clip(2 * bias + exponent - biased_exponent, 1, 2 * bias - 1)
    return lax.bitcast_convert_type(scale_exponent << info.nmant, magnitude.dtype)


def to_ordered_bits(x: Array) -> Array:
    """Return integers in the order of the floats `x`, NaN last. XLA compares them faster."""
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), f"int{8 * x.dtype.itemsize}")
    magnitude = bits & jnp.iinfo(bits.dtype).max
    return jnp.where(x < 0, -magnitude, magnitude)


def from_ordered_bits(keys: Array, dtype: DTypeLike) -> Array:
    magnitude = lax.bitcast_convert_type(abs(keys), dtype)
    return jnp.where(keys < 0, -magnitude, magnitude)
