"""Reading a graph from a list of edges."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np

from projgrad._core.validation import is_concrete

type Edges = tuple[tuple[Hashable, Hashable], ...]


def read_node(node: Any) -> Hashable:
    """Return `node` as a hashable value. A list, such as coordinates, becomes a tuple."""
    node = node.tolist() if isinstance(node, np.ndarray | np.generic | jax.Array) else node
    return tuple(map(read_node, node)) if isinstance(node, list | tuple) else node


def read_edges(edges: Any, name: str) -> Edges:
    edges = edges if hasattr(edges, "shape") else list(edges)
    if not is_concrete(edges):
        raise ValueError(f"{name} needs concrete edges. To vary the graph, mask some with `where`.")
    pairs: Any = read_node(edges)
    if not pairs or not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"{name}'s edges must be one or more pairs of nodes, in the shape [E, 2].")
    return pairs


def find_reachable(edges: Iterable[tuple[Hashable, Hashable]], source: Hashable) -> set[Hashable]:
    heads = defaultdict(list)
    for tail, head in edges:
        heads[tail].append(head)
    visited, frontier = {source}, [source]
    while frontier:
        discovered = set(heads[frontier.pop()]) - visited
        visited |= discovered
        frontier += discovered
    return visited
