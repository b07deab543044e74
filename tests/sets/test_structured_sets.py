"""Edge cases of the norm, linear, sparse, matrix and combined sets."""

import dataclasses

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import brentq, isotonic_regression
from scipy.signal import convolve2d

import projgrad as pg
from projgrad import sets
from tests.constraints.training import sample_noise, train
from tests.reference import to_float64
from tests.sets.table import SETS, Case

inf = np.inf


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    ("constraint", "x", "expected"),
    [
        (sets.L1Sphere(), [0.5, 0], [0.75, 0.25]),
        (sets.Hyperplane([1e20, 1e20], 0), [1, 1], [0, 0]),
        (sets.Hyperplane([1e-30, 1e-30], 1e-30), [1, 1], [0.5, 0.5]),
        (sets.Halfspace([0, 0], 0), [1, 2], [1, 2]),
        (sets.CappedSimplex(0.5), [2, 0, 0], [0.5, 0.25, 0.25]),
        (
            sets.CappedSimplex(0.4),
            np.array([0.5, 0.25, 0, 0.125, 0.375]) + 1e6,
            [0.4, 0.2, 0, 0.075, 0.325],
        ),
        (sets.CappedSimplex(1 / 3), [5, 0, -9], [1 / 3] * 3),
        (sets.CappedSimplex(0.7), [0.5, 0.2, -inf], [0.65, 0.35, 0]),
        (sets.CappedSimplex(0.7, 0), [1, 2, 3], [0, 0, 0]),
        (sets.BoxSection(-inf, inf, [1, -1, 0], 2), [0, 0, 5], [1, -1, 5]),
        (sets.Intersection(sets.Simplex(), sets.Box(0, 0.5)), [2, 0, 0], [0.5, 0.25, 0.25]),
        (
            sets.Intersection(sets.Simplex(), sets.Halfspace([1, 0, 0], 0.5)),
            [2, 0, 0],
            [0.5, 0.25, 0.25],
        ),
        (
            sets.Intersection(sets.LinfBall(0.25, center=[0.1, 0.5]), sets.Box(0, 1)),
            [-1, 1],
            [0, 0.75],
        ),
        (sets.Intersection(sets.NonNegative(), sets.SecondOrderCone()), [-1, -2, -9], [0, 0, 0]),
        (sets.Polyhedron([[0, 0], [0, 0]], [0, 1]), [1, 2], [1, 2]),
        (sets.Polyhedron([[1e20, 0], [0, 1e-20], [1, 1]], [0, 0, inf]), [1, 2], [0, 0]),
        (sets.Polyhedron([[-0.01, 1], [-0.01, -1]], [-0.01, -0.01]), [0, 0], [1, 0]),
        (sets.Birkhoff(), [[2, -1, 0], [-1, 2, 0], [0, 0, 1]], np.eye(3)),
        (
            sets.ConvSpectralBall(1.0, (8, 8)),
            np.full((3, 3, 1, 1), 1 / 3),
            np.full((3, 3, 1, 1), 1 / 9),
        ),
        (sets.SpectralBall(0), np.eye(2), np.zeros((2, 2))),
        (sets.SpectralBall(), np.diag([3j, 0.5]), np.diag([1j, 0.5])),
        (sets.NuclearBall(0), np.eye(2), np.zeros((2, 2))),
        (sets.GroupL1Ball(0, group_axis=1), np.eye(2), np.zeros((2, 2))),
        (sets.PSD(), [[0, 2j], [-2j, 0]], [[1, 1j], [-1j, 1]]),
        (sets.Sparse(2), [1, -1, 1, 1], [1, -1, 0, 0]),
        (sets.Sparse(jnp.array(1.5)), [1, 2], [0, 2]),
        (sets.Sparse(0), [1, 2], [0, 0]),
        (sets.Sparse(9), [1, 0, inf], [1, 0, inf]),
        (sets.Sparse([1, 2], axis=1), [[1, 2, 3]] * 2, [[0, 0, 3], [0, 2, 3]]),
        (sets.NMSparse(1, 2, axis=0), [[1, 2], [1, -3]], [[1, 0], [0, -3]]),
        (sets.NMSparse(1, 20, axis=0), np.arange(40.0), np.arange(40) * (np.arange(40) % 20 == 19)),
        (sets.SparseSimplex(2), [0, 0, 0], [0.5, 0.5, 0]),
        (sets.L2Shell(0.1, 0.1), [0, 0, 0, 0], [0.05] * 4),
        (sets.SecondOrderCone(), [-1], [0]),
        (sets.Monotone(), [3e38, 3e38, -3e38], [1e38] * 3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_known_projections(constraint, x, expected):
    np.testing.assert_allclose(constraint.project(x), expected, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize(("size", "scale"), [(3, 1e4), (40, 1), (40, 100)])
def test_birkhoff_matches_cvxpy(size, scale):
    x = scale * sample_normal(size, size)
    expected = dataclasses.replace(SETS["Birkhoff"], shape=x.shape).compute_projection(x)
    np.testing.assert_allclose(sets.Birkhoff().project(x), expected, atol=5e-4)


@pytest.mark.parametrize(("row_count", "length"), [(10, 60), (200, 30)])
def test_a_larger_polyhedron_matches_cvxpy(row_count, length):
    g, h = sample_normal(row_count, length), abs(sample_normal(row_count, seed=1))
    case = Case(lambda: sets.Polyhedron(g, h), lambda z: [g @ z <= h], shape=(length,))
    for scale in 1, 1000:
        x = scale * case.sample_input(2)
        expected = case.compute_projection(x)
        np.testing.assert_allclose(case.set.project(x), expected, atol=2e-4 * abs(expected).max())


def test_intersection_accepts_a_tree_and_a_custom_set():
    class ZeroSum:
        def project(self, tree):
            mean = sum(map(jnp.sum, tree.values())) / 5
            return {name: leaf - mean for name, leaf in tree.items()}

    x = sample_normal(5)
    actual = pg.project({"a": x[:2], "b": x[2:]}, sets.Intersection(ZeroSum(), sets.L1Ball(0.5)))
    expected = Case(
        None, lambda z: [cp.sum(z) == 0, cp.norm1(z) <= 0.5], shape=(5,)
    ).compute_projection(x)
    np.testing.assert_allclose(np.append(actual["a"], actual["b"]), expected, atol=1e-5)


def test_a_long_capped_simplex_and_isotonic_regression_match_scipy():
    x = sample_normal(100_000)
    threshold = brentq(lambda t: np.clip(to_float64(x) - t, 0, 0.5).sum() - 300, -9, 9)
    actual = sets.CappedSimplex(0.5, 300).project(x)
    np.testing.assert_allclose(actual, np.clip(x - threshold, 0, 0.5), atol=1e-6)
    x = x[:3000] + np.linspace(0, 9, 3000, dtype=np.float32)
    np.testing.assert_allclose(sets.Monotone().project(x), isotonic_regression(x).x, atol=1e-5)


def test_box_section_converges_at_any_input_and_weight_scale():
    rng = np.random.default_rng(0)
    x = np.float32(rng.standard_cauchy((20_000, 9)) * 10.0 ** rng.integers(-6, 30, (20_000, 1)))
    weights = sample_normal(20_000, 9) * 10.0 ** rng.integers(-3, 1, x.shape)
    z = to_float64(sets.BoxSection(-1, 1, weights, 0, axis=1).project(x))
    assert abs(z).max() <= 1
    assert abs((weights * z).sum(1)).max() < 1e-5


def test_box_section_converges_with_intervals_below_the_spacing_of_its_entries():
    for x in sample_normal(500, 7) * np.float32(1e30), sample_normal(500, 7).round() * 2.0**75:
        z = to_float64(sets.BoxSection(-0.2, 0.5, 1, 0.5, axis=1).project(x))
        np.testing.assert_allclose(z.sum(1), 0.5, atol=2e-6)


def test_a_pruning_schedule_over_a_tree_keeps_exactly_k():
    params = {"a": sample_normal(30, 20).round(1), "b": sample_normal(50).round(1)}
    flat = np.append(params["a"], params["b"])
    prune = jax.jit(
        lambda step: pg.project(
            params, lambda step: sets.Sparse((1300 - 199 * step) // 2), step=step
        )
    )
    for step in range(1, 7):
        support = np.argsort(-abs(flat), kind="stable")[: int(650 - 99.5 * step)]
        expected = np.where(np.isin(np.arange(650), support), flat, 0)
        np.testing.assert_array_equal(np.append(*prune(step).values()), expected)
    assert jnp.isnan(prune(7)["a"]).all()


@pytest.mark.parametrize(
    ("dtype", "coarse_dtype"), [("float32", jnp.bfloat16), ("float64", "float32")]
)
def test_capped_simplex_of_coarsely_quantized_input(dtype, coarse_dtype):
    # Every shifted entry has the same low bits, so the rounding errors of a sum do not cancel.
    x = np.random.default_rng(0).normal(size=(64, 20_000)).astype(coarse_dtype).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        z = to_float64(sets.CappedSimplex(1.0, 2000.0, axis=1).project(x))
    np.testing.assert_allclose(z.sum(1), 2000, rtol=16 * np.finfo(dtype).eps)


def test_constrained_adam_recovers_a_support_as_often_as_projected_sgd():
    rng, constraint = np.random.default_rng(0), sets.Sparse(5)
    a = np.float32(rng.normal(size=(200, 30, 50)) / 30**0.5)
    true_weights = np.float32(
        rng.permuted(np.tile(np.arange(50) < 5, (200, 1)), axis=1) * rng.choice([-1, 1], (200, 50))
    )

    def compute_recovery_rate(tx):
        run = jax.vmap(
            lambda a, true_weights: train(
                tx, jnp.zeros(50), lambda x, step: a.T @ (a @ (x - true_weights)), 500
            )
        )
        return ((jax.jit(run)(a, true_weights) != 0) == (true_weights != 0)).all(1).mean()

    sgd = max(
        compute_recovery_rate(optax.chain(optax.sgd(learning_rate), pg.project_onto(constraint)))
        for learning_rate in (0.3, 0.6, 1.0)
    )
    adam = compute_recovery_rate(
        pg.constrain(optax.adam(optax.cosine_decay_schedule(0.3, 500)), constraint)
    )
    assert adam >= sgd > 0.3


@pytest.mark.parametrize("name", ["SpectralBall", "NuclearBall", "GroupL1Ball", "LinfBall"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_stored_parameters_stay_in_a_ball(name, dtype):
    center = to_float64(sample_normal(60, 24)) * 1.001
    constraint, compute_norms = {
        "SpectralBall": (sets.SpectralBall(0.7), lambda z: np.linalg.norm(z, 2, (1, 2))),
        "NuclearBall": (sets.NuclearBall(0.7), lambda z: np.linalg.norm(z, "nuc", (1, 2))),
        "GroupL1Ball": (
            sets.GroupL1Ball(0.7, group_axis=0),
            lambda z: np.linalg.norm(z, axis=1).sum(1),
        ),
        "LinfBall": (sets.LinfBall(0.7, center=center), lambda z: abs(z - center).max((1, 2))),
    }[name]

    def gradient_fn(x, step):
        return (
            10.0 ** (step.astype(float) % 5 - 4) * (sample_noise(step, x) - 3 * x.astype(float))
        ).astype(dtype)

    initial_params = constraint.project(jnp.asarray(sample_normal(60, 24, seed=1), dtype))
    tx = optax.chain(optax.sgd(1.0), pg.project_onto(constraint))
    norms = compute_norms(to_float64(train(tx, initial_params, gradient_fn, 300, history=True)))
    assert 0.67 < np.median(norms) <= norms.max() <= 0.7


def test_the_convolution_bound_holds_with_zero_padding():
    kernel = to_float64(sets.ConvSpectralBall(1.0, (7, 6)).project(sample_normal(3, 2, 1, 1)))[
        ..., 0, 0
    ]
    matrix = [convolve2d(impulse.reshape(5, 5), kernel, "same").ravel() for impulse in np.eye(25)]
    assert 0.8 < np.linalg.norm(matrix, 2) <= 1


@pytest.mark.parametrize(
    "constraint",
    [
        sets.SpectralBall(inf),
        sets.SpectralBall(9.0),
        sets.NuclearBall(inf),
        sets.GroupL1Ball(inf, group_axis=0),
        sets.L2Shell(0, inf),
    ],
    ids=repr,
)
def test_a_point_inside_is_unchanged(constraint):
    np.testing.assert_array_equal(constraint.project(sample_normal(4, 3)), sample_normal(4, 3))


@pytest.mark.parametrize(
    ("constraint", "scale"),
    [
        (sets.SpectralBall(), 2),
        (sets.SpectralBall(), 0),
        (sets.NuclearBall(), 2),
        (sets.PSD(), 1),
        (sets.Rotation(), 1),
    ],
    ids=repr,
)
def test_derivatives_at_repeated_singular_values(constraint, scale):
    x, dx = scale * jnp.eye(3, dtype=jnp.float32), sample_normal(3, 3)
    difference = (constraint.project(x + 0.003 * dx) - constraint.project(x - 0.003 * dx)) / 0.006
    np.testing.assert_allclose(jax.jvp(constraint.project, (x,), (dx,))[1], difference, atol=2e-3)


@pytest.mark.parametrize(
    "make_set",
    [
        lambda p: sets.BoxSection(-p[0], p[1], p[2], p[0, 0]),
        lambda p: sets.Affine(p[:2], p[2, :2]),
        lambda p: sets.Span(p[:2]),
        lambda p: sets.Polyhedron(p - 0.6, -p[:, 0]),
        lambda p: sets.LinfBall(p[0], center=p[1]),
    ],
)
def test_derivatives_with_respect_to_set_parameters(make_set):
    with jax.enable_x64():
        parameters, direction = np.random.default_rng(0).uniform(0.2, 1, (2, 3, 4))
        run = jax.jit(
            lambda p: jax.jvp(
                lambda p: make_set(p).project(to_float64(sample_normal(4)) * 2), (p,), (direction,)
            )
        )
        difference = (
            run(parameters + 1e-6 * direction)[0] - run(parameters - 1e-6 * direction)[0]
        ) / 2e-6
        np.testing.assert_allclose(run(parameters)[1], difference, atol=1e-5)
        assert abs(difference).max() > 0.01


def test_matrix_sets_take_axes():
    x = sample_normal(2, 3, 2, 6)
    actual = sets.SpectralBall([1.0, 2.0], columns=-1, per=0).project(x)
    np.testing.assert_allclose(
        np.linalg.norm(actual.reshape(2, 6, 6), 2, (1, 2)), [1, 2], rtol=1e-4
    )
    coupling = sets.Birkhoff(columns=-1, per=0).project(x)
    np.testing.assert_allclose([coupling.sum((1, 2)), coupling.sum(3).reshape(2, 6)], 1, atol=1e-5)


@pytest.mark.parametrize(
    "make_set",
    [
        lambda v: sets.CappedSimplex(v + 1.1),
        lambda v: sets.Affine(jnp.ones((2, 4)), jnp.array([1, v])),
        lambda v: sets.L2Shell(1.0, v),
        lambda v: sets.LinfBall(v),
        lambda v: sets.SpectralBall(v),
        lambda v: sets.LowRank(v.astype(int)),
        lambda v: sets.PSD(0.0, v),
        lambda v: sets.SparseSimplex(v.astype(int)),
        lambda v: sets.Transport(jnp.ones(2), -2 * v * jnp.ones(2)),
    ],
)
def test_a_traced_empty_set_gives_nan(make_set):
    assert jnp.isnan(jax.jit(lambda v: make_set(v).project(sample_normal(2, 2)))(-1.0)).all()
