"""Each solver on a batch, against SciPy or a batched NumPy program."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csgraph, csr_array

from benchmarks.harness.sections import Config, Row
from benchmarks.harness.timing import (
    assert_trees_close,
    compare_with_peer,
    format_shape,
    time_interleaved,
)
from projgrad import solvers

KEY_FIELDS = ("solver", "scores")
COLUMNS = {
    "Solver": "{solver}",
    "Scores": "{scores}",
    "Time": "{seconds:duration}",
    "Peer": "{peer}",
    "Speedup": "{speedup:ratio}",
    "Compile (s)": "{compile_seconds:.2f}",
}

# Each peer returns each example's maximum total score. The NumPy peers do not backtrack.


def _solve_chain(scores: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    unary, transitions = scores
    value = unary[:, 0]
    for row in unary.swapaxes(0, 1)[1:]:
        value = (value[:, :, None] + transitions).max(1) + row
    return value.max(1)


def _solve_alignment(scores: np.ndarray) -> np.ndarray:
    value = np.full((len(scores), scores.shape[2] + 1), -np.inf, np.float32)
    value[:, 0] = 0
    for row in scores.swapaxes(0, 1):
        value[:, 1:], value[:, 0] = np.maximum(value[:, :-1], value[:, 1:]) + row, -np.inf
    return value[:, -1]


def _solve_knapsack(weights: np.ndarray, capacity: int, scores: np.ndarray) -> np.ndarray:
    value = np.zeros((len(scores), capacity + 1), np.float32)
    for weight, score in zip(weights, scores.T, strict=True):
        value[:, weight:] = np.maximum(value[:, weight:], value[:, :-weight] + score[:, None])
    return value[:, -1]


def _solve_assignment(scores: np.ndarray) -> np.ndarray:
    return np.array([s[linear_sum_assignment(s, maximize=True)].sum() for s in scores])


def _solve_on_graph(cost_fn: Callable, edges: np.ndarray, scores: np.ndarray) -> np.ndarray:
    node_count, totals = edges.max() + 1, []
    graph = csr_array((np.ones(len(edges)), tuple(np.int32(edges.T))), (node_count, node_count))
    for row in scores:
        graph.data[:] = -row  # The edges are sorted, as a CSR matrix stores them.
        totals.append(-cost_fn(graph))
    return np.array(totals)


def make_grid_edges(side: int) -> np.ndarray:
    nodes = np.arange(side * side).reshape(side, side)
    horizontal, vertical = (
        zip(x[:, :-1].flat, x[:, 1:].flat, strict=True) for x in (nodes, nodes.T)
    )
    return np.array(sorted([*horizontal, *vertical]))


def _make_cyclic_grid_edges(side: int) -> np.ndarray:
    cells = np.argwhere(np.ones((side, side)))
    return np.argwhere(abs(cells[:, None] - cells).max(-1) == 1)


def _generate_cyclic_cases(sample_scores: Callable) -> Iterator[tuple]:
    for batch_size, side in (128, 18), (8, 60):
        edges = _make_cyclic_grid_edges(side)
        peer = functools.partial(
            _solve_on_graph, lambda g: csgraph.dijkstra(g, indices=0)[-1], edges
        )

        def solve_cells(scores: np.ndarray, peer: Callable = peer, heads: Any = edges[:, 1]) -> Any:
            return peer(scores.reshape(len(scores), -1)[:, heads]) + scores[:, 0, 0]

        solver = solvers.ShortestPath(edges, 0, side**2 - 1)
        yield solver, "SciPy", sample_scores(batch_size, len(edges)), peer
        yield solvers.GridPath(), "SciPy", sample_scores(batch_size, side, side), solve_cells


def _generate_cases() -> Iterator[tuple[solvers.Solver, str, Any, Callable]]:
    rng = np.random.default_rng(0)

    def sample_scores(*shape: int) -> np.ndarray:
        return -rng.uniform(0.1, 1, shape).astype(np.float32)

    for shape in (128, 30, 17), (8, 500, 60):
        yield (
            solvers.Chain(),
            "NumPy",
            (sample_scores(*shape), sample_scores(shape[2], shape[2])),
            _solve_chain,
        )
    for shape in (128, 60, 10), (8, 1000, 150):
        yield solvers.Alignment(), "NumPy", sample_scores(*shape), _solve_alignment
    for batch_size, item_count, capacity in (128, 30, 100), (8, 300, 5000):
        weights = rng.integers(1, 40, item_count)
        peer = functools.partial(_solve_knapsack, weights, capacity)
        yield (
            solvers.Knapsack(weights, capacity),
            "NumPy",
            -sample_scores(batch_size, item_count),
            peer,
        )
    for shape in (128, 10, 10), (8, 100, 100):
        yield solvers.Assignment(), "SciPy", sample_scores(*shape), _solve_assignment
    for batch_size, side in (128, 5), (8, 60):
        edges = make_grid_edges(side)
        peer = functools.partial(
            _solve_on_graph, lambda g: csgraph.dijkstra(g, indices=0)[-1], edges
        )
        yield (
            solvers.BestPath(edges, 0, side**2 - 1),
            "SciPy",
            sample_scores(batch_size, len(edges)),
            peer,
        )
    for batch_size, edges in (
        (128, np.array(list(itertools.combinations(range(15), 2)))),
        (8, make_grid_edges(60)),
    ):
        peer = functools.partial(
            _solve_on_graph, lambda g: csgraph.minimum_spanning_tree(g).sum(), edges
        )
        yield solvers.SpanningTree(edges), "SciPy", sample_scores(batch_size, len(edges)), peer
    for k, shape in (5, (128, 100)), (1000, (8, 20_000)):
        yield (
            solvers.TopK(k),
            "NumPy",
            sample_scores(*shape),
            lambda s, k=k: np.partition(s, -k)[:, -k:].sum(1),
        )
    yield from _generate_cyclic_cases(sample_scores)


def generate_rows(config: Config) -> Iterator[Row]:
    for solver, peer_name, scores, peer in _generate_cases():
        shape = format_shape(jax.tree.leaves(scores)[0].shape)
        labels = {"solver": type(solver).__name__, "scores": shape, "peer": peer_name}
        if not config.is_selected(*labels.values()):
            continue
        timing, peer_timing = time_interleaved(
            (solver, (jax.tree.map(jnp.asarray, scores),)), unjitted=[(peer, (scores,))]
        )
        leaf_totals = jax.tree.map(
            lambda y, s: (np.asarray(y) * s).reshape(len(y), -1).sum(1), timing.result, scores
        )
        assert_trees_close(sum(jax.tree.leaves(leaf_totals)) / peer_timing.result, 1, 1e-4)
        yield labels | compare_with_peer(timing, peer_timing)
