"""Checks of arguments whose values are known at trace time."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def is_concrete(value: Any) -> bool:
    """Return whether no leaf of the pytree `value` is a tracer."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def get_array_library(value: Any) -> tuple[Any, Any]:
    """Return NumPy if `value` is concrete and `jax.numpy` if not, with its `stop_gradient`."""
    return (np, np.asarray) if is_concrete(value) else (jnp, jax.lax.stop_gradient)


def check_finite(value: Any, label: str) -> None:
    if any(is_concrete(leaf) and np.isinf(leaf).any() for leaf in jax.tree.leaves(value)):
        raise ValueError(f"{label} must be finite, got {value}.")


def check_non_negative(value: Any, label: str) -> None:
    if any(is_concrete(leaf) and np.any(np.asarray(leaf) < 0) for leaf in jax.tree.leaves(value)):
        raise ValueError(f"{label} must not be negative, got {value}.")


def nan_if_negative(value: Any) -> Array:
    """Return NaN for a traced value that `check_non_negative` would reject."""
    return jnp.where(value >= 0, value, jnp.nan)


def check_count(value: Any, label: str, minimum: int = 0, advice: str = "") -> None:
    """Reject a count that is below `minimum` or may be a fraction.

    The value of a traced float is unknown, and 0.9 would silently become 0. A concrete JAX float
    of 1 or more is rounded down.
    """
    if not is_concrete(value):
        if jnp.issubdtype(value.dtype, jnp.floating):
            raise ValueError(
                f"{label} is traced, so it needs an integer dtype, got {value.dtype}. Cast it with "
                f".astype(int).{advice}"
            )
        return
    array = np.asarray(value)
    is_fraction = (array % 1 != 0) & ((array < 1) | (not isinstance(value, Array)))
    if np.any((array < minimum) | is_fraction):
        raise ValueError(f"{label} must be a whole number, {minimum} or more, got {value}.{advice}")


def read_real_array(value: Any, label: str, ndim: int, *, finite: bool = True) -> Any:
    """Return `value` as a real array with `ndim` axes. The first axis may be omitted."""
    array = get_array_library(value)[0].asarray(value)
    array = array[None] if array.ndim == ndim - 1 else array
    is_real = jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "biu"
    if array.ndim != ndim or not is_real:
        actual = f"{array.dtype}{list(array.shape)}"
        raise ValueError(f"{label} must be real, with {ndim} axes, got {actual}.")
    if is_concrete(array) and (np.isnan(array) | (finite & np.isinf(array))).any():
        raise ValueError(f"{label} must be finite.")
    return array
