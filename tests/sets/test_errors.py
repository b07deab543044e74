"""Invalid arguments raise errors that name their cause. Patterns match only the key terms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import projgrad as pg
from projgrad import sets
from projgrad.sets import Box, L1Ball, L2Ball, L2Sphere, NonNegative, Simplex, Stiefel


@pytest.mark.parametrize(
    ("make_set", "message"),
    [
        (lambda: L2Ball(-1), "radius.*negative"),
        (lambda: L1Ball([1, -1]), "radius.*negative"),
        (lambda: L2Sphere(jnp.array(-1.0)), "radius.*negative"),
        (lambda: Simplex(-1), "total.*negative"),
        (lambda: Simplex(np.inf), "total.*finite"),
        (lambda: L2Sphere(np.inf), "radius.*finite"),
        (lambda: L2Ball(np.nan), "radius.*NaN"),
        (lambda: L2Ball(1j), "radius.*real"),
        (lambda: L2Ball("big"), "radius.*number"),
        (lambda: L2Ball(lambda step: 1.0), "function.*step"),
        (lambda: L2Ball(center=np.inf), "center.*finite"),
        (lambda: Box(1, 0), "lower.*upper"),
        (lambda: Box({"w": [0, 2]}, 1), "lower.*upper"),
        (lambda: Box([0, 0], [1, 1, 1]), "broadcast"),
        (lambda: Box(None, 1), "lower.*number"),
        (lambda: Simplex(axis=0, per=1), "axis.*per"),
        (lambda: Simplex(axis=0.5), "axis.*integer"),
    ],
)
def test_invalid_arguments_raise_at_construction(make_set, message):
    with pytest.raises(ValueError, match=message):
        make_set()
    with pytest.raises(ValueError, match=message), jax.ensure_compile_time_eval():
        jax.jit(make_set)()


@pytest.mark.parametrize(
    ("constraint", "x", "message"),
    [
        (Box(0.1001, 0.1002), np.ones(2, jnp.bfloat16), "bfloat16"),
        (Box(1e5, np.inf), np.ones(2, np.float16), "float16"),
        (Box(0.1, 0.1), np.ones(2, np.float32), "float32"),
        (L2Ball(), np.arange(3), "floating-point"),
        (NonNegative(), np.array([True]), "floating-point"),
        (NonNegative(), np.array([1j]), "complex"),
        (Simplex(), np.array([1j]), "complex"),
        (L2Ball(center=1j), np.ones(2), "center.*complex"),
        (Box(np.zeros(3), 1), np.ones(2), "broadcast"),
        (Box(np.zeros((2, 2)), 1), np.ones(2), "broadcast"),
        (Box({"other": 0}, 1), np.ones(2), "lower"),
        (L2Ball(np.ones(2)), np.ones(2), "broadcast"),
        (L2Ball(np.ones(2), per=1), np.ones((2, 3)), "broadcast"),
        (Simplex(axis=2), np.ones((2, 2)), "axis=2.*range"),
        (L2Ball(per=-3), np.ones((2, 2)), "per=-3.*range"),
        (L2Ball(axis=(0, -2)), np.ones((2, 2)), "twice|duplicate|repeat"),
        (Simplex(), np.ones(0), "no point|empty"),
        (L2Sphere(axis=1), np.ones((2, 0)), "no point|empty"),
        (Stiefel(), np.ones(3), "matrix"),
        (Stiefel(), np.ones((2, 3, 4)), "columns="),
        (Stiefel(columns=0, per=0), np.ones((2, 3, 4)), "columns.*per|per.*columns"),
        (Stiefel(columns=(0, 1)), np.ones((2, 3)), "row ax"),
    ],
)
def test_error_for_an_incompatible_leaf_includes_its_path(constraint, x, message):
    def project(params):
        return pg.project(params, {"kernel": constraint})

    for call in (project, jax.jit(project)):
        with pytest.raises(ValueError, match=message) as error:
            call({"dense": {"kernel": x}})
        assert "dense/kernel" in str(error.value)


@pytest.mark.parametrize(
    ("make_set", "message"),
    [
        (lambda: sets.CappedSimplex(0.1), '"w".*total'),
        (lambda: sets.BoxSection(0, 1, -1, 1), "total"),
        (lambda: sets.BoxSection(1, 0, 1, 1), "lower.*upper"),
        (lambda: sets.LinfBall(-1), "radius.*negative"),
        (lambda: sets.L2Shell(2, 1), "inner.*outer"),
        (lambda: sets.GroupL1Ball(1, group_axis=0, axis=1), "group_axis"),
        (lambda: sets.Hyperplane(0, 1), "normal.*zero"),
        (lambda: sets.Affine([[1, 1], [2, 2]], [1, 3]), "contradict|inconsistent"),
        (lambda: sets.Affine([[1, 1]], [1, 3]), r"\bA\b.*\bb\b|\bb\b.*\bA\b"),
        (lambda: sets.Span([[1, 1]]), '2.*"w".*6'),
        (lambda: sets.Polyhedron([[0, 0]], [-1]), "empty"),
        (lambda: sets.Polyhedron([[1, 0]], [1], A=[[1, 0]]), "A and b"),
        (lambda: sets.Sparse(1.5), "whole number|integer"),
        (lambda: sets.SparseSimplex(0), r"\bk\b.*1"),
        (lambda: sets.NMSparse(2, 4, axis=1), 'multiple of m.*"w"'),
        (lambda: sets.NMSparse(5, 4, axis=1), r"\bn\b.*\bm\b"),
        (lambda: sets.PSD(), 'square.*"w"'),
        (lambda: sets.PSD(2, 1), "eigenvalue"),
        (lambda: sets.Transport([1, 1], [1, 1, 1]), "row.*sum"),
        (lambda: sets.Transport([1, 1, 1], [1, 2]), r"\(3, 2\)"),
        (lambda: sets.ConvSpectralBall(1, (8, 8)), r"kernel.*spatial"),
        (lambda: sets.Intersection(sets.Sparse(1), sets.L1Ball()), "convex"),
        (lambda: sets.Intersection([sets.Box()]), "Intersection.*set"),
    ],
)
def test_invalid_arguments_of_structured_sets_raise(make_set, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: pg.project({"w": np.zeros((2, 3))}, make_set()))


@pytest.mark.parametrize("constraint", [L2Ball(per=-1), Simplex(axis=0), Stiefel()], ids=repr)
def test_a_set_with_axes_rejects_multiple_leaves(constraint):
    with pytest.raises(ValueError, match=r'\{"\*": '):
        constraint.project({"a": jnp.eye(2), "b": jnp.eye(2)})


def test_error_for_a_custom_set_without_tree_support_suggests_a_rule():
    class Floor:
        def project(self, x):
            return jnp.maximum(x, 0)

    with pytest.raises(TypeError, match=r'\{"\*": Floor'):
        pg.project({"a": jnp.ones(2), "b": jnp.ones(2)}, Floor())
