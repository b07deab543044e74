"""The CPU's and the accelerators' kernels against float64, over magnitudes, lengths and layouts."""

import jax
import numpy as np
import pytest

import projgrad as pg
from tests.reference import (
    BALL_ORDERS,
    CORE_SETS,
    VECTOR_SETS,
    compute_norm,
    compute_polar_factor,
    compute_ulp_error,
    to_float64,
)

pytestmark = pytest.mark.usefixtures("kernel_platform")

MAGNITUDES = [1e-30, 1e-19, 1e-6, 1.0, 1e6, 1e19, 1e30]


def generate_inputs(shape, axis):
    rng = np.random.default_rng(0)
    length = shape[axis]
    index = np.expand_dims(np.arange(length), [a for a in range(len(shape)) if a != axis])
    yield rng.normal(size=shape)
    yield rng.standard_cauchy(size=shape) / 1e3
    yield rng.uniform(0.5, 1.5, size=shape) / length
    yield rng.integers(-2, 3, size=shape) + 0.5
    yield 1000 + rng.normal(size=shape)
    for level in (0.83, 1.1 / length, 1.3 / length**0.5):
        yield np.full(shape, level)
    for small in (2.4e-4, 5.9e-8):  # Added to 1, each square or entry is rounded away.
        yield np.broadcast_to(np.where(index == 0, 1, small), shape)
    yield np.broadcast_to(0.9 ** np.minimum(index, 100), shape)


def test_fixture_selects_the_kernels(kernel_platform):
    program = jax.make_jaxpr(pg.sets.L2Ball().project)(np.ones(1000, np.float32))
    assert ("platform_index" in str(program)) == (kernel_platform == "cpu")


@jax.jit
def project(constraint, x):
    return constraint.project(x)


def assert_accurate(set_class, x, size, axis, max_error=16):
    x, size = x.astype(np.float32), np.float32(size)
    z = project(set_class(size, axis=axis), x)
    assert compute_ulp_error(z, VECTOR_SETS[set_class](x, float(size), axis), axis) <= max_error
    if set_class in BALL_ORDERS:
        assert (compute_norm(z, BALL_ORDERS[set_class], axis) <= float(size)).all()


@pytest.mark.parametrize("set_class", VECTOR_SETS)
@pytest.mark.parametrize(("shape", "axis"), [((3,), 0), ((5, 128), 1), ((1000,), 0), ((75, 6), 0)])
def test_accuracy_at_every_magnitude(set_class, shape, axis, kernel_platform):
    # One input has a large entry and 74 within rounding of the threshold, the documented limit.
    is_near_threshold = (kernel_platform, set_class, shape) == (
        "accelerator",
        pg.sets.L1Ball,
        (75, 6),
    )
    for x in generate_inputs(shape, axis):
        for magnitude in MAGNITUDES:
            for size in {1e-30, 0.3, 1e30, 0.3 * magnitude}:
                assert_accurate(
                    set_class,
                    np.where(abs(x * magnitude) < 1e-33, 0, x * magnitude),
                    size,
                    axis,
                    24 if is_near_threshold else 16,
                )


@pytest.mark.parametrize("set_class", VECTOR_SETS)
@pytest.mark.parametrize(("shape", "axis"), [((300_007,), 0), ((40_000, 3), 0)])
def test_accuracy_on_long_vectors(set_class, shape, axis):
    for x in generate_inputs(shape, axis):
        for size in (0.9, 300.0):
            assert_accurate(set_class, x, size, axis)


@pytest.mark.parametrize("shape", [(3, 2), (40, 10), (10, 40), (128, 128)])
@pytest.mark.parametrize("spread", [0, 1e-4, 1e-2, 0.1, 0.3])
def test_stiefel_accuracy_at_every_magnitude(shape, spread):
    rng = np.random.default_rng(0)
    u, _, vh = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    base = u * rng.uniform(1 - spread, 1 + spread, min(shape)) @ vh
    for magnitude in MAGNITUDES:
        x = (base * magnitude).astype(np.float32)
        assert (
            np.abs(to_float64(project(pg.sets.Stiefel(), x)) - compute_polar_factor(x)).max()
            <= 16 * 2.0**-24
        )


@pytest.mark.parametrize("set_class", BALL_ORDERS)
@pytest.mark.parametrize("length", [2, 10, 1000])
def test_points_within_rounding_of_the_boundary_become_feasible(set_class, length):
    x = np.random.default_rng(0).normal(size=(2000, length))
    x = (
        x
        / compute_norm(x, BALL_ORDERS[set_class], 1)
        * np.linspace(1 - 1e-7, 1 + 1e-7, 2000)[:, None]
    ).astype(np.float32)
    z, input_norms = (
        np.asarray(set_class(axis=1).project(x)),
        compute_norm(x, BALL_ORDERS[set_class], 1)[:, 0],
    )
    assert (input_norms > 1).any()
    assert (compute_norm(z, BALL_ORDERS[set_class], 1) <= 1).all()
    is_interior = input_norms < 1 - 1e-8
    assert is_interior.any()
    np.testing.assert_array_equal(z[is_interior], x[is_interior])


@pytest.mark.parametrize(
    ("set_class", "max_ulp_error"), [(pg.sets.Simplex, 16), (pg.sets.L1Ball, 24)]
)
@pytest.mark.parametrize("length", [16, 75, 1000])
def test_accuracy_with_many_entries_near_threshold(set_class, max_ulp_error, length):
    # Rounding decides whether the small entries are in the support. The L1 ball's result must be
    # feasible, so its largest entry also absorbs the rounding error of their sum.
    rng = np.random.default_rng(0)
    level, spread = 10 ** rng.uniform(-9, -1, (2, 1, 2000))
    x = level * (1 + spread * rng.normal(size=(length, 2000)))
    x[0] = 1 + level * rng.uniform(-1, 1, 2000)
    x = x.astype(np.float32)
    assert (
        compute_ulp_error(project(set_class(axis=0), x), VECTOR_SETS[set_class](x, 1.0, 0), 0)
        <= max_ulp_error
    )


def test_simplex_on_inputs_that_need_many_iterations():
    # Gaps that grow so fast that each Newton step drops only one entry.
    x = -np.cumsum(np.cumprod(np.arange(1.0, 30.0)))
    for total in (1.0, 1e10, 1e30):
        assert_accurate(pg.sets.Simplex, x, total, 0)
    for ratio in (0.5, 0.99, 0.9999):
        assert_accurate(pg.sets.Simplex, -(ratio ** np.arange(100_000.0)), 1.0, 0)


@pytest.mark.parametrize(("constraint", "reference"), CORE_SETS.values(), ids=CORE_SETS)
def test_float32_and_float64_accuracy(constraint, reference):
    x = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32)
    with jax.enable_x64():
        np.testing.assert_allclose(
            constraint.project(to_float64(x)), reference(x), rtol=0, atol=4e-15
        )
        float32_result = constraint.project(x)
        assert float32_result.dtype == np.float32
        assert compute_ulp_error(float32_result, reference(x)) <= 16


@pytest.mark.parametrize("shape", [(64, 4096), (2000, 100), (4, 200_000)])
@pytest.mark.parametrize("scale", [1, 0.01])
def test_reprojecting_a_sparse_simplex_point_preserves_its_sum(shape, scale):
    constraint = pg.sets.Simplex(axis=1)
    z = constraint.project(np.float32(scale * np.random.default_rng(0).normal(size=shape)))
    assert abs(to_float64(constraint.project(z)).sum(1) - 1).max() < 1e-6
