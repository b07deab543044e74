"""A user's subclass of `AbstractSet`, and `check_set`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import projgrad as pg
from projgrad.testing import check_set


class FixedMean(pg.sets.AbstractSet):
    mean: float = pg.sets.per_vector(0.0)

    def project_vectors(self, x):
        return x + (self.mean - x.sum() / x.length)


class Palindrome(pg.sets.AbstractSet):
    def project_vectors(self, x):
        return x.map_vectors(lambda v: (v + v[::-1]) / 2)


@pytest.mark.parametrize(
    ("options", "axis"), [({}, None), ({"axis": 1}, 1), ({"per": -1}, (0, 1)), ({"axis": []}, ())]
)
def test_subclass_gets_axes_and_dtypes(options, axis):
    def reference(x):
        return x + 0.5 - x.mean(axis, keepdims=True)

    check_set(FixedMean(0.5, **options), (2, 3, 4), reference=reference)


def test_map_vectors_follows_axes_and_joint_leaves():
    check_set(Palindrome(axis=0), (5, 3), reference=lambda x: (x + x[::-1]) / 2)
    result = Palindrome().project({"a": jnp.array([[1.0, 2.0]]), "b": jnp.array(5, jnp.bfloat16)})
    assert result["a"].tolist() == [[3, 2]]
    assert (result["b"], result["b"].dtype) == (3, jnp.bfloat16)


def test_fields_may_be_traced_and_differentiated():
    def compute_total(means):
        return FixedMean(means, axis=1).project(jnp.ones((2, 3))).sum()

    assert jax.jit(jax.grad(compute_total))(jnp.zeros(2)).tolist() == [3, 3]


def test_subclass_works_in_a_transformation():
    tx, x = pg.constrain(optax.sgd(1.0), FixedMean(per=0)), jnp.zeros((1, 2))
    updates, _ = tx.update(jnp.array([[1.0, 3.0]]), tx.init(x), x)
    np.testing.assert_allclose(updates, [[1, -1]])


def test_missing_method_and_undeclared_array_field_raise():
    class Undeclared(FixedMean):
        weights: float = 1.0

    with pytest.raises(TypeError, match="project_vectors"):
        pg.sets.AbstractSet()
    with pytest.raises(ValueError, match=r"weights.*per_vector or per_entry"):
        Undeclared(weights=np.ones(2))


class Wrapped:
    def __init__(self, project):
        self.project = project


class MislabelledSphere(pg.sets.AbstractSet):
    def project_vectors(self, x):
        return x / jnp.sqrt((x * x).sum())


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (Wrapped(jnp.sqrt), "Non-finite"),
        (Wrapped(lambda x: x / 2), "not idempotent"),
        (Wrapped(lambda x: x / jnp.maximum(abs(x).sum(), 1)), "is nearer"),
        (Wrapped(lambda x: jnp.maximum(x, 0) + float(x.dtype.itemsize == 2)), "bfloat16"),
        (MislabelledSphere(), "not convex"),
    ],
)
def test_check_set_detects_a_wrong_projection(constraint, message):
    with pytest.raises(AssertionError, match=message):
        check_set(constraint, (5,))


def test_check_set_compares_with_the_reference():
    with pytest.raises(AssertionError, match="reference differs"):
        check_set(pg.sets.Box(0, 1), (5,), reference=lambda x: x.clip(0, 2))
