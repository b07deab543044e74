"""Searches that are sequential on a CPU and have few steps on an accelerator."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from projgrad._core.control_flow import fori_loop, scan
from projgrad._kernels.platform import dispatch_by_platform


def search_sorted(keys: Array, queries: Array, side: str) -> Array:
    """Return `jnp.searchsorted` as int32. An accelerator fuses the unrolled bisection."""
    search = functools.partial(jnp.searchsorted, side=side)
    unrolled = functools.partial(search, method="scan_unrolled")
    return dispatch_by_platform(keys, queries, cpu=search, accelerator=unrolled).astype(jnp.int32)


def follow_backpointers(
    step_fn: Callable[[Array, Any], Array], last_state: Array, xs: Any, state_count: int
) -> Array:
    """Return the `T + 1` states with `states[t] = step_fn(states[t + 1], xs[t])`.

    States are integers below `state_count`, and `states[T]` is `last_state`. An accelerator
    tabulates `step_fn`, and composes the tables in `log2(T)` steps.
    """
    length = len(jax.tree.leaves(xs)[0])

    def follow_sequentially(last_state: Array, xs: Any) -> Array:
        return scan(lambda state, x: (step_fn(state, x),) * 2, last_state, xs, reverse=True)[1]

    def follow_by_doubling(last_state: Array, xs: Any) -> Array:
        states = jnp.arange(state_count, dtype=jnp.int32)
        tables = jax.vmap(lambda x: jax.vmap(step_fn, (0, None))(states, x))(xs)

        def compose_tables(level: Array, tables: Array) -> Array:
            indices = jnp.arange(length, dtype=jnp.int32) + jnp.left_shift(1, level)
            later = jnp.where(indices[:, None] < length, tables[indices], states[None])
            return jnp.take_along_axis(tables, later, 1, mode="clip")

        level_count = np.int32((length - 1).bit_length())
        return fori_loop(np.int32(0), level_count, compose_tables, tables)[:, last_state]

    states = dispatch_by_platform(
        last_state, xs, cpu=follow_sequentially, accelerator=follow_by_doubling
    )
    return jnp.append(states, last_state)
