"""Calling one function on several inputs of the same type."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from projgrad._core.validation import is_concrete
from projgrad._kernels.platform import dispatch_by_platform


def map_same_type[T](fn: Callable[..., T], inputs: Sequence[tuple]) -> list[T]:
    """Return `[fn(*args) for args in inputs]`.

    An accelerator waits for the host in each data-dependent loop and branch, so there the inputs
    are stacked and share them. A CPU is faster on each input separately, which stays in its cache.
    """

    def map_separately(*inputs: tuple) -> list[T]:
        return [fn(*args) for args in inputs]

    def map_stacked(*inputs: tuple) -> list[T]:
        results: Any = jax.vmap(fn)(*jax.tree.map(lambda *leaves: jnp.stack(leaves), *inputs))
        return [jax.tree.map(lambda x, i=i: x[i], results) for i in range(len(inputs))]

    if len(inputs) == 1 or is_concrete(inputs):  # An eager dispatch would compile in every call.
        return map_separately(*inputs)
    return dispatch_by_platform(*inputs, cpu=map_separately, accelerator=map_stacked)
