"""The highest-scoring path through a directed acyclic graph."""

import graphlib
import heapq
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from projgrad._core.control_flow import scan
from projgrad._core.dataclass import dynamic_field
from projgrad.solvers._base import Solver, scale_for_sum
from projgrad.solvers._batch import set_nan
from projgrad.solvers._graphs import Edges, find_reachable, read_edges, read_node


@dataclass(frozen=True, eq=False, repr=False)
class BestPath(Solver):
    """The path with the highest total score in a directed acyclic graph.

    The scores are `[..., E]`, one for each edge, and the result is the indicator of the path's
    edges. For a shortest path, pass the negated costs. Time and memory are linear in `E`.

    Args:
        edges: `E` pairs `(tail, head)` of hashable nodes, with no cycle.
        source: The first node of the path.
        sink: The last node of the path.

    Raises:
        ValueError: If `edges` has a cycle, or no path from `source` to `sink`.

    Examples:
        >>> BestPath([(0, 1), (1, 2), (0, 2)], source=0, sink=2)([-1.0, -1.0, -3.0])
        Array([1., 1., 0.], dtype=float32)
    """

    edges: Any = field(repr=False)
    source: Any
    sink: Any
    _schedule: Any = dynamic_field(None, hidden=True)

    def __post_init__(self) -> None:
        self._set_field("edges", read_edges(self.edges, "BestPath"))
        self._set_field("source", read_node(self.source))
        self._set_field("sink", read_node(self.sink))
        depths, inputs = _binarize_graph(self.edges, self.source, self.sink)
        self._set_field("_schedule", _schedule_nodes(depths[1:], inputs[1:]))

    def check(self, scores: Array) -> None:
        self._check_length(scores, len(self.edges), "edges")

    @jax.jit
    def best(self, scores: Array) -> Array:
        tails, edges, sink = self._schedule
        level_count, _, width = tails.shape
        offsets = 1 + width * np.arange(level_count, dtype=np.int32)
        padded_scores = jnp.pad(scale_for_sum(scores, scores.size), (0, 1))
        edge_scores = padded_scores.at[edges].get(mode="promise_in_bounds")

        def relax_level(values: Array, level: tuple) -> tuple[Array, Array]:
            offset, tails, edge_scores = level
            first, second = values.at[tails].get(mode="promise_in_bounds") + edge_scores
            maxima = jnp.maximum(first, second)
            return lax.dynamic_update_slice_in_dim(values, maxima, offset, 0), second > first

        def backtrack(node: Array, level: tuple) -> tuple[Array, Array]:
            offset, tails, edges, backpointers = level
            column, in_level = jnp.maximum(node - offset, 0), node >= offset
            slot = backpointers[column].astype(jnp.int32), column
            edge = jnp.where(in_level, edges[slot], scores.size)
            return jnp.where(in_level, tails[slot], node), edge

        values = jnp.zeros(1 + level_count * width, scores.dtype)
        values, backpointers = scan(relax_level, values, (offsets, tails, edge_scores))
        _, path = scan(backtrack, sink, (offsets, tails, edges, backpointers), reverse=True)
        indicator = jnp.zeros_like(scores).at[path].set(1, mode="drop")
        return set_nan(indicator, values[sink] == -jnp.inf)


def _binarize_graph(edges: Edges, source: Hashable, sink: Hashable) -> tuple[np.ndarray, ...]:
    """Build an equivalent graph of in-degree 2, so that no node's in-degree pads the others.

    Returns each new node's depth, and its two inputs as `(earlier node, edge)`. Node 0 is the
    source and the last node is the sink. The edge index `len(edges)` means no edge.
    """
    incoming = defaultdict(list)
    for edge, (tail, head) in enumerate(edges):
        incoming[head].append((tail, edge))
    try:
        tails = {head: [tail for tail, _ in pairs] for head, pairs in incoming.items()}
        order = list(graphlib.TopologicalSorter(tails).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(map(repr, error.args[1]))
        raise ValueError(
            f"BestPath needs a graph with no cycle, but found {cycle}. For a graph with cycles, "
            "use ShortestPath or GridPath."
        ) from None
    on_path = find_reachable(edges, source) & find_reachable((e[::-1] for e in edges), sink)
    if sink not in on_path or sink == source:
        raise ValueError(f"BestPath's graph has no path from {source!r} to {sink!r}.")

    depths, inputs, node_indices = [0], [[(0, len(edges))] * 2], {source: 0}
    for node in filter(lambda node: node in on_path and node != source, order):
        pairs = [(node_indices[tail], edge) for tail, edge in incoming[node] if tail in on_path]
        heap = sorted((depths[tail], tail, edge) for tail, edge in pairs)
        heap *= 2 if len(heap) == 1 else 1
        while len(heap) > 1:  # Merging the two shallowest inputs minimizes the depth.
            first, second = heapq.heappop(heap), heapq.heappop(heap)
            depths.append(second[0] + 1)
            inputs.append([first[1:], second[1:]])
            heapq.heappush(heap, (depths[-1], len(depths) - 1, len(edges)))
        node_indices[node] = len(depths) - 1
    return np.array(depths), np.array(inputs)


def _schedule_nodes(depths: np.ndarray, inputs: np.ndarray) -> tuple[np.ndarray, ...]:
    """Assign the nodes after the source to levels of equal width that read only earlier levels.

    Returns the tails and the edges, `[level_count, 2, width]`, and the sink's index in the values.
    """
    counts = np.bincount(depths)
    width = min(counts.max(), -(-2 * len(depths) // depths.max()))  # At most 2/3 is padding.
    padding = -counts % width
    slots = np.argsort(np.argsort(depths, kind="stable")) + (padding.cumsum() - padding)[depths]
    table = np.zeros(((counts + padding).sum(), 2, 2), np.int32)
    table[slots] = np.stack([np.append(0, slots + 1)[inputs[..., 0]], inputs[..., 1]], -1)
    tails, edges = table.reshape(-1, width, 2, 2).transpose(3, 0, 2, 1)
    return tails, edges, np.asarray(slots[-1] + 1, np.int32)
