"""The maximum spanning tree of an undirected graph."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from projgrad._core.control_flow import while_loop
from projgrad._core.dataclass import dynamic_field
from projgrad.solvers._base import Solver
from projgrad.solvers._graphs import find_reachable, read_edges


@dataclass(frozen=True, eq=False, repr=False)
class SpanningTree(Solver):
    """The spanning tree with the highest total score, by Borůvka's algorithm.

    The scores are `[..., E]`, one for each edge, and the result is the indicator of the tree's
    edges. If scores of `-inf` disconnect the graph, the result is a spanning forest.

    Args:
        edges: `E` pairs of hashable nodes, which form a connected undirected graph.

    Raises:
        ValueError: If the graph is disconnected.

    Examples:
        >>> SpanningTree([(0, 1), (1, 2), (0, 2)])([1.0, -1.0, 3.0])
        Array([1., 0., 1.], dtype=float32)
    """

    edges: Any = field(repr=False)
    _node_count: int = field(default=0, init=False, repr=False)
    _endpoints: Any = dynamic_field(None, hidden=True)

    def __post_init__(self) -> None:
        edges = read_edges(self.edges, "SpanningTree")
        index = {node: i for i, node in enumerate(dict.fromkeys(itertools.chain(*edges)))}
        reachable = find_reachable(edges + tuple((b, a) for a, b in edges), root := edges[0][0])
        if others := [node for node in index if node not in reachable]:
            raise ValueError(
                f"SpanningTree's graph is disconnected: no path joins {root!r} and {others[0]!r}."
            )
        self._set_field("edges", edges)
        self._set_field("_node_count", len(index))
        self._set_field("_endpoints", np.array([(index[a], index[b]) for a, b in edges], "i4").T)

    def check(self, scores: Array) -> None:
        self._check_length(scores, len(self.edges), "edges")

    @jax.jit
    def best(self, scores: Array) -> Array:
        nodes, no_edge = jnp.arange(self._node_count, dtype=jnp.int32), scores.size
        edges = jnp.arange(scores.size, dtype=jnp.int32)[None]

        def find_cut_edges(components: Array) -> Array:
            tails, heads = components[self._endpoints[0]], components[self._endpoints[1]]
            return (tails != heads) & (scores > -jnp.inf)

        def merge_components(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            # Each component selects its best cut edge. The first wins a tie, so no cycle forms.
            components, indicator, is_cut = state
            ends, weights = components[self._endpoints], jnp.where(is_cut, scores, -jnp.inf)[None]
            maxima = jnp.full(nodes.shape, -jnp.inf, scores.dtype).at[ends].max(weights)
            candidates = jnp.where(is_cut[None] & (weights == maxima[ends]), edges, no_edge)
            edge = jnp.full_like(nodes, no_edge).at[ends].min(candidates)
            parents = jnp.where(edge < no_edge, ends[0, edge] + ends[1, edge] - nodes, nodes)
            parents = jnp.where(parents[parents] == nodes, jnp.minimum(parents, nodes), parents)
            roots = while_loop(lambda p: (p[p] != p).any(), lambda p: p[p], parents)[components]
            return roots, indicator.at[edge].set(1, mode="drop"), find_cut_edges(roots)

        initial_state = nodes, jnp.zeros_like(scores), find_cut_edges(nodes)
        return while_loop(lambda state: state[2].any(), merge_components, initial_state)[1]
