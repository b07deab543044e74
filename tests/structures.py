"""Every structure of a small instance of each solver, listed without any of the library's code."""

import itertools
import math

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from projgrad import solvers

# Parallel edges, a long skip, a dead end, and edges into the source and out of the sink.
DAG = [
    (1, 2),
    (1, 2),
    (1, 3),
    (2, 3),
    (2, 4),
    (3, 4),
    (1, 5),
    (3, 5),
    (4, 5),
    (2, 7),
    (0, 1),
    (5, 6),
]
GRAPH = [(0, 1), (1, 2), (2, 0), (2, 3), (3, 4), (4, 2), (1, 0), (3, 3), (4, 0)]
CYCLIC_GRAPH = [*DAG, (3, 2), (4, 2), (4, 3), (2, 1), (3, 3), (5, 3), (7, 4), (6, 3), (0, 3)]
WEIGHTS = np.array([0.5, 1.25, 0.0, 2.0, 0.75, 9.0, 1.0])


def enumerate_subsets(n, predicate=lambda y: True):
    return [y for y in map(np.array, itertools.product([0, 1], repeat=n)) if predicate(y)]


def enumerate_taggings(length, tags):
    for path in itertools.product(range(tags), repeat=length):
        counts = np.zeros((tags, tags))
        np.add.at(counts, (list(path[:-1]), list(path[1:])), 1)
        yield np.eye(tags)[list(path)], counts


def enumerate_alignments(frames, symbols):
    steps = enumerate_subsets(frames - 1, lambda y: y.sum() == symbols - 1)
    return [np.eye(symbols)[np.append(0, y.cumsum())] for y in steps]


def enumerate_matchings(rows, columns):
    if rows > columns:
        return [y.T for y in enumerate_matchings(columns, rows)]
    return [np.eye(columns)[list(p)] for p in itertools.permutations(range(columns), rows)]


def enumerate_paths(edges, source, sink):
    if source == sink:
        return [np.zeros(len(edges))]
    out_edges = [(i, head) for i, (tail, head) in enumerate(edges) if tail == source]
    return [
        np.eye(len(edges))[i] + y
        for i, head in out_edges
        for y in enumerate_paths(edges, head, sink)
    ]


def enumerate_simple_paths(edges, path, sink):
    """Yield the edge indices of each simple path to `sink` that extends the nodes in `path`."""
    if path[-1] == sink:
        yield []
        return
    for i, (tail, head) in enumerate(edges):
        if tail == path[-1] and head not in path:
            yield from ([i, *rest] for rest in enumerate_simple_paths(edges, [*path, head], sink))


def make_grid_edges(height, width, neighbors):
    pairs = itertools.permutations(enumerate(np.ndindex(height, width)), 2)
    max_distance = 1 if neighbors == 4 else 1.5
    return [(i, j) for (i, a), (j, b) in pairs if math.dist(a, b) <= max_distance]


def enumerate_grid_paths(height, width, neighbors):
    """Return the indicators of the cells on each corner-to-corner path, the longest first."""
    edges, size = np.array(make_grid_edges(height, width, neighbors)), height * width
    paths = enumerate_simple_paths(edges.tolist(), [0], size - 1)
    masks = {tuple(np.isin(np.arange(size), edges[path])) for path in paths}
    return [np.reshape(mask, (height, width)) / 1 for mask in sorted(sorted(masks), key=sum)[::-1]]


def enumerate_dependency_trees(word_count):
    for heads in itertools.product(range(word_count + 1), repeat=word_count):
        ancestors = parents = np.array([0, *heads])
        for _ in range(word_count):
            ancestors = parents[ancestors]
        if heads.count(0) == 1 and not ancestors.any():
            yield np.eye(word_count + 1)[list(heads)]


def enumerate_trees(edges):
    endpoints, nodes = np.array(edges), np.max(edges) + 1

    def is_spanning(y):
        graph = coo_array((y[y > 0], tuple(endpoints[y > 0].T)), (nodes, nodes))
        return connected_components(graph, directed=False)[0] == 1

    return enumerate_subsets(len(edges), lambda y: y.sum() == nodes - 1 and is_spanning(y))


def solve_matching_with_scipy(scores):
    indicator = np.zeros_like(scores)
    indicator[linear_sum_assignment(scores, maximize=True)] = 1
    return indicator


SOLVERS = {
    "Argmax": (solvers.Argmax(), list(np.eye(5))),
    "TopK": (solvers.TopK(3), enumerate_subsets(6, lambda y: y.sum() == 3)),
    "Knapsack": (
        solvers.Knapsack(WEIGHTS, 2.6),
        enumerate_subsets(7, lambda y: y @ WEIGHTS <= 2.6),
    ),
    "Chain": (solvers.Chain(), list(enumerate_taggings(4, 3))),
    "Alignment": (solvers.Alignment(), enumerate_alignments(7, 4)),
    "Assignment": (solvers.Assignment(), enumerate_matchings(4, 3)),
    "BestPath": (solvers.BestPath(DAG, 1, 5), enumerate_paths(DAG, 1, 5)),
    "ShortestPath": (
        solvers.ShortestPath(CYCLIC_GRAPH, 1, 5),
        [
            np.isin(range(len(CYCLIC_GRAPH)), path) / 1
            for path in enumerate_simple_paths(CYCLIC_GRAPH, [1], 5)
        ],
    ),
    "GridPath": (solvers.GridPath(), enumerate_grid_paths(3, 4, 8)),
    "Arborescence": (solvers.Arborescence(), list(enumerate_dependency_trees(4))),
    "SpanningTree": (solvers.SpanningTree(GRAPH), enumerate_trees(GRAPH)),
    "External": (
        solvers.External(solve_matching_with_scipy, score_ndim=2),
        enumerate_matchings(3, 4),
    ),
    "Custom": (solvers.Custom(lambda scores: scores > 0), enumerate_subsets(4)),
}
