"""Giving a computed value the derivative of the function that it evaluates."""

import functools
from collections.abc import Callable
from typing import Any

import jax


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach_jvp[T](compute_tangent: Callable[..., Any], value: T, *inputs: Any) -> T:
    """Return `value`, with the tangent `compute_tangent(value, inputs, input_tangents)`.

    `compute_tangent` must close over no array. A module-level function also keeps JAX's caches
    valid between eager calls.
    """
    return value


@attach_jvp.defjvp
def _attach_jvp_rule(compute_tangent: Callable[..., Any], primals: tuple, tangents: tuple) -> tuple:
    value = attach_jvp(compute_tangent, *primals)
    return value, compute_tangent(value, primals[1:], tangents[1:])
