"""Edge cases of the core sets: boxes, L1 and L2 balls, the L2 sphere, the simplex and Stiefel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from projgrad.sets import Box, L1Ball, L2Ball, L2Sphere, NonNegative, Simplex, Stiefel
from tests.reference import (
    BALL_ORDERS,
    VECTOR_SETS,
    compute_norm,
    compute_polar_factor,
    project_l1_ball,
    project_l2_ball,
    project_l2_sphere,
    to_float64,
)

pytestmark = pytest.mark.usefixtures("strict_dtypes")

inf = np.inf
make_rng = np.random.default_rng


@pytest.mark.parametrize(
    ("constraint", "x", "expected"),
    [
        (Simplex(), np.add([0.5, 0.25, 0, 0.125, 0.375], 1e6), [0.4375, 0.1875, 0, 0.0625, 0.3125]),
        (Simplex(), [0.5, 0.2, -inf], [0.65, 0.35, 0]),
        (Simplex(), [1.37e8, 1.6e8], [0, 1]),
        (Simplex(), [3e38, -3e38], [1, 0]),
        (Simplex(), 5.0, 1),
        (Simplex(axis=1), np.eye(2), np.eye(2)),
        (L2Ball(), [3e19, 4e19], [0.6, 0.8]),
        (L2Ball(), [2.4e38, 3.2e38], [0.6, 0.8]),
        (L1Ball(), [3e38, -3e38], [0.5, -0.5]),
        (L2Sphere(), [3e-30, 4e-30], [0.6, 0.8]),
        (L2Ball(center=[1, 1]), [4, 5], [1.6, 1.8]),
        (Box([0, -inf], inf), [-1, -2], [0, -2]),
        (Box(0, 1), [inf, -inf], [1, 0]),
        (NonNegative(), [inf, -1], [inf, 0]),
    ],
)
def test_known_projections(constraint, x, expected):
    np.testing.assert_allclose(constraint.project(x), expected, rtol=1e-6)


def test_simplex_of_a_million_entries_sums_to_one():
    spike = make_rng(0).uniform(0, 1e-6, 10**6)
    spike[0] = 0.5
    for x in (np.full(10**6, 100.0), spike):
        assert abs(to_float64(Simplex().project(x)).sum() - 1) < 1e-6


def test_l2_ball_of_float16_whose_squares_overflow():
    z = L2Ball().project(jnp.array([300, 400], jnp.float16))
    np.testing.assert_allclose(to_float64(z), [0.6, 0.8], rtol=1e-3)


@pytest.mark.parametrize("set_class", [L1Ball, L2Ball])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    ("radius", "center", "x"),
    [
        (1.0, 0, [0.1, -0.3, -0.0]),
        (1.0, 0, [1, 0]),
        (1.0, 0, [0, 0]),
        (0.0, 0, [0, 0]),
        (1.0, 1.0, [2, 1]),
        (1.0, 0.1, [0.3, 0.001]),
        (inf, 0, [6e4, -6e4, 1e-4]),
        (inf, 0.1, [6e4, -6e4, 1e-4]),
    ],
)
def test_a_point_inside_a_ball_is_unchanged(set_class, dtype, radius, center, x):
    x, constraint = jnp.array(x, dtype), set_class(radius, center=center)
    assert np.asarray(constraint.project(x)).tobytes() == np.asarray(x).tobytes()
    assert constraint.violation(x) == 0


@pytest.mark.parametrize("set_class", [L1Ball, L2Ball])
def test_a_tiny_entry_with_another_at_the_radius_is_infeasible(set_class):
    radius = np.float32(0.7)
    assert set_class(radius).project(np.float32([radius, 0]))[0] == radius
    assert (
        compute_norm(set_class(radius).project(np.float32([radius, 1e-6])), BALL_ORDERS[set_class])
        <= radius
    )


@pytest.mark.parametrize(
    ("constraint", "x"),
    [
        (L2Sphere(2.0), np.zeros(5)),
        (L2Sphere(axis=1), np.array([[0.0, 0], [3, 4]])),
        (Stiefel(), np.zeros((4, 3))),
        (Stiefel(), np.ones((4, 3))),
        (Stiefel(), np.ones((2, 5))),
    ],
)
def test_a_nonunique_projection_is_feasible_and_deterministic(constraint, x):
    z = constraint.project(x)
    if isinstance(constraint, Stiefel):
        np.testing.assert_allclose(np.linalg.svdvals(to_float64(z)), 1, rtol=1e-6)
    else:
        np.testing.assert_allclose(compute_norm(z, 2, -1), 2 if x.ndim == 1 else 1, rtol=5e-7)
    np.testing.assert_array_equal(constraint.project(x), z)


@pytest.mark.parametrize("set_class", VECTOR_SETS)
def test_size_zero_gives_zeros(set_class):
    np.testing.assert_array_equal(set_class(0.0).project([2.0, 2.0, -1.0, 0.0]), 0)


def test_scalar_bounds_on_a_tree():
    z = Box(0, 1).project({"w": [2, -1], "b": 5.0})
    assert jax.tree.map(lambda x: x.tolist(), z) == {"w": [1, 0], "b": 1}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("bound", [0.01, 0.3, 0.1, 1e-7, 1e5])
def test_box_rounds_its_bounds_inward(dtype, bound):
    constraint, x = Box(-bound, bound), jnp.array([inf, -inf], dtype)
    for z in (constraint.project(x), jax.jit(Box.project)(constraint, x)):
        assert 0 < to_float64(z)[0] == -to_float64(z)[1] <= bound
        with np.errstate(over="ignore"):
            assert to_float64(np.nextafter(np.asarray(z), np.asarray(x)))[0] > bound


def test_stiefel_on_a_convolution_kernel():
    x = make_rng(0).normal(size=(3, 3, 2, 4))
    z = Stiefel(columns=-1).project(x)
    np.testing.assert_allclose(z.reshape(18, 4), compute_polar_factor(x.reshape(18, 4)), atol=1e-6)


def test_stiefel_on_stacked_layers():
    x = make_rng(0).normal(size=(3, 6, 4))
    x[1] = compute_polar_factor(x[1]) + 0.01
    np.testing.assert_allclose(Stiefel(per=0).project(x), compute_polar_factor(x), atol=2e-6)
    z = Stiefel(columns=0, per=1).project(x.transpose(2, 0, 1))
    np.testing.assert_allclose(z.transpose(1, 2, 0), compute_polar_factor(x), atol=2e-6)


def test_stiefel_runs_no_svd_near_the_set(monkeypatch):
    def record_svd_call(x, full_matrices):
        jax.debug.callback(lambda: calls.append(1))
        return svd(x, full_matrices=full_matrices)

    calls, svd = [], jnp.linalg.svd
    monkeypatch.setattr(jnp.linalg, "svd", record_svd_call)
    near_orthogonal = compute_polar_factor(make_rng(0).normal(size=(2, 13, 5))) + 0.01
    project = jax.jit(jax.vmap(Stiefel().project))
    np.testing.assert_allclose(
        project(near_orthogonal), compute_polar_factor(near_orthogonal), atol=1e-6
    )
    assert not calls
    np.testing.assert_allclose(
        project(5 * near_orthogonal), compute_polar_factor(near_orthogonal), atol=1e-6
    )
    assert calls


@pytest.mark.parametrize(
    "constraint", [L2Ball(), L1Ball(), L2Ball(center=0.1), L2Ball(inf)], ids=repr
)
def test_the_derivative_of_a_ball_at_zero_is_the_identity(constraint):
    for jacobian in (jax.jacfwd, jax.jacrev):
        np.testing.assert_array_equal(jacobian(constraint.project)(jnp.zeros(3)), np.eye(3))


def test_the_derivative_of_stiefel_on_the_set_is_the_tangent_projection():
    direction = make_rng(0).normal(size=(3, 3)).astype(np.float32)
    _, tangent = jax.jvp(Stiefel().project, (jnp.eye(3, dtype=direction.dtype),), (direction,))
    np.testing.assert_allclose(tangent, (direction - direction.T) / 2, atol=1e-6)


@pytest.mark.parametrize(
    ("constraint", "reference"),
    [
        (L2Ball(), project_l2_ball),
        (L2Ball(center=1j), lambda x: 1j + project_l2_ball(x - 1j)),
        (L1Ball(), project_l1_ball),
        (L2Sphere(), project_l2_sphere),
        (Stiefel(), compute_polar_factor),
    ],
)
def test_complex_input(constraint, reference):
    x = make_rng(0).normal(size=(5, 3)) + 1j * make_rng(1).normal(size=(5, 3))
    z = constraint.project(np.complex64(x))
    assert z.dtype == jnp.complex64
    np.testing.assert_allclose(z, reference(x), atol=1e-6)
    assert constraint.violation(z) < 1e-6


@pytest.mark.parametrize(
    ("constraint", "shape"),
    [
        (NonNegative(), (0,)),
        (L2Ball(), (0, 3)),
        (L1Ball(axis=0), (0, 3)),
        (Simplex(axis=1), (0, 3)),
        (Simplex(0.0), (0,)),
        (Stiefel(), (3, 0)),
    ],
)
def test_empty_arrays_and_none_are_returned(constraint, shape):
    z = constraint.project({"empty": jnp.zeros(shape), "none": None})
    assert (z["empty"].shape, z["none"]) == (shape, None)
    assert constraint.violation(z) == 0


@pytest.mark.parametrize("set_class", VECTOR_SETS)
def test_an_empty_leaf_does_not_affect_a_joint_vector(set_class):
    z = set_class().project({"empty": jnp.zeros((0, 2)), "w": jnp.array([3.0, 4.0])})
    np.testing.assert_allclose(z["w"], VECTOR_SETS[set_class]([3.0, 4.0]), atol=1e-6)


@pytest.mark.parametrize(
    "constraint", [*(set_class(per=0) for set_class in VECTOR_SETS), Stiefel(per=0)], ids=repr
)
def test_nan_is_confined_to_its_vector(constraint):
    x = jnp.asarray(make_rng(0).normal(size=(3, 4, 2)), jnp.float32)
    z = constraint.project(x.at[1, 0, 0].set(jnp.nan))
    assert jnp.isnan(z[1]).all()
    np.testing.assert_allclose(z[::2], constraint.project(x)[::2], atol=1e-6)


@pytest.mark.parametrize("make_set", [*VECTOR_SETS, lambda upper: Box(0.0, upper)])
@pytest.mark.parametrize("x", [[0.0, 0.0], [1.0, 2.0]])
def test_traced_arguments_of_an_empty_set_give_nan(make_set, x):
    z, violation = jax.jit(lambda size: (make_set(size).project(x), make_set(size).violation(x)))(
        -1.0
    )
    assert jnp.isnan(z).all()
    assert jnp.isnan(violation)


@pytest.mark.parametrize("set_class", VECTOR_SETS)
def test_axis_per_and_a_size_for_each_vector(set_class):
    x = make_rng(0).normal(size=(3, 3, 2, 4)).astype(np.float32)
    sizes = np.array([0.5, 1, 2, 30])
    columns = zip(x.reshape(18, 4).T, sizes, strict=True)
    expected = np.stack([VECTOR_SETS[set_class](v, size) for v, size in columns], -1).reshape(
        x.shape
    )
    for constraint in (
        set_class(sizes, per=-1),
        set_class(sizes.tolist(), axis=[0, 1, -2]),
        set_class(sizes.reshape(1, 1, 1, 4), per=(3,)),
    ):
        np.testing.assert_allclose(constraint.project(x), expected, rtol=2e-6, atol=1e-6)


def test_bounds_and_centers_may_be_trees():
    x = {"a": jnp.array([3.0, -3.0]), "b": jnp.array(5.0)}
    z = Box({"a": [0, -1], "b": 6}, 7).project(x)
    assert (z["a"].tolist(), z["b"]) == ([3, -1], 6)
    z = L2Ball(center={"a": [0, -3], "b": 1}).project(x)
    np.testing.assert_allclose([*z["a"], z["b"]], [0.6, -3, 1.8], rtol=1e-6)


@pytest.mark.parametrize("set_class", [L1Ball, L2Ball])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_projection_is_feasible_with_a_float64_center(set_class, dtype):
    center = make_rng(0).normal(size=(200, 6)) * 10
    z = set_class(0.7, center=center, axis=1).project(
        jnp.asarray(make_rng(1).normal(size=(200, 6)), dtype)
    )
    assert (compute_norm(to_float64(z) - center, BALL_ORDERS[set_class], 1) <= 0.7).all()


@pytest.mark.parametrize(
    ("constraint", "x", "expected"),
    [
        (Box(0, 1), [1.5, -2], 2),
        (L2Ball(2), [3, 4], 3),
        (L1Ball(2), [3, -4], 5),
        (L2Sphere(6), [3, 4], 1),
        (Simplex(), [0.5, 0.25], 0.25),
        (Simplex(), [1, -0.5], 0.5),
        (Simplex(), [0.6, 0.6, -0.2], 0.2),
        (Simplex(), [0.75, 0.75, -0.25], 0.25),
        (Stiefel(), [[2, 0], [0, 1]], 3),
    ],
)
def test_violation_is_the_maximum_residual(constraint, x, expected):
    np.testing.assert_allclose(constraint.violation(x), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_bounds_outside_the_dtype_range_have_no_effect(dtype):
    x, max_float = jnp.array([0.5, -3.0], dtype), np.finfo(np.float32).max
    for constraint in Box(-max_float, max_float), Box(-np.inf, np.inf):
        np.testing.assert_array_equal(np.float32(constraint.project(x)), [0.5, -3])
