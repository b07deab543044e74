"""Certificates, failures, state and exact special cases of the iterative sets."""

import itertools

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.optimize import brentq, linear_sum_assignment

import projgrad as pg
from projgrad import sets
from tests.constraints.training import train
from tests.reference import compute_norm, to_float64
from tests.sets.hard_problems import project_by_nnls, project_transport_by_nnls
from tests.sets.table import ITERATIVE, SETS, Case

PRICES = np.logspace(0, 4, 20, dtype=np.float32)
BUDGET_ROWS, BUDGET_BOUNDS = np.vstack([-np.eye(20), PRICES]), np.append(np.zeros(20), 100)
BUDGETS = {
    "Polyhedron": sets.Polyhedron(BUDGET_ROWS, BUDGET_BOUNDS, axis=-1),
    "Intersection": sets.Intersection(sets.NonNegative(), sets.Halfspace(PRICES, 100, axis=-1)),
}


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def test_convexity_on_four_points():
    convex = sets.Polyhedron([[-1, 2, -1, 0], [0, -1, 2, -1]], [0, 0])
    np.testing.assert_allclose(convex.project([0, 3, 4, 4]), [0.8, 2.1, 3.4, 4.7], rtol=2e-7)


@pytest.mark.parametrize("budget", BUDGETS.values(), ids=BUDGETS)
class TestBudgetWithUnequalPrices:
    def test_projection_matches_the_reference(self, budget):
        x = 100 * sample_normal(64, 20)
        z = to_float64(budget.project(x))
        expected = [project_by_nnls(row, BUDGET_ROWS, BUDGET_BOUNDS) for row in x]
        np.testing.assert_allclose(z, expected, atol=1e-4)
        assert z.min() == 0
        assert (z @ PRICES).max() <= 100 * (1 + 2e-6)

    def test_violation_is_in_units_of_the_budget(self, budget):
        assert budget.violation(184 / 20 / PRICES) == pytest.approx(84, rel=1e-5)

    def test_adam_reaches_the_optimum(self, budget):
        target = 3 * abs(sample_normal(20))
        tx = pg.constrain(optax.adam(optax.cosine_decay_schedule(0.1, 2000)), budget)
        path = train(tx, jnp.zeros(20, "float32"), lambda x, _: x - target, 2000, history=True)
        assert path.min() == 0
        assert (to_float64(path) @ PRICES).max() <= 100 * (1 + 1e-4)
        expected = project_by_nnls(target, BUDGET_ROWS, BUDGET_BOUNDS)
        np.testing.assert_allclose(path[-1], expected, atol=2e-3)


def test_a_single_point_intersection():
    point = sets.Intersection(sets.Simplex(axis=1), sets.L2Ball(0.25, axis=1))
    np.testing.assert_allclose(point.project(sample_normal(8, 16)), 1 / 16, rtol=1e-6)


@pytest.mark.parametrize("order", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_gradient_of_a_projection_onto_signed_differences(order):
    g, (x, cotangent) = -np.diff(np.eye(100), order, axis=0), sample_normal(2, 16, 100)
    constraint = sets.Polyhedron(g, np.zeros(len(g)), axis=1)
    actual = jax.grad(lambda x: (constraint.project(x) * cotangent).sum())(x)
    for row, weights, gradient in zip(x, cotangent, actual, strict=True):
        active = g[abs(g @ project_by_nnls(row, g, np.zeros(len(g)))) < 1e-9]
        expected = weights - np.linalg.lstsq(active.T, to_float64(weights))[0] @ active
        np.testing.assert_allclose(gradient, expected, atol=1e-5)


def test_a_large_birkhoff_projection_is_feasible_and_optimal():
    x = sample_normal(200, 200)
    z = to_float64(sets.Birkhoff().project(x))
    assert z.min() == 0
    np.testing.assert_allclose([z.sum(0), z.sum(1)], 1, atol=1e-6)
    # On the support, `z - x` must be a sum of a row term and a column term.
    rows, columns = np.nonzero(z)
    incidence = np.hstack([np.eye(200)[rows], np.eye(200)[columns]])
    duals = np.linalg.lstsq(incidence, (z - x)[rows, columns])[0]
    shifted = x + duals[:200, None] + duals[None, 200:]
    np.testing.assert_allclose(z[rows, columns], shifted[rows, columns], atol=1e-6)
    assert compute_assignment_gap(x - z, z) <= 1e-4


def compute_assignment_gap(direction, z):
    """Return how much further than `z` some permutation matrix lies along `direction`."""
    return direction[linear_sum_assignment(direction, maximize=True)].sum() - (direction * z).sum()


@pytest.mark.parametrize("mask_value", [-1e9, -1e30, -np.inf])
def test_masked_entries_of_a_coupling_get_weight_zero(mask_value):
    x, is_allowed = sample_normal(6, 6), abs(np.subtract.outer(range(6), range(6))) <= 1
    expected = project_transport_by_nnls(np.where(is_allowed, x, -100), np.ones(6), np.ones(6))
    z = sets.Birkhoff().project(np.float32(np.where(is_allowed, x, mask_value)))
    np.testing.assert_allclose(z, expected, atol=2e-6)
    assert not z[~is_allowed].any()


def test_transport_keeps_zero_sums_exactly():
    z = sets.Transport([0, 1, 2], [1.5, 0, 1.5, 0]).project(sample_normal(3, 4))
    assert not np.append(z[0], z[:, 1::2]).any()
    np.testing.assert_allclose(z.sum(1), [0, 1, 2], rtol=2e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("ball", "order"), [(sets.L1Ball, 1), (sets.L2Ball, 2)])
def test_an_attack_stays_in_both_sets_and_changes_few_pixels(ball, order, dtype):
    image = jnp.asarray(np.random.default_rng(0).uniform(size=(3, 128, 128)), dtype)
    allowed = sets.Intersection(ball(12.0, center=image), sets.Box(0, 1))
    x = image + jnp.asarray(sample_normal(*image.shape) / 10, dtype)
    z, offsets = to_float64(allowed.project(x)), to_float64(x) - to_float64(image)
    assert 0 <= z.min() <= z.max() <= 1
    assert 11 < compute_norm(z - to_float64(image), order).item() <= 12
    if order == 1 and dtype == jnp.float32:
        caps = abs(to_float64(x).clip(0, 1) - to_float64(image))
        threshold = brentq(lambda t: (abs(offsets) - t).clip(0, caps).sum() - 12, 0, 1)
        np.testing.assert_array_equal(
            z != to_float64(image), (abs(offsets) > threshold) & (caps > 0)
        )


EMPTY_SETS = {
    "box and simplex": (sets.Intersection(sets.Simplex(), sets.Box(0.15, 0.35)), (73,)),
    "boxes": (sets.Intersection(sets.Box(0, 1), sets.Box(2, 3)), (2,)),
    "box and L1 ball": (sets.Intersection(sets.L1Ball(), sets.Box(1, 2)), (2,)),
    "balls": (sets.Intersection(sets.L2Ball(), sets.L2Ball(center=5.0)), (2,)),
    "splitting": (sets.Intersection(sets.L1Ball(), sets.L1Ball(center=5.0)), (2,)),
    "sparse box": (sets.Intersection(sets.Sparse(1), sets.Box(1, 2)), (2,)),
    "polyhedron": (sets.Polyhedron([[1, 0], [-1, 0]], [0, -1]), (2,)),
}


@pytest.mark.parametrize(("constraint", "shape"), EMPTY_SETS.values(), ids=EMPTY_SETS)
def test_an_empty_set_raises_unless_it_is_traced(constraint, shape):
    params = {"w": sample_normal(*shape)}
    transformations = pg.project_onto(constraint), pg.constrain(optax.sgd(1.0), constraint)
    for call in constraint.project, *(tx.init for tx in transformations):
        with pytest.raises(ValueError, match=r'is empty for .*"w"'):
            call(params)
    assert jnp.isnan(jax.jit(constraint.project)(params)["w"]).any()


@pytest.mark.parametrize(
    "constraint",
    [
        sets.Polyhedron(sample_normal(12, 4), np.ones(12), axis=1, max_iterations=1),
        sets.Birkhoff(max_iterations=1),
        sets.Intersection(sets.L1Ball(axis=0), sets.L1Ball(axis=1), max_iterations=1),
    ],
    ids=type,
)
def test_a_concrete_failure_names_the_iteration_limit(constraint):
    with pytest.raises(ValueError, match=r"did not converge.*max_iterations \(1\)"):
        constraint.project(10 * sample_normal(4, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_iterations": 0}, "max_iterations"),
        ({"max_iterations": 1.5}, "max_iterations"),
        ({"tolerance": 0.0}, "tolerance"),
        ({"tolerance": "tight"}, "tolerance"),
    ],
)
def test_invalid_options_raise(options, message):
    for make_set, arguments in [
        (sets.Birkhoff, ()),
        (sets.Transport, ([1], [1])),
        (sets.Polyhedron, ([[1]], [1])),
        (sets.Intersection, (sets.L2Ball(),)),
        (sets.ConvSpectralBall, (1.0, 4)),
    ]:
        with pytest.raises(ValueError, match=message):
            make_set(*arguments, **options)


@pytest.mark.parametrize("name", ITERATIVE)
def test_the_state_shortens_the_next_projection_and_survives_nan(name):
    case = SETS[name]
    tx, params = pg.project_onto(case.set), case.set.project(case.sample_input())
    update_fn, update = jax.jit(tx.update), case.sample_input(1)
    expected, cold = update_fn(update, tx.init(params), params)
    poisoned, state = update_fn(update * np.nan, cold, params)
    actual, warm = update_fn(update - expected, state, params + expected)
    assert jnp.isnan(poisoned).all()
    np.testing.assert_allclose(actual, 0, atol=2e-5)
    (first,), (second,) = (pg.get_diagnostics(s).values() for s in (cold, warm))
    assert second.iteration_count <= min(3, first.iteration_count - 1)
    assert second.skipped_step_count == 0


def test_a_failed_vector_keeps_its_value_and_is_counted():
    constraint = sets.Birkhoff(per=0, columns=-1, max_iterations=2)
    tx, params = pg.project_onto(constraint), jnp.full((2, 4, 4), 0.25, "float32")
    update = sample_normal(2, 4, 4) * np.float32([0.01, 100])[:, None, None]
    actual, state = tx.update(update, tx.init(params), params)
    np.testing.assert_allclose((params + actual).sum(1), 1, rtol=1e-6)
    assert actual[0].all()
    assert not actual[1].any()
    assert [d.skipped_step_count for d in pg.get_diagnostics(state).values()] == [1]


@pytest.mark.slow
def test_a_warm_polyhedron_follows_changing_bounds():
    g, h = sample_normal(30, 8), abs(sample_normal(30, seed=1))
    updates = sample_normal(12, 8, seed=2) * np.float32([1e-2, 1, 1e3] * 4)[:, None]

    def get_bounds(step):
        step = jnp.asarray(step)
        return jnp.where(
            jnp.arange(30, dtype=step.dtype) % 12 == step,
            np.inf,
            h * (1 + step % 3).astype(h.dtype),
        )

    tx = pg.project_onto(lambda step: sets.Polyhedron(g, get_bounds(step)))
    path = train(
        tx, jnp.zeros(8, "float32"), lambda _, i: jnp.asarray(updates)[i], 12, history=True
    )
    for step, x in enumerate(np.vstack([np.zeros(8), path[:-1]]) + updates):
        bounds = np.asarray(get_bounds(jnp.int32(step)))
        expected = project_by_nnls(x, g[bounds < np.inf], bounds[bounds < np.inf])
        np.testing.assert_allclose(path[step], expected, atol=1e-6 * max(abs(x).max(), 1))


def compute_convolution_norm(kernel, input_shape):
    spectrum = np.fft.fftn(to_float64(kernel), input_shape, range(len(input_shape)))
    return np.linalg.norm(spectrum, 2, (-2, -1)).max()


@pytest.mark.parametrize("dtype", [jnp.float32, pytest.param(jnp.bfloat16, marks=pytest.mark.slow)])
def test_inexact_convolution_steps_are_inside_and_within_their_tolerance(dtype):
    constraint = sets.ConvSpectralBall(1.0, (5, 5), step_tolerance=0.25)
    params = constraint.project(jnp.asarray(sample_normal(3, 3, 3, 4), dtype))
    updates = jnp.asarray(sample_normal(8, *params.shape, seed=1) / 50, dtype)
    path = train(pg.project_onto(constraint), params, lambda _, i: updates[i], 8, history=True)
    for previous, update, z in zip([params, *path], updates, path, strict=False):
        assert 0.9 < compute_convolution_norm(z, (5, 5)) <= 1
        error = to_float64(z) - to_float64(constraint.project(previous + update))
        assert compute_norm(error, 2) <= 0.25 * compute_norm(update, 2)


W = abs(sample_normal(3, 5, seed=3))
CONVEX_CASES = {
    "ball and PSD": (
        sets.Intersection(sets.PSD(), sets.L2Ball(1.5)),
        lambda z: [z >> 0, z == z.T, cp.norm(z, "fro") <= 1.5],
        (4, 4),
    ),
    "ball, box and halfspace": (
        sets.Intersection(sets.L2Ball(center=0.1), sets.Box(0, 0.4), sets.Halfspace(W, 1, axis=1)),
        lambda z: [
            cp.norm(z - 0.1, "fro") <= 1,
            z >= 0,
            z <= 0.4,
            cp.sum(cp.multiply(W, z), 1) <= 1,
        ],
        (3, 5),
    ),
    "linear, for each vector": (
        sets.Intersection(
            sets.Simplex(axis=1), sets.Halfspace(W, W.mean(1), axis=1), sets.Monotone(axis=1)
        ),
        lambda z: [
            z >= 0,
            cp.sum(z, 1) == 1,
            cp.sum(cp.multiply(W, z), 1) <= W.mean(1),
            z[:, 1:] >= z[:, :-1],
        ],
        (3, 5),
    ),
    "linear, with matrices": (
        sets.Intersection(sets.Affine(W[0], 1), sets.Polyhedron(W[1:], [1, 1]), sets.Box(-1, 1)),
        lambda z: [W[0] @ z == 1, W[1:] @ z <= 1, cp.abs(z) <= 1],
        (5,),
    ),
    "planes across axes": (
        sets.Intersection(
            sets.NonNegative(), sets.Halfspace(W, 1, axis=1), sets.Hyperplane(1, 0.1, axis=0)
        ),
        lambda z: [z >= 0, cp.sum(cp.multiply(W, z), 1) <= 1, cp.sum(z, 0) == 0.1],
        (3, 5),
    ),
}


@pytest.mark.parametrize(
    ("constraint", "constraints", "shape"), CONVEX_CASES.values(), ids=CONVEX_CASES
)
@pytest.mark.slow
def test_convex_intersections_and_their_derivatives_match_cvxpy(constraint, constraints, shape):
    case, dx = Case(None, constraints, shape=shape), sample_normal(*shape, seed=9)
    run = jax.jit(lambda x: jax.jvp(constraint.project, (x,), (dx,)))
    for seed, scale in enumerate([0.1, 1, 3]):
        x = scale * case.sample_input(seed)
        z, tangent = run(x)
        np.testing.assert_allclose(z, case.compute_projection(x), atol=5e-4)
        assert case.compute_residual(z) <= 1e-5
        difference = (run(x + 1e-3 * dx)[0] - run(x - 1e-3 * dx)[0]) / 2e-3
        np.testing.assert_allclose(tangent, difference, atol=5e-3)


def _project_positive_sphere(x):
    positive = np.maximum(x, 0)
    return positive / np.linalg.norm(positive) if positive.any() else np.eye(len(x))[x.argmax()]


NONCONVEX_CASES = {
    "non-negative sphere": (
        (sets.NonNegative(), sets.L2Sphere(axis=1)),
        4,
        _project_positive_sphere,
    ),
    "2:4 and max-norm": (
        (sets.NMSparse(2, 4, axis=1), sets.L2Ball(per=0)),
        2,
        lambda x: x / max(np.linalg.norm(x), 1),
    ),
    "sparse sphere": (
        (sets.Sparse(2, axis=1), sets.L2Sphere(axis=1)),
        2,
        lambda x: x / np.linalg.norm(x) if x.any() else np.eye(2)[0],
    ),
    "sparse non-negative sphere": (
        (sets.Sparse(2, axis=1), sets.Box(0, np.inf), sets.L2Sphere(axis=1)),
        2,
        _project_positive_sphere,
    ),
    "sparse box": ((sets.Sparse(2, axis=1), sets.Box(-0.2, 1.5)), 2, lambda x: x.clip(-0.2, 1.5)),
}


@pytest.mark.parametrize(("members", "k", "project"), NONCONVEX_CASES.values(), ids=NONCONVEX_CASES)
def test_nonconvex_intersections_match_brute_force(members, k, project):
    constraint = sets.Intersection(*members)
    assert not constraint.is_convex

    def compute_distance(row, support):
        z = np.zeros(4)
        z[support] = project(row[support])
        return np.linalg.norm(z - row)

    @settings(max_examples=30)
    @given(arrays(np.int8, (3, 4), elements=st.integers(-9, 9)))
    def check_distance(integers):
        x, supports = integers / np.float32(4), list(map(list, itertools.combinations(range(4), k)))
        z = constraint.project(x)
        assert constraint.violation(z) <= 1e-6
        expected = [min(compute_distance(row, s) for s in supports) for row in to_float64(x)]
        np.testing.assert_allclose(np.linalg.norm(z - x, axis=1), expected, atol=2e-6)

    check_distance()


def test_a_nonconvex_intersection_with_crossing_axes_raises():
    with pytest.raises(ValueError, match="axes"):
        sets.Intersection(sets.Sparse(2), sets.L2Ball(axis=1)).project(sample_normal(3, 4))


@pytest.mark.parametrize("sign", [1, -1])
def test_gradient_of_a_rotation_at_a_singular_matrix(sign):
    x = jnp.diag(jnp.array([2, 1, sign * 1e-20 * (sign < 0)], "float32"))
    actual = jax.grad(lambda x: sets.Rotation().project(x)[0, 1])(x)
    np.testing.assert_allclose(actual, np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 0]]) / 3, atol=1e-6)


@pytest.mark.parametrize(
    ("constraint", "slope"),
    [
        (sets.Sparse(3), 1),
        (sets.Box(0, 0), 0),
        (sets.LinfBall(0), 0),
        (sets.Polyhedron(np.zeros((0, 3)), np.zeros(0), np.eye(3), np.zeros(3)), 0),
    ],
    ids=type,
)
def test_derivative_of_a_trivial_set_at_zero(constraint, slope):
    np.testing.assert_allclose(jax.jacobian(constraint.project)(jnp.zeros(3)), slope * np.eye(3))


@pytest.mark.slow
def test_a_batch_of_long_vectors_is_solved_in_chunks():
    g, x = sample_normal(16, 4096), sample_normal(128, 4096, seed=1)
    z = sets.Polyhedron(g, np.ones(16), axis=1).project(x)
    for i in 0, 127:
        np.testing.assert_allclose(z[i], project_by_nnls(x[i], g, np.ones(16)), atol=1e-6)


@pytest.mark.slow
def test_a_large_transport_with_sums_that_span_30_orders_is_feasible():
    sums = np.logspace(-30, 0, 100, dtype=np.float32)
    z = to_float64(sets.Transport(sums, sums[::-1]).project(sample_normal(100, 100)))
    np.testing.assert_allclose([z.sum(1), z.sum(0)[::-1]], [sums, sums], atol=1e-6)
