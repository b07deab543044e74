"""The contract of every solver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import projgrad as pg
from tests.structures import SOLVERS, enumerate_subsets

pytestmark = pytest.mark.usefixtures("strict_dtypes")

for_each_solver = pytest.mark.parametrize(("solver", "structures"), SOLVERS.values(), ids=SOLVERS)


def sample_scores(like, *batch):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda y: np.float32(rng.integers(-99, 99, batch + y.shape) / 64), like)


def assert_same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, jax.tree.map(np.float64, actual), expected)


def test_every_solver_is_in_the_table():
    assert set(SOLVERS) == set(pg.solvers.__all__) - {"Solver"}


@for_each_solver
def test_matches_brute_force(solver, structures):
    pg.testing.check_solver(solver, structures)


@for_each_solver
def test_result_is_invariant_to_scale_dtype_and_container(solver, structures):
    scores, solve = sample_scores(structures[0], 2, 3), jax.jit(lambda solver, x: solver(x))
    expected = jax.device_get(solve(solver, scores))
    for factor in (2.0**-90, 2.0**127):
        assert_same(solve(solver, jax.tree.map(lambda x: x * factor, scores)), expected)  # noqa: B023
    bfloat16_result = solve(solver, jax.tree.map(jnp.bfloat16, scores))
    assert jax.tree.leaves(bfloat16_result)[0].dtype == jnp.bfloat16
    assert_same(bfloat16_result, expected)
    lists = jax.tree.map(lambda x: x[1, 2].tolist(), scores)
    assert_same(solver(lists), jax.tree.map(lambda y: y[1, 2], expected))
    with jax.enable_x64():
        assert_same(solve(solver, jax.tree.map(np.float64, scores)), expected)


@for_each_solver
def test_nan_infinity_and_padding_affect_only_their_example(solver, structures):
    scores, is_valid = sample_scores(structures[0], 5), np.array([1, 1, 1, 1, 0], bool)
    scores = scores - 2 if solver.clips_scores else scores
    solve = jax.jit(lambda x: solver(x, where=is_valid))
    expected = jax.tree.leaves(solve(scores))[0]
    first, is_required = jax.tree.leaves(scores)[0], jax.tree.leaves(structures[-1])[0] > 0
    first[1].flat[2], first[2][is_required], first[3], first[4] = np.nan, np.inf, -np.inf, np.nan
    actual = np.asarray(jax.tree.leaves(solve(scores))[0])
    np.testing.assert_array_equal(actual[0], expected[0])
    assert np.isnan(actual[1]).all()
    assert actual[2][is_required].all()
    assert not actual[3:].any()


@pytest.mark.parametrize(
    "faulty_solver", [lambda s: s > 0.5, lambda s: s == s.max(), lambda s: jax.nn.sigmoid(1e9 * s)]
)
def test_check_solver_rejects_a_faulty_solver(faulty_solver):
    with pytest.raises(AssertionError, match="not the best output"):
        pg.testing.check_solver(faulty_solver, enumerate_subsets(3))
