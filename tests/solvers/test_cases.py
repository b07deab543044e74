"""Each solver at sizes beyond brute force, with padding, and with invalid input."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import LinearConstraint, milp
from scipy.sparse import coo_array
from scipy.sparse.csgraph import bellman_ford, maximum_bipartite_matching, minimum_spanning_tree

from projgrad.solvers import (
    Alignment,
    Argmax,
    Assignment,
    BestPath,
    Chain,
    Custom,
    External,
    Knapsack,
    SpanningTree,
    TopK,
)
from projgrad.testing import check_solver
from tests.structures import enumerate_taggings, solve_matching_with_scipy

pytestmark = pytest.mark.usefixtures("strict_dtypes")

nan, inf = np.nan, np.inf


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def sample_edges(nodes, density):
    rng = np.random.default_rng(0)
    pairs = itertools.combinations(range(nodes), 2)
    return rng.permutation([(a, b) for a, b in pairs if b == a + 1 or rng.random() < density])


@pytest.mark.parametrize("density", [0, 0.05, 1])
def test_paths_and_trees_match_scipy(density):
    edges = sample_edges(80, density)
    costs = sample_normal(len(edges))
    graph = coo_array((np.float64(costs), tuple(np.int32(edges.T))), (80, 80)).tocsr()
    path, tree = (np.asarray(s(-costs)) for s in (BestPath(edges, 3, 77), SpanningTree(edges)))
    assert path @ costs == pytest.approx(bellman_ford(graph, indices=3)[77], abs=1e-4)
    assert tree @ costs == pytest.approx(minimum_spanning_tree(graph).sum(), abs=1e-4)


def test_schedule_size_is_linear_with_a_high_degree_node():
    edges = [(i, i + 1) for i in range(2000)] + [(0, -i) for i in range(1, 2000)]
    edges += [(-i, 2000) for i in range(1, 2000)]
    solver = BestPath(edges, 0, 2000)
    assert sum(leaf.size for leaf in jax.tree.leaves(solver)) < 12 * len(edges)
    assert solver(np.ones(len(edges))).sum() == 2000


def test_nodes_may_be_any_hashable_values():
    edges = [((0, 0), (0, 1)), ((0, 1), "end"), ((0, 0), "end")]
    assert BestPath(iter(edges), [0, 0], "end")([1, 1, 3]).tolist() == [0, 0, 1]
    assert SpanningTree(edges)([1, 2, 3]).tolist() == [0, 1, 1]


def test_knapsack_matches_scipy():
    weights, scores = np.random.default_rng(0).integers(300, 800, 40) / 100, sample_normal(40) + 1
    best = milp(-scores, constraints=LinearConstraint(weights, ub=50), integrality=1, bounds=(0, 1))
    for typed_weights in (weights, np.float32(weights)):
        np.testing.assert_array_equal(Knapsack(typed_weights, 50)(scores), best.x.round())


def test_knapsack_boundary_values():
    assert Knapsack([0.1, 0.2, 3 * 0.1], 0.6)([1, 1, 1]).tolist() == [1, 1, 1]
    assert Knapsack([1e12, 2e12, 1e30], 2.5e12)([1, 2, 9]).tolist() == [0, 1, 0]
    assert Knapsack([0, 1], 0)([1, 1]).tolist() == [1, 0]
    assert Knapsack([0, 9], 2.5)([1, 1]).tolist() == [1, 0]
    assert Knapsack([1, 2], inf)([1, -1]).tolist() == [1, 0]
    solve_batch = jax.vmap(lambda weights: Knapsack(weights, 3)([3.0, 2.0, 2.0]))
    actual = solve_batch(jnp.array([[3, 1, 2], [1, 2, 9], [1, -1, 1]]))
    np.testing.assert_allclose(actual, [[0, 1, 1], [1, 1, 0], [nan] * 3], equal_nan=True)


@pytest.mark.parametrize("shape", [(30, 30), (10, 40), (40, 10)])
def test_assignment_matches_scipy(shape):
    scores = sample_normal(*shape) + 1000
    np.testing.assert_array_equal(Assignment()(scores), solve_matching_with_scipy(scores))


def test_assignment_is_accurate_with_one_very_large_score():
    scores = sample_normal(50, 6, 6)
    scores[:, 2, 3] = 1e9
    np.testing.assert_array_equal(
        Assignment()(scores), list(map(solve_matching_with_scipy, scores))
    )


def test_masked_assignment_has_maximum_cardinality():
    scores, is_valid = sample_normal(50, 6, 7), sample_normal(50, 6, 7, seed=1) > 0.6
    for solver in (Assignment(), External(solve_matching_with_scipy, score_ndim=2)):
        for y, s, mask in zip(
            np.asarray(solver(scores, where=is_valid)), scores, is_valid, strict=True
        ):
            assert y.sum() == (maximum_bipartite_matching(coo_array(mask).tocsr()) >= 0).sum()
            np.testing.assert_array_equal(
                y, solve_matching_with_scipy(np.where(mask, s, -1e3)) * mask
            )


def test_long_chain_resolves_small_differences():
    unary = 1000 + np.float32([[0, 1e-3], [1e-3, 0]] * 5000)
    tags, counts = Chain()((unary, np.zeros((2, 2))))
    np.testing.assert_array_equal(tags.argmax(-1), [1, 0] * 5000)
    assert counts.tolist() == [[0, 4999], [5000, 0]]


@pytest.mark.parametrize("is_valid", [[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 1, 1]])
def test_chain_skips_padding_anywhere(is_valid):
    is_valid, unary, transitions = (
        np.array(is_valid, bool),
        sample_normal(20, 6, 3),
        sample_normal(3, 3),
    )
    expected = Chain()((unary[:, is_valid], transitions))
    unary[:, ~is_valid] = nan
    tags, counts = Chain()([unary, transitions], where=is_valid[None])
    np.testing.assert_array_equal(tags[:, is_valid], expected[0])
    np.testing.assert_array_equal(counts, expected[1])
    assert not tags[:, ~is_valid].any()


@pytest.mark.parametrize(
    "solver",
    [Alignment(), Assignment(), External(solve_matching_with_scipy, score_ndim=2)],
    ids=type,
)
def test_result_is_invariant_to_padded_rows_and_columns(solver):
    rows, columns = np.array([0, 1, 1, 0, 1, 1, 1, 0], bool), np.array([1, 0, 1, 1, 0], bool)
    scores, is_valid = sample_normal(20, 8, 5), np.outer(rows, columns)
    actual = solver(np.where(is_valid, scores, nan), where=is_valid[None])
    np.testing.assert_array_equal(
        actual[:, rows][..., columns], solver(scores[:, rows][..., columns])
    )
    assert not actual[:, ~is_valid].any()


def test_too_few_selectable_entries():
    assert TopK(2)([1.0, 2, 3], where=[0, 1, 0]).tolist() == [0, 1, 0]
    assert TopK(0)([1.0, 2]).tolist() == [0, 0]
    assert SpanningTree([(0, 1), (1, 2), (2, 3)])([-1, -inf, -1]).tolist() == [1, 0, 1]
    assert jnp.isnan(BestPath([(0, 1), (1, 2)], 0, 2)([1, -inf])).all()
    assert jnp.isnan(Alignment()(np.zeros((3, 3)), where=[1, 1, 0])[:2]).all()
    assert jnp.isnan(Chain()(([[0, -inf], [-inf, 0]], [[0, -inf], [0, 0]]))[0]).all()


def test_external_solver_runs_once_for_each_valid_example():
    calls = []

    def select_positive(scores):
        calls.append(scores)
        return (scores > 0).tolist()

    actual = External(select_positive)([[1, -1], [nan, 1], [-inf, -inf], [-inf, 2]])
    np.testing.assert_allclose(actual, [[1, 0], [nan, nan], [0, 0], [0, 1]], equal_nan=True)
    assert len(calls) == 2
    assert all(type(s) is np.ndarray and np.isfinite(s).all() for s in calls)


def test_external_shape_error_names_the_function():
    with pytest.raises(Exception, match=r"argmax must return an indicator in the shape.*\(2,\)"):
        External(np.argmax)([1.0, 2.0]).block_until_ready()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: BestPath([(0, 1), (1, 2), (2, 1), (2, 3)], 0, 3),
            "no cycle, but found 1 -> 2 -> 1",
        ),
        (lambda: BestPath([(0, 0), (0, 1)], 0, 1), "no cycle"),
        (lambda: BestPath([(0, 1), (2, 1)], 0, 2), "no path from 0 to 2"),
        (lambda: BestPath([(0, 1)], 0, 9), "no path from 0 to 9"),
        (lambda: BestPath([(0, 1)], 0, 0), "no path from 0 to 0"),
        (lambda: BestPath([(0, 1)], 0, 1)([1, 2]), "each of its 1 edges"),
        (lambda: BestPath(np.zeros((2, 5)), 0, 1), r"pairs of nodes, in the shape \[E, 2\]"),
        (lambda: SpanningTree([]), "one or more pairs"),
        (lambda: SpanningTree([(0, 1), (2, 3)]), "disconnected: no path joins 0 and 2"),
        (lambda: jax.jit(SpanningTree)(jnp.array([[0, 1]])), "concrete edges"),
        (lambda: TopK(3)([1, 2]), "k is 3, above the number of scores, 2"),
        (lambda: TopK(-1), "concrete integer"),
        (lambda: TopK(1.5), "concrete integer"),
        (lambda: Knapsack([1, -1], 1), "not negative"),
        (lambda: Knapsack([1, 1], -1), "capacity must be"),
        (lambda: Knapsack([[1, 1]], 1), "one axis"),
        (lambda: Knapsack([1, 1], 1)([1, 2, 3]), "each of its 2 weights"),
        (lambda: Knapsack([np.pi, np.e, 1], 5), "exceeds the limit.*Round the weights"),
        (lambda: jax.jit(lambda w: Knapsack(w, 1))(jnp.ones(2)), "must be integers"),
        (lambda: Chain()(np.zeros((2, 2))), r"ranks for one example: \(2, 2\)"),
        (lambda: Chain()((np.zeros((4, 2)), np.zeros((3, 3)))), r"transitions \[K, K\]"),
        (lambda: Alignment()(np.zeros((2, 3))), r"frames >= symbols.*\(2, 3\)"),
        (lambda: Assignment()([1, 2]), "at least 2 axes"),
        (lambda: Argmax()(np.zeros((3, 0))), "must be non-empty"),
        (lambda: Argmax()({"a": [1, 2]}), "one array of scores"),
        (lambda: Custom(jnp.argmax)([1, 2]), r"argmax must return an indicator in the shape"),
        (lambda: Custom(Argmax), "A solver is an instance"),
    ],
)
def test_invalid_input_raises_with_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("k", [33, 150, 299, 300])
def test_large_top_k_matches_a_stable_sort(k):
    scores = np.stack(
        [
            sample_normal(300),
            sample_normal(300).round(),
            np.zeros(300),
            1e38 * np.sign(sample_normal(300)),
        ]
    )
    scores = np.float32(
        [*scores, np.where(sample_normal(300, seed=1) > 0, sample_normal(300), -np.inf)]
    )
    ranks = np.argsort(np.argsort(-scores, stable=True))
    np.testing.assert_array_equal(TopK(k)(scores), (ranks < k) & (scores > -np.inf))


@pytest.mark.parametrize("shape", [(60, 60), (25, 70), (70, 25)])
def test_large_assignments_with_and_without_ties_match_scipy(shape):
    product = np.outer(*map(np.arange, shape))  # Every row has the same best column.
    scores = np.float32(
        [sample_normal(*shape), sample_normal(*shape).round(), np.zeros(shape), product]
    )
    for y, s in zip(np.asarray(Assignment()(scores)), scores, strict=True):
        assert (y.sum(), y.sum(0).max(), y.sum(1).max()) == (min(shape), 1, 1)
        assert (y * s).sum() == pytest.approx((solve_matching_with_scipy(s) * s).sum(), rel=1e-6)


def test_knapsack_reads_rounded_float32_weights_as_decimals():
    weights = np.repeat(np.float32([3.14, 4.57, 7.78, 5.12]), 4)
    for rounded in jnp.round(weights, 2), np.nextafter(weights, np.float32(0)).tolist():
        assert Knapsack(rounded, 20)(np.ones(16)).sum() == 5
    assert Knapsack(np.nextafter(weights, np.float32(9)), 6.28)(np.ones(16)).sum() == 2


def test_chain_with_a_matrix_for_each_position_matches_brute_force():
    one_hots = [tags for tags, _ in enumerate_taggings(4, 3)]
    check_solver(Chain(), [(y, y[:-1, :, None] * y[1:, None]) for y in one_hots])


def test_chain_with_a_matrix_for_each_position_skips_padding():
    unary, transitions = sample_normal(3, 4, 3), sample_normal(3, 3, 3, seed=1)
    expected = Chain(per_position=True)((unary[:, [0, 2]], transitions[:1]))
    transitions[1:] = nan
    tags, counts = Chain(per_position=True)((unary, transitions), where=[[1, 0, 1, 0]])
    np.testing.assert_array_equal(tags[:, [0, 2]], expected[0])
    np.testing.assert_array_equal(counts, np.pad(expected[1], [(0, 0), (0, 2), (0, 0), (0, 0)]))
