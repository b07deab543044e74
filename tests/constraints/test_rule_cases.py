"""Rules, paths and set arguments whose meaning is easy to get wrong."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import projgrad as pg
from projgrad.sets import Box, L2Sphere, NMSparse, NonNegative, Simplex, Sparse
from tests.constraints.training import train
from tests.reference import project_simplex


def test_exemption_wins_a_tie():
    params = {"head": {"kernel": -jnp.ones(1)}, "body": {"kernel": -jnp.ones(1)}}
    result = pg.project(params, {"kernel": NonNegative(), "head": None})
    assert (result["head"]["kernel"], result["body"]["kernel"]) == (-1, 0)


@pytest.mark.parametrize("pattern", ["value", "att/value"])
def test_an_equinox_field_named_value_matches(pattern):
    class Attention(eqx.Module):
        query: jax.Array
        value: jax.Array

    result = pg.project({"att": Attention(-jnp.ones(1), -jnp.ones(1))}, {pattern: NonNegative()})
    assert (result["att"].query, result["att"].value) == (-1, 0)


@pytest.mark.parametrize("sequence", [tuple, list])
def test_a_sequence_of_bounds_follows_a_sequence_of_arrays(sequence):
    box, x = Box(sequence([0.0, 0.0]), sequence([1.0, 2.0])), jnp.full(2, 5.0)
    for project in box.project, lambda x: jax.jit(pg.project)(x, box):
        assert np.array(project(sequence([x, x]))).tolist() == [[1, 1], [2, 2]]
        assert project(x).tolist() == [1, 2]


def test_a_tuple_of_numbers_is_a_tree_eagerly_and_under_jit():
    for project in NonNegative().project, jax.jit(NonNegative().project):
        result = project((1.0, -1.0))
        assert isinstance(result, tuple)
        assert result == (1, 0)


def test_violation_requires_the_step_of_a_schedule():
    def make_box(step):
        return Box(0, 1 + step.astype(float))

    assert pg.project(jnp.array(3.0), make_box) == 1
    assert pg.violation(jnp.array(3.0), make_box, step=1) == 1
    with pytest.raises(ValueError, match="needs step="):
        pg.violation(jnp.array(3.0), make_box)


def test_per_leaf_in_a_rule_and_in_a_transformation():
    rule = pg.PerLeaf(lambda leaf: L2Sphere(leaf.size**0.5) if leaf.ndim == 2 else None)
    params = {"w": jnp.full((2, 2), 3.0), "b": jnp.full(2, 3.0)}
    result = train(pg.constrain(optax.sgd(0.0), {"*": rule}), params, lambda x, _: x, 1)
    assert (result["w"].tolist(), result["b"].tolist()) == ([[1, 1], [1, 1]], [3, 3])
    with pytest.raises(ValueError, match='PerLeaf for "b" must be a set'):
        pg.project(params, pg.PerLeaf(lambda leaf: 1.0))


@pytest.mark.parametrize(("fraction", "count"), [(0, 0), (0.07, 7), (0.91, 91), (1, 100)])
def test_sparse_fraction(fraction, count):
    x = jnp.arange(1.0, 101)

    def project(fraction):
        return Sparse(fraction=fraction).project(x)

    for result in project(fraction), jax.jit(project)(fraction):
        np.testing.assert_array_equal(result, np.where(np.arange(100) >= 100 - count, x, 0))


def test_a_fraction_in_place_of_a_count_is_rejected():
    for make in Sparse, jax.jit(Sparse), lambda k: Sparse(jnp.array(k)):
        with pytest.raises(ValueError, match="fraction="):
            make(0.91)
    for options in {}, {"k": 1, "fraction": 0.5}, {"fraction": 1.5}:
        with pytest.raises(ValueError, match="fraction"):
            Sparse(**options)
    assert jnp.isnan(jax.jit(lambda f: Sparse(fraction=f).project(jnp.ones(2)))(1.5)).all()


def test_two_of_four_pruning_starts_at_a_given_step():
    tx = pg.constrain(optax.sgd(0.0), lambda step: NMSparse(jnp.where(step < 2, 4, 2), 4, axis=0))
    path = train(tx, jnp.array([1.0, -4, 3, 2]), lambda x, _: x, 3, history=True)
    assert path[1:].tolist() == [[1, -4, 3, 2], [0, -4, 3, 0]]


def test_simplex_floor():
    floor = np.array([0.0, 0.1, 0.2, 0.3])
    constraint = Simplex(2.0, floor=floor, axis=1)
    pg.testing.check_set(
        constraint, (3, 4), reference=lambda x: floor + project_simplex(x - floor, 1.4, 1)
    )
    result = constraint.project(jnp.array([[9.0, 0, 0, 0]], jnp.bfloat16))
    assert (np.asarray(result, np.float64) >= floor).all()
    assert constraint.violation(jnp.array([[2.0, 0, 0, 0]])) == pytest.approx(0.3)
    with pytest.raises(ValueError, match="floors exceed the total"):
        Simplex(floor=0.3).project(jnp.ones(4))
