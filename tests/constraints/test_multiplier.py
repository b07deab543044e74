"""The functions of `constrain`'s method, one by one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import projgrad as pg
from projgrad import sets
from projgrad._core.pytrees import FlatTree
from projgrad.constraints import _multiplier
from projgrad.constraints._optimizers import has_diagonal_preconditioner
from projgrad.constraints._state import Statistics
from tests.reference import to_float64
from tests.sets.table import SETS


def bind(constraint, x):
    (group,) = constraint.bind(FlatTree.from_tree(jnp.asarray(x, jnp.float32)), [0])
    return group.set, sets.Vectors.from_arrays(group.arrays, group.axes)


def correct(constraint, x, gradient, multiplier=None, **statistics):
    values = {"update_norm": 1.0, "gradient_norm": 1.0, "normal_gradient": 1.0} | statistics
    stored = () if np.ndim(multiplier) == 0 else (jnp.float32(multiplier),)
    values |= {"multiplier": multiplier} if isinstance(multiplier, float) else {}
    old = Statistics(**{name: jnp.float32(value) for name, value in values.items()})
    return _multiplier.correct_gradient(*bind(constraint, x), (jnp.float32(gradient),), stored, old)


def test_limit_sample_accepts_the_first_sample_and_clips_later_ones():
    result = _multiplier.limit_sample(jnp.array([1e9, 1e9, -1e9, 3.0]), jnp.array([0.0, 2, 2, 2]))
    assert result.tolist() == [1e9, 20, -20, 3]


def test_update_mean_decays_only_with_a_gradient_and_ignores_nan():
    samples, has_gradient = jnp.array([2.0, 2.0, np.nan]), jnp.array([True, False, True])
    np.testing.assert_allclose(
        _multiplier.update_mean(jnp.ones(3), samples, has_gradient), [1.1, 1.2, 1], 1e-6
    )


@pytest.mark.parametrize(
    "name", ["Stiefel", "Rotation", "Hyperplane", "Affine", "Span", "Symmetric", "SkewSymmetric"]
)
def test_tangent_projection_matches_finite_differences(name):
    case = SETS[name]
    x, direction = case.set.project(case.sample_input()), case.sample_input(1)
    bound_set, vectors = bind(case.set, x)
    (tangent,) = bound_set.project_tangent(
        vectors, vectors.replace_leaves([jnp.asarray(direction)])
    ).leaves
    ahead, behind = (
        case.compute_projection(to_float64(x) + step * direction) for step in (1e-3, -1e-3)
    )
    np.testing.assert_allclose(tangent, (ahead - behind) / 2e-3, atol=1e-3)


def test_finite_tangent_passes_a_bad_entry_through():
    bound_set, x = bind(sets.Hyperplane([1.0, 1.0, 1.0], 0.0), [0, 0, 0])
    g = x.replace_leaves([jnp.float32([np.inf, 3, 0])])
    np.testing.assert_allclose(
        _multiplier.project_finite_tangent(bound_set, x, g).leaves[0], [np.inf, 2, -1]
    )


def test_sphere_gradient_is_tangent():
    np.testing.assert_allclose(
        correct(sets.L2Sphere(5.0), [3, 4], [1, 0]).gradient[0], [0.64, -0.48], 1e-6
    )


@pytest.mark.parametrize(
    ("constraint", "multiplier"), [(sets.L2Ball(), 1.0), (sets.L1Ball(), [1, 0])]
)
def test_correction_scales_with_the_push_and_is_zero_with_no_gradient(constraint, multiplier):
    for gradient, expected in ([-1, 0.5], [0, 0.5]), ([0, 0], [0, 0]), ([0, 0.5], [0, 0.5]):
        result = correct(constraint, [1, 0], gradient, multiplier)
        np.testing.assert_allclose(result.gradient[0], expected, atol=1e-6)


def test_multiplier_is_limited_by_the_mean_push():
    assert correct(sets.L1Ball(), [1, 0], [-1, 0], [100, 0]).multiplier == pytest.approx(1.25)
    released = correct(sets.L1Ball(), [1, 0], [10, 0], [1, 0])
    assert (released.multiplier, released.gradient[0].tolist()) == (0, [10, 0])


@pytest.mark.parametrize(("length", "expected"), [(1.0, 2.1), (0.5, 1.8)])
def test_radial_multiplier_grows_on_the_boundary_and_decays_inside(length, expected):
    _, x = bind(sets.L2Ball(), [length, 0])
    correction = _multiplier.Correction((), normal_length=length, multiplier=2.0)
    result = _multiplier.compute_radial_multiplier(x, 1.0, correction, 0.01, length, 0.01)
    assert result == pytest.approx(expected)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)), True),
        (optax.MultiSteps(optax.lion(0.1), 2), True),
        (optax.contrib.muon(0.1), False),
        (optax.apply_if_finite(optax.contrib.muon(0.1), 1), False),
        (optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau()), False),
    ],
)
def test_diagonal_preconditioner_detection(optimizer, expected):
    params = jnp.ones((3, 2))
    assert has_diagonal_preconditioner(optimizer, optimizer.init(params), params) == expected


@pytest.mark.parametrize("name", SETS)
def test_state_size(name):
    case = SETS[name]
    x = case.sample_input()
    state = jax.eval_shape(pg.constrain(optax.sgd(0.1), case.set).init, x)
    (group,) = state.groups.values()
    copy_count = sum(
        leaf.size >= x.size for leaf in jax.tree.leaves((state.multipliers, group.statistics))
    )
    needs_no_copy = (
        name.startswith(("L2Ball", "L2Sphere", "Stiefel", "Rotation", "Box-")) or name == "Box"
    )
    assert copy_count <= (0 if needs_no_copy else 1)
