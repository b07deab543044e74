"""Shortest paths in graphs with cycles, by the Bellman-Ford algorithm."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from projgrad._core.batching import vmap_as_one_batch
from projgrad._core.control_flow import fori_loop, while_loop
from projgrad._core.dataclass import dynamic_field
from projgrad._core.validation import is_concrete
from projgrad.solvers._base import Solver, is_selectable, scale_for_sum
from projgrad.solvers._batch import set_nan
from projgrad.solvers._graphs import Edges, find_reachable, read_edges, read_node

_BLOCK_LENGTH = 4
"""The iterations between two tests for termination, each of which makes a GPU wait for the host."""


def _iterate_in_blocks(cond_fn: Callable, body_fn: Callable, state: Any) -> Any:
    run_block = functools.partial(fori_loop, 0, _BLOCK_LENGTH, lambda _, state: body_fn(state))
    return while_loop(cond_fn, run_block, state)


def _compute_distances(tails: np.ndarray, costs: Array, source: Array) -> tuple[Array, Array]:
    """Return each node's distance `[N, B]`, and the iteration in which it last decreased."""

    def relax_edges(state: tuple) -> tuple:
        distances, update_times, iteration = state
        pairs = zip(tails, itertools.cycle(costs), strict=False)
        candidates = [distances.at[i].get(mode="promise_in_bounds") + cost for i, cost in pairs]
        shortest = functools.reduce(jnp.minimum, candidates)
        is_shorter = shortest < distances
        update_times = jnp.where(is_shorter, iteration + 1, update_times)
        return jnp.where(is_shorter, shortest, distances), update_times, iteration + 1

    is_source = jnp.arange(tails.shape[1], dtype=jnp.int32)[:, None] == source[None]
    distances = jnp.where(is_source, jnp.zeros((), costs.dtype), jnp.inf)
    state = distances, jnp.zeros(distances.shape, jnp.int32), jnp.int32(0)
    return _iterate_in_blocks(lambda s: (s[1] == s[2]).any(), relax_edges, state)[:2]


def _find_paths(
    tails: np.ndarray, items: np.ndarray, scores: Array, source: Array, sink: Array
) -> Array:
    """Return the indicator `[B, n]` of the items on each shortest path, or NaN if there is none.

    Edge `d` into node `v` comes from `tails[d, v]`, and costs `-scores[items[d, v]]`. The item
    `n` costs 0. If `items` has one row, all edges into a node share it. The batch axis is last
    inside the loops, so that a gather reads contiguous memory.
    """
    batch_size, item_count = scores.shape
    examples = jnp.arange(batch_size, dtype=jnp.int32)
    costs = jnp.pad(-jnp.minimum(scale_for_sum(scores, item_count), 0).T, ((0, 1), (0, 0)))[items]
    distances, update_times = _compute_distances(tails, costs, source)
    edge_tails, edge_items = jnp.asarray(tails), jnp.broadcast_to(items, tails.shape)

    def backtrack(state: tuple) -> tuple:
        node, indicator, _ = state
        at_node, at_tails = (node, examples), (edge_tails[:, node], examples[None])
        # `(distance, update time)` decreases in each step, so a cycle of cost 0 is never followed.
        is_earlier = jnp.where(
            distances[at_tails] == distances[at_node][None],
            update_times[at_tails] < update_times[at_node][None],
            distances[at_tails] < distances[at_node][None],
        )
        totals = jnp.where(is_earlier, distances[at_tails] + costs[:, node, examples], jnp.inf)
        edge, has_edge = (totals.argmin(0), node), totals.min(0) < jnp.inf
        item = jnp.where(has_edge, edge_items[edge], item_count)
        indicator = indicator.at[examples, item].set(1, mode="drop")
        return jnp.where(has_edge, edge_tails[edge], node), indicator, has_edge.any()

    state = sink, jnp.zeros_like(scores), jnp.asarray(True)
    _, indicator, _ = _iterate_in_blocks(lambda state: state[2], backtrack, state)
    return set_nan(indicator, distances[sink, examples][:, None] == jnp.inf)


def _find_path(tails: np.ndarray, items: np.ndarray, scores: Array, *endpoints: Any) -> Array:
    solve = vmap_as_one_batch(lambda *args: _find_paths(tails, items, *args))
    return solve(scores, *map(jnp.int32, endpoints))


def _tabulate_edges(edges: Edges, node_indices: dict) -> tuple[np.ndarray, np.ndarray]:
    """Return the tail and the index of each node's incoming edges, as arrays `[degree, N]`.

    A node of high in-degree is split into a tree, so that it does not pad every other node.
    """
    incoming: list[list[tuple[int, int]]] = [[] for _ in node_indices]
    for edge, (tail, head) in enumerate(edges):
        incoming[node_indices[head]].append((node_indices[tail], edge))
    degree = min(max(map(len, incoming)), 2 + 2 * len(edges) // len(incoming))
    for node, pairs in enumerate(incoming):  # This also visits the appended nodes.
        while len(pairs) > degree:
            groups = list(map(list, itertools.batched(pairs, degree, strict=False)))
            pairs[:] = [(len(incoming) + i, len(edges)) for i in range(len(groups))]
            incoming.extend(groups)
        pairs.extend([(node, len(edges))] * (degree - len(pairs)))
    tails, items = np.array(incoming, np.int32).T
    return tails, items


@dataclass(frozen=True, eq=False, repr=False)
class ShortestPath(Solver):
    """The shortest path in a directed graph that may have cycles.

    The scores are `[..., E]`, the negated cost of each edge, and the result is the indicator of
    the path's edges. A positive score counts as 0. Time is `E` times the largest number of edges
    on a shortest path. For a graph with no cycle, `BestPath` is faster and takes any sign.

    Args:
        edges: `E` pairs `(tail, head)` of hashable nodes. For an undirected graph, list both
            directions of each edge.
        source: The first node of the path.
        sink: The last node of the path.

    Raises:
        ValueError: If `edges` has no path from `source` to `sink`.

    Examples:
        >>> ShortestPath([(0, 1), (1, 0), (1, 2), (0, 2)], source=0, sink=2)([-1, -1, -1, -3])
        Array([1., 0., 1., 0.], dtype=float32)

    References:
        Bellman, On a routing problem, 1958.
    """

    edges: Any = field(repr=False)
    source: Any
    sink: Any
    clips_scores = True

    def __post_init__(self) -> None:
        self._set_field("edges", read_edges(self.edges, "ShortestPath"))
        self._set_field("source", source := read_node(self.source))
        self._set_field("sink", sink := read_node(self.sink))
        if sink == source or sink not in find_reachable(self.edges, source):
            raise ValueError(f"ShortestPath's graph has no path from {source!r} to {sink!r}.")

    def check(self, scores: Array) -> None:
        self._check_length(scores, len(self.edges), "edges")

    @jax.jit
    def best(self, scores: Array) -> Array:
        nodes = dict.fromkeys(itertools.chain((self.source, self.sink), *self.edges))
        tails, items = _tabulate_edges(self.edges, {node: i for i, node in enumerate(nodes)})
        return _find_path(tails, items, scores, 0, 1)


@dataclass(frozen=True, eq=False, repr=False)
class GridPath(Solver):
    """The shortest path through a grid of cells, by default from the top left to the bottom right.

    The scores are `[..., H, W]`, the negated cost of each cell, and the result is the indicator
    of the path's cells, both endpoints included. A positive score counts as 0, and `-inf` is an
    obstacle. Rows and columns at the border that are all `-inf` are padding.

    For endpoints that vary by example, pass `context=(source, sink)`, each of shape `[..., 2]`.

    Args:
        neighbors: 4 for horizontal and vertical moves, or 8 to add diagonal moves.
        source: The `(row, column)` of the first cell.
        sink: The `(row, column)` of the last cell.

    Raises:
        ValueError: If `neighbors` is not 4 or 8, or a concrete endpoint is outside the grid.

    Examples:
        >>> GridPath(neighbors=4)([[-1, -9], [-2, -1]])
        Array([[1., 0.],
               [1., 1.]], dtype=float32)
    """

    neighbors: int = 8
    _: KW_ONLY
    source: Any = dynamic_field(None)
    sink: Any = dynamic_field(None)
    score_ndim = 2
    clips_scores = True

    def __post_init__(self) -> None:
        if self.neighbors not in (4, 8):
            raise ValueError(f"GridPath's neighbors must be 4 or 8, got {self.neighbors!r}.")
        for name in ("source", "sink"):
            if (cell := getattr(self, name)) is not None:
                cell = np.asarray(cell) if is_concrete(cell) else jnp.asarray(cell)
                if cell.shape != (2,) or cell.dtype.kind not in "iu":
                    raise ValueError(f"GridPath's {name} must be two integers, got {cell}.")
                self._set_field(name, cell.astype(np.int32))

    def with_context(self, context: Any) -> Self:
        if not isinstance(context, tuple) or len(context) != 2:
            raise ValueError("GridPath's context must be a tuple (source, sink).")
        return type(self)(self.neighbors, source=context[0], sink=context[1])

    def check(self, scores: Array) -> None:
        super().check(scores)
        for cell in filter(is_concrete, jax.tree.leaves((self.source, self.sink))):
            if ((np.asarray(cell) < 0) | (np.asarray(cell) >= scores.shape[-2:])).any():
                raise ValueError(f"GridPath's endpoint {cell} is outside {scores.shape=}.")

    @jax.jit
    def best(self, scores: Array) -> Array:
        height, width = scores.shape
        cells = np.arange(scores.size, dtype=np.int32).reshape(scores.shape)
        moves = [m for m in itertools.product((0, 1, 2), repeat=2) if m != (1, 1)]
        moves = moves if self.neighbors == 8 else [move for move in moves if 1 in move]
        # At the border, a move leads to the cell itself or to another neighbor.
        padded = np.pad(cells, 1, "edge")
        tails = np.stack([padded[i : i + height, j : j + width].ravel() for i, j in moves])

        masks = is_selectable(scores.max(1)), is_selectable(scores.max(0))
        first = jnp.array([mask.argmax() for mask in masks], jnp.int32)
        last = jnp.array([mask.size - 1 - mask[::-1].argmax() for mask in masks], jnp.int32)
        source = first if self.source is None else self.source
        endpoints = jnp.stack([source, last if self.sink is None else self.sink])
        is_outside = ((endpoints < 0) | (endpoints >= np.int32([scores.shape]))).any()
        source, sink = jnp.where(is_outside, 0, endpoints[:, 0] * width + endpoints[:, 1])
        path = _find_path(tails, cells.reshape(1, -1), scores.ravel(), source, sink)
        path = jnp.maximum(path, (cells.ravel() == source).astype(path.dtype))
        return set_nan(path, is_outside | ~is_selectable(scores.ravel()[source])).reshape(
            cells.shape
        )
