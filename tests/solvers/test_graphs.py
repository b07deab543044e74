"""`ShortestPath`, `GridPath` and `Arborescence` at larger sizes, with padding and invalid input."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra

import projgrad as pg
from projgrad.solvers import Arborescence, GridPath, ShortestPath
from tests.structures import enumerate_dependency_trees, enumerate_grid_paths, make_grid_edges

pytestmark = pytest.mark.usefixtures("strict_dtypes")

RNG, nan, inf = np.random.default_rng(0), np.nan, np.inf


@jax.jit
def solve(solver, scores, where=None, context=None):
    return solver(scores, where=where, context=context)


def compute_distances(edges, costs, source):
    shape = (edges.max() + 1,) * 2
    return dijkstra(coo_array((np.float64(costs), tuple(np.int32(edges.T))), shape), indices=source)


def test_shortest_path_matches_scipy_with_hubs_and_zero_cost_cycles():
    is_edge = RNG.random((60, 60)) < 0.05
    is_edge[:, 7] = is_edge[:40, 59] = is_edge[0, 1:5] = True
    edges = np.argwhere(is_edge)
    costs = np.float32(RNG.normal(0.5, size=(30, len(edges))) ** 3)
    costs[0], costs[:, edges[:, 1] == 59] = 0, 20 * abs(costs[:, edges[:, 1] == 59])
    for path, cost in zip(
        np.asarray(solve(ShortestPath(edges, 0, 59), -costs)), costs, strict=True
    ):
        tails, heads = edges[path > 0].T
        assert sorted([0, *heads]) == sorted([59, *tails]) == sorted({0, *heads})
        expected = compute_distances(edges, cost.clip(1e-30), 0)[59]
        assert path @ cost.clip(0) == pytest.approx(expected, rel=1e-5, abs=1e-20)


@pytest.mark.parametrize("neighbors", [4, 8])
def test_grid_path_matches_scipy_with_per_example_endpoints(neighbors):
    edges = np.array(make_grid_edges(9, 13, neighbors))
    costs = np.float32(np.exp(3 * RNG.normal(size=(3, 4, 9, 13))))
    source, sink = RNG.integers(0, (9, 13), (2, 3, 4, 2))
    paths = np.asarray(solve(GridPath(neighbors), -costs, context=(source, sink)))
    for i in np.ndindex(3, 4):
        cost, first, last = costs[i].ravel(), source[i] @ (13, 1), sink[i] @ (13, 1)
        expected = compute_distances(edges, cost[edges[:, 1]], first)[last] + cost[first]
        assert paths[i].ravel() @ cost == pytest.approx(expected, rel=1e-5)
        assert paths[i].ravel()[[first, last]].all()


def test_grid_path_with_4_neighbors_matches_brute_force():
    pg.testing.check_solver(GridPath(4), enumerate_grid_paths(3, 4, 4))


def test_grid_path_padding_and_obstacles():
    scores = np.float32([[[-1, -9, nan], [-2, -1, nan], [nan] * 3]] * 3)
    scores[1, 1, 0], scores[2, 0, 1], scores[2, 1, 0] = -inf, -inf, -inf
    paths = np.asarray(solve(GridPath(4), scores, ~np.isnan(scores)))
    assert paths[:2].reshape(2, 9).tolist() == [
        [1, 0, 0, 1, 1] + [0] * 4,
        [1, 1, 0, 0, 1] + [0] * 4,
    ]
    assert np.isnan(paths[2]).all()


TREES = np.array(list(enumerate_dependency_trees(5)))


@given(
    arrays(
        np.float32,
        (5, 6),
        elements=st.sampled_from([-inf, -2, -1, 0, 0.5, 1, 3]),
        fill=st.nothing(),
    )
)
def test_arborescence_matches_brute_force_with_ties_and_forbidden_arcs(scores):
    scores[range(5), range(1, 6)] = 9  # A self-loop is never selected, and no row is padding.
    totals, tree = (
        np.where(TREES > 0, scores, 0).sum((1, 2)),
        np.asarray(solve(Arborescence(), scores)),
    )
    if totals.max() == -inf:
        assert np.isnan(tree).all()
    else:
        assert totals[(tree == TREES).all((1, 2))].tolist() == [totals.max()]


def test_arborescence_recovers_a_planted_tree_behind_cycles():
    # The same offset on all arcs from the root changes no single-root tree's rank.
    heads = np.array([RNG.integers(1, i + 1) if i else 0 for i in range(60)])
    scores = np.float32(RNG.uniform(size=(60, 61)) + 99 * np.eye(61)[heads])
    scores[:, 0] += 1000
    scores[0, 1:] += 150
    np.testing.assert_array_equal(solve(Arborescence(), scores).argmax(-1), heads)


def test_arborescence_skips_padded_words_and_takes_head_indices():
    is_word, scores = np.array([0, 1, 1, 0, 1, 1, 1], bool), np.float32(RNG.normal(size=(20, 5, 6)))
    columns, padded = np.flatnonzero([1, *is_word]), np.full((20, 7, 8), nan, np.float32)
    padded[np.ix_(range(20), is_word, columns)] = scores
    heads = np.full((20, 7), -1)
    heads[:, is_word] = columns[
        TREES[np.tensordot(scores, TREES, ((1, 2), (1, 2))).argmax(1)].argmax(-1)
    ]
    oracle, key = pg.oracles.Hamming(Arborescence()), jax.random.key(0)
    loss, tree = pg.direct_loss(
        padded, heads, oracle, where=heads >= 0, key=key, return_solution=True
    )
    assert not loss.any()
    np.testing.assert_array_equal(tree, heads[..., None] == np.arange(8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pg.solvers.BestPath([(0, 1), (1, 0)], 0, 1), "use ShortestPath"),
        (lambda: ShortestPath([(0, 1), (2, 1)], 0, 2), "no path from 0 to 2"),
        (lambda: ShortestPath([(0, 1)], 0, 1)([1, 2]), "each of its 1 edges"),
        (lambda: GridPath(6), "neighbors must be 4 or 8"),
        (lambda: GridPath(source=3), "source must be two integers"),
        (lambda: GridPath(sink=(2, 0))(np.zeros((2, 2))), "is outside"),
        (lambda: Arborescence()(np.zeros((3, 3))), r"scores \[n, n \+ 1\]"),
    ],
)
def test_invalid_input_raises_with_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
