"""The priority queue of the A* search: a tournament tree over the rows of the node table."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from projgrad._core.pytrees import PyTree
from projgrad._core.sharding import run_replicated
from projgrad.policy._tables import read_row, write_row

_ARITY = 16


@run_replicated
def _read_group(level: Array, group: Array) -> Array:
    return lax.dynamic_slice_in_dim(level, group * _ARITY, _ARITY, allow_negative_indices=False)


class Cursor(NamedTuple):
    """The entry with the highest priority, its row, and the index of its best child."""

    row: Array
    entry: PyTree
    priorities: Array
    child_index: Array


class Frontier(NamedTuple):
    """The unvisited children of a search.

    Attributes:
        priorities: `[rows, children]`, with `-inf` for a child that is not in the queue.
        levels: The maximum of each row, then the maxima of groups of the level before.
    """

    priorities: Array
    levels: tuple[Array, ...]

    @classmethod
    def create_empty(cls, like: Array) -> Frontier:
        group_counts = [-(-len(like) // _ARITY)]
        while group_counts[-1] > 1:
            group_counts.append(-(-group_counts[-1] // _ARITY))
        levels = tuple(jnp.full(count * _ARITY, -jnp.inf, like.dtype) for count in group_counts)
        return cls(like - jnp.inf, levels)

    def set_rows(self, *updates: tuple[Array, Array]) -> Frontier:
        """Apply `(row, priorities)` updates. XLA copies a table that is read between writes."""
        tables: list[Array] = []
        for table in self.priorities, *self.levels:
            for row, values in updates:
                table = write_row(table, row, values)
            if tables:
                groups = [lax.div(row, jnp.int32(_ARITY)) for row, _ in updates]
                updates = tuple((group, _read_group(table, group)) for group in groups)
            updates = tuple((row, values.max()) for row, values in updates)
            tables.append(table)
        return Frontier(tables[0], tuple(tables[1:]))

    def peek(self, entries: PyTree) -> Cursor:
        row = jnp.int32(0)
        for level in self.levels[::-1]:
            row = row * _ARITY + lax.argmax(_read_group(level, row), 0, jnp.int32)
        entry, priorities = read_row((entries, self.priorities), row)
        return Cursor(row, entry, priorities, lax.argmax(priorities, 0, jnp.int32))
