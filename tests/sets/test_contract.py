"""The contract that every built-in set satisfies."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import projgrad as pg
from tests.constraints.training import train
from tests.reference import CORE_SETS, to_float64
from tests.sets.table import EXACT, EXACTLY_FEASIBLE, ITERATIVE, SETS


def test_every_set_is_in_the_table():
    concrete_sets = set(pg.sets.__all__) - {"AbstractSet", "Set", "PerShard"}
    concrete_sets -= {"Vectors", "per_entry", "per_vector"}
    assert {name.split("-")[0] for name in SETS} == concrete_sets


@pytest.fixture(params=SETS)
def name(request):
    return request.param


@pytest.fixture
def case(name):
    return SETS[name]


@pytest.mark.usefixtures("strict_dtypes")
def test_projection_matches_the_reference(case):
    for seed, scale in enumerate([1, 1, 0.1, 3]):
        x = scale * case.sample_input(seed)
        z, expected = to_float64(case.set.project(x)), case.compute_projection(x)
        # The error of CVXPY's point is the square root of the error of its distance.
        np.testing.assert_allclose(z, expected, atol=2e-5 if case.projection else 1e-3)
        assert np.linalg.norm(z - x) == pytest.approx(np.linalg.norm(expected - x), abs=3e-5)


def test_feasible_at_any_scale(name, case):
    for scale in 1e-30, 1e-6, 1e4, 1e12, 1e30:
        z = case.set.project(np.float32(scale) * case.sample_input())
        tolerance = 0 if name in EXACTLY_FEASIBLE else 1e-5 * abs(z).max()
        assert case.compute_residual(z) <= tolerance
        assert case.set.violation(z) <= tolerance


DISTANCE_VIOLATION = [
    "SecondOrderCone",
    "Span",
    "Monotone",
    "PSD",
    "Symmetric",
    "SkewSymmetric",
]
"""The convex sets whose violation is the largest change that the projection makes to an entry."""


def test_violation_matches_the_float64_reference(name, case):
    for seed, scale in enumerate([1, 0.1, 3]):
        x = scale * case.sample_input(seed)
        if name in DISTANCE_VIOLATION:
            expected, tolerance = abs(x - case.compute_projection(x)).max(), 1e-3
        else:
            expected, tolerance = case.compute_residual(x), 1e-6
        np.testing.assert_allclose(case.set.violation(x), expected, rtol=1e-5, atol=tolerance)


def test_projection_is_feasible_idempotent_and_minimizes_distance(name, case):
    constraint, points = (
        case.set,
        arrays(np.int16, (2, *case.shape), elements=st.integers(-800, 800)),
    )
    tolerance = 0 if name in EXACT else 2e-6 if name in CORE_SETS else 4e-5

    @settings(max_examples=20)
    @given(points)
    def check_properties(integers):
        x, y = integers / np.float32(97)
        z, other = constraint.project(x), constraint.project(y)
        assert case.compute_residual(z) <= tolerance
        assert constraint.violation(z) <= tolerance
        np.testing.assert_allclose(constraint.project(z), z, rtol=0, atol=tolerance)
        assert (
            np.linalg.norm(to_float64(z) - x)
            <= np.linalg.norm(to_float64(other) - x) + 1e-5 + tolerance
        )
        if case.constraints:
            assert np.linalg.norm(z - other) <= np.linalg.norm(x - y) + 1e-5

    check_properties()


@pytest.mark.usefixtures("strict_dtypes")
def test_jit_and_vmap_with_a_traced_set_confine_nan_to_its_example(case):
    x = case.sample_input()
    batch = np.stack([x, 0.01 * x, case.set.project(-x), x])
    batch[-1].flat[5] = np.nan
    actual = jax.jit(jax.vmap(lambda constraint, x: constraint.project(x), (None, 0)))(
        case.set, batch
    )
    np.testing.assert_allclose(actual[:-1], list(map(case.set.project, batch[:-1])), atol=1e-5)
    assert jnp.isnan(actual[-1].ravel()[5])
    assert jnp.isnan(case.set.violation(batch[-1]))
    assert case.set.violation(x).shape == ()
    assert case.set.violation(x) > 0.1


@pytest.mark.usefixtures("strict_dtypes")
def test_half_precision_preserves_dtype_and_is_accurate(name, case):
    for dtype in jnp.bfloat16, jnp.float16:
        x = jnp.asarray(case.sample_input(), dtype)
        z, expected = case.set.project(x), case.set.project(np.float32(x))
        assert z.dtype == dtype
        max_ulp_error = 2 if name in CORE_SETS else 4
        assert (
            abs(to_float64(z) - to_float64(expected)).max()
            <= max_ulp_error * float(jnp.finfo(dtype).eps) * abs(to_float64(expected)).max()
        )
        if name in EXACTLY_FEASIBLE:
            assert case.compute_residual(z) == case.set.violation(np.float32(z)) == 0


def test_lists_and_numpy_give_the_same_result(case):
    integers = np.round(3 * case.sample_input())
    np.testing.assert_array_equal(
        case.set.project(integers), case.set.project(jnp.asarray(integers))
    )
    expected = case.set.project(jnp.asarray(integers, float))
    for variant in (to_float64(integers), integers.tolist(), integers.astype(int).tolist()):
        np.testing.assert_array_equal(case.set.project(variant), expected)


def generate_degenerate_inputs(case):
    """Yield inputs with zeros, ties, low rank and repeated singular values."""
    x = to_float64(case.sample_input())
    matrix = x.reshape(-1, x.shape[-1])
    u, values, vh = np.linalg.svd(matrix, full_matrices=False)
    has_zero_lines = 3 * matrix
    has_zero_lines[1], has_zero_lines[:, 1] = 0, 0
    diagonal = np.eye(*matrix.shape) * np.arange(matrix.shape[1])[None, ::-1]
    spectra = 3 + 0 * values, np.append(values[:-1], 0), values * (values >= values[1])
    for y in 0 * matrix, 1 + 0 * matrix, has_zero_lines, diagonal, -diagonal:
        yield y.reshape(x.shape)
    yield from ((u * spectrum @ vh).reshape(x.shape) for spectrum in spectra)


@pytest.mark.usefixtures("strict_dtypes")
def test_derivatives_are_finite_and_match_finite_differences_where_smooth(case):
    with jax.enable_x64():
        x, dx, cotangent = (to_float64(case.sample_input(seed)) for seed in range(3))

        @jax.jit
        def compute_derivatives(x):
            z, jvp_fn = jax.linearize(case.set.project, x)
            return z, jvp_fn(dx), jax.linear_transpose(jvp_fn, x)(cotangent)[0]

        def compute_differences(x, direction):
            points = [compute_derivatives(x + t * direction)[0] for t in (-1e-6, 0, 1e-6)]
            return np.diff(points, axis=0) / 1e-6

        for index, y in enumerate([x, *generate_degenerate_inputs(case)]):
            z, tangent, input_cotangent = compute_derivatives(y)
            assert z.dtype == jnp.float64
            assert np.isfinite([tangent, input_cotangent]).all(), index
            differences = compute_differences(y, dx)
            other = compute_differences(y, dx + cotangent) - compute_differences(y, cotangent)
            if index > 0 and np.ptp([*differences, *other], axis=0).max() > 1e-4:
                continue  # The one-sided derivatives are not those of one linear map.
            expected = differences.mean(0)
            np.testing.assert_allclose(tangent, expected, atol=1e-6, err_msg=f"input {index}")
            assert np.vdot(input_cotangent, dx) == pytest.approx(
                np.vdot(cotangent, expected), abs=1e-5
            )


def test_is_an_immutable_pytree(case):
    constraint = case.set
    assert not callable(constraint)
    assert isinstance(constraint, pg.sets.Set)
    assert type(jax.tree.map(lambda _: object(), constraint)) is type(constraint)
    with pytest.raises(AttributeError):
        constraint.axis = constraint.lower = constraint.radius = constraint.columns = (
            constraint.sets
        ) = 0


@pytest.mark.parametrize("name", [name for name in SETS if name not in CORE_SETS])
def test_constrained_adam_stays_feasible_and_reaches_the_optimum(name, case):
    target, weights = case.sample_input(), np.exp(case.sample_input(1) / 2)
    tx = pg.constrain(optax.adam(optax.cosine_decay_schedule(0.05, 500)), case.set)
    initial_params = case.set.project(case.sample_input(2))
    path = train(tx, initial_params, lambda x, _: weights * (x - target), 500, history=True)
    tolerance = 0 if name in EXACTLY_FEASIBLE else 4e-5 if name in ITERATIVE else 1e-5
    assert np.max([case.compute_residual(x) for x in np.asarray(path)]) <= tolerance
    initial_loss, final_loss = (
        (weights * (to_float64(x) - target) ** 2).sum() for x in (initial_params, path[-1])
    )
    assert final_loss < initial_loss
    if case.constraints:
        optimum = case.minimize(lambda z: cp.sum(cp.multiply(weights, cp.square(z - target))))
        optimal_loss = (weights * (optimum - target) ** 2).sum()
        assert abs(final_loss - optimal_loss) <= 1e-4 * (initial_loss - optimal_loss)


@pytest.mark.usefixtures("strict_dtypes")
def test_project_onto_takes_the_projected_step_and_preserves_a_zero_update(case):
    tx, w, update = (
        pg.project_onto(case.set),
        case.set.project(case.sample_input()),
        case.sample_input(1) / 8,
    )
    np.testing.assert_allclose(
        w + tx.update(update, tx.init(w), w)[0], case.set.project(w + update), atol=2e-5
    )
    assert not tx.update(0 * update, tx.init(w), w)[0].any()


@pytest.mark.parametrize("name", ["Simplex", "L1Ball", "CappedSimplex", "Sparse", "SparseSimplex"])
def test_threshold_sets_do_not_sort(name):
    program = str(jax.make_jaxpr(SETS[name].set.project)(SETS[name].sample_input()))
    assert "sort" not in program
    assert "top_k" not in program
