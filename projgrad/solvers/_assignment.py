"""The linear assignment problem."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from projgrad._core.control_flow import max_over_vmap, while_loop
from projgrad._core.dtypes import compute_binary_scale
from projgrad._kernels.argmax import find_argmax
from projgrad.solvers._base import Solver, is_selectable


class _PathTree(NamedTuple):
    """The shortest alternating paths from one unmatched row, by Dijkstra's algorithm."""

    distances: Array
    parents: Array
    """For each column, the previous column on its path, or -1."""
    is_visited: Array
    column: Array
    """The column that was visited last."""


def _augment_matching(costs: Array, prices: Array, mates: Array, row: Array) -> tuple[Array, Array]:
    """Match `row`, unless it is -1. `mates` holds each column's row, or -1 if it is unmatched."""
    columns = jnp.arange(prices.size, dtype=jnp.int32)

    def is_searching(tree: _PathTree) -> Array:
        return (row >= 0) & (mates[tree.column] >= 0)

    def visit_nearest(distances: Array, parents: Array, is_visited: Array) -> _PathTree:
        keys = jnp.where(is_visited, jnp.inf, distances)
        # An unmatched column wins a tie, which ends the search early if many costs are equal.
        column = find_argmax(jnp.where(keys == keys.min(), jnp.where(mates < 0, 2.0, 1), 0))
        return _PathTree(distances, parents, is_visited | (columns == column), column)

    def expand_tree(tree: _PathTree) -> _PathTree:
        reduced_costs = costs[mates[tree.column]] - prices
        candidates = reduced_costs - reduced_costs[tree.column] + tree.distances[tree.column]
        is_shorter = ~tree.is_visited & (candidates < tree.distances)
        distances = jnp.where(is_shorter, candidates, tree.distances)
        parents = jnp.where(is_shorter, tree.column, tree.parents)
        updated = visit_nearest(distances, parents, tree.is_visited)
        return jax.tree.map(lambda new, old: jnp.where(is_searching(tree), new, old), updated, tree)

    tree = visit_nearest(costs[row] - prices, jnp.full_like(columns, -1), columns < 0)
    tree = while_loop(lambda tree: max_over_vmap(is_searching(tree)), expand_tree, tree)

    def backtrack(state: tuple[Array, Array]) -> tuple[Array, Array]:
        column, on_path = state
        return jnp.where(column < 0, -1, tree.parents[column]), on_path | (columns == column)

    initial_state = jnp.where(row < 0, -1, tree.column), columns < 0
    _, on_path = while_loop(lambda state: max_over_vmap(state[0] >= 0), backtrack, initial_state)
    price_decrease = jnp.where(tree.is_visited, tree.distances[tree.column] - tree.distances, 0)
    new_mates = jnp.where(tree.parents < 0, row, mates[tree.parents])
    return prices - price_decrease, jnp.where(on_path, new_mates, mates)


def _match_rows(costs: Array) -> Array:
    """Return the indicator of the minimum-cost matching of every row."""
    rows, columns = (jnp.arange(size, dtype=jnp.int32) for size in costs.shape)
    costs -= costs.min(1, keepdims=True)  # One very low cost would absorb all other distances.
    # Greedy initialization, with each row's cheapest column, matches most rows.
    mates = jnp.full_like(columns, -1).at[jax.vmap(find_argmax)(-costs)].max(rows)

    def find_unmatched_row(mates: Array) -> Array:
        return jnp.where(jnp.zeros(rows.size + 1, bool).at[mates].set(True)[:-1], -1, rows).max()

    def body_fn(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        prices, mates = _augment_matching(costs, *state)
        return prices, mates, find_unmatched_row(mates)

    initial_state = jnp.zeros_like(costs[0]), mates, find_unmatched_row(mates)
    _, mates, _ = while_loop(lambda state: max_over_vmap(state[2] >= 0), body_fn, initial_state)
    return mates[None] == rows[:, None]


class Assignment(Solver):
    """The matching of rows to columns with the highest total score.

    The scores are `[..., n, m]`, and the result is the indicator of `min(n, m)` pairs. If scores
    of `-inf` make that infeasible, the matching has maximum cardinality. Time is cubic.

    Examples:
        >>> Assignment()([[1.0, 2.0], [0.0, 5.0]])
        Array([[1., 0.],
               [0., 1.]], dtype=float32)

    References:
        Jonker and Volgenant, A shortest augmenting path algorithm for dense and sparse linear
        assignment problems, 1987.
    """

    one_per_row = True
    score_ndim = 2

    @jax.jit
    def best(self, scores: Array) -> Array:
        # The search would not terminate on costs that are not finite.
        is_valid = scores > -jnp.inf
        costs = jnp.where(is_valid, -jnp.minimum(scores, jnp.finfo(scores.dtype).max), 0)
        costs *= compute_binary_scale(abs(costs).max(), -1)  # At most 1, or 4 near overflow.
        # One more pair must outweigh any change in the other pairs. Padded rows and columns
        # force no such change, and their smaller penalty loses less precision.
        is_rectangular = (is_valid == is_valid.any(1)[:, None] & is_valid.any(0)[None]).all()
        penalty = (abs(costs).max() + 1) * jnp.where(is_rectangular, 1.0, 2 * min(scores.shape))
        costs = jnp.where(is_valid, costs, penalty)
        matching = _match_rows(costs) if len(costs) <= costs.shape[1] else _match_rows(costs.T).T
        return (matching & is_selectable(scores)).astype(scores.dtype)
