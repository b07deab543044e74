"""Indexing the first axis of pytrees of arrays, also under a `vmap` over an explicit mesh axis.

Indices must be in bounds and non-negative.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from projgrad._core.pytrees import PyTree
from projgrad._core.sharding import run_replicated


@run_replicated
def read_row(tables: PyTree, row: Array) -> PyTree:
    def read(table: Array) -> Array:
        return lax.dynamic_index_in_dim(table, row, keepdims=False, allow_negative_indices=False)

    return jax.tree.map(read, tables)


@run_replicated
def write_row(tables: PyTree, row: Array, values: PyTree) -> PyTree:
    def write(table: Array, value: Array) -> Array:
        return lax.dynamic_update_index_in_dim(table, value, row, 0, allow_negative_indices=False)

    return jax.tree.map(write, tables, values)


@run_replicated
def take_rows(tables: PyTree, rows: Array) -> PyTree:
    def take(table: Array) -> Array:
        return table.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(take, tables)


def find_largest(values: Array, count: int) -> tuple[Array, Array]:
    """Return the `count` largest values in descending order, and their indices.

    XLA sorts all of `values` if it can merge a later slice into `top_k`. The barrier prevents that.
    """
    return lax.optimization_barrier(tuple(lax.top_k(values, count)))


def repeat_rows(row: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), row)


def select_tree(flag: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jnp.where(flag, x, y), if_true, if_false)
