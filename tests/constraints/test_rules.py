import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import projgrad as pg
from projgrad.sets import Box, L2Ball, NonNegative, Simplex
from tests.reference import VECTOR_SETS, compute_norm

PARAMS = {
    "actor": {"dense_0": {"kernel": jnp.full(2, 9.0), "bias": jnp.full(2, 9.0)}},
    "critic": {"dense_0": {"kernel": jnp.full(2, 9.0)}, "out": {"kernel": jnp.full(2, 9.0)}},
}


def make_singleton(value):
    return Box(value, value)


def get_first_entries(tree):
    return [float(leaf[0]) for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, [9, 9, 9, 9]),
        ({"*": make_singleton(1)}, [1, 1, 1, 1]),
        ({"kernel": make_singleton(1)}, [9, 1, 1, 1]),
        ({"critic": make_singleton(1)}, [9, 9, 1, 1]),
        ({"critic/*/kernel": make_singleton(1)}, [9, 9, 1, 1]),
        ({"dense_*/kernel": make_singleton(1)}, [9, 1, 1, 9]),
        ({"*": make_singleton(1), "kernel": make_singleton(2), "out/kernel": None}, [1, 2, 2, 9]),
        ({"out/kernel": None, "kernel": make_singleton(2), "*": make_singleton(1)}, [1, 2, 2, 9]),
    ],
)
def test_patterns(rules, expected):
    assert get_first_entries(pg.project(PARAMS, rules)) == expected
    assert get_first_entries(jax.jit(pg.project)(PARAMS, rules)) == expected


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"kernal": make_singleton(1)}, "kernal.*actor/dense_0/bias"),
        ({"kern": make_singleton(1)}, "match"),
        ({"actor/kernel": make_singleton(1)}, "match"),
        ({"act*kernel": make_singleton(1)}, "match"),
        ({"kernel": make_singleton(1), "critic": make_singleton(2)}, '"critic/dense_0/kernel"'),
        ({"kernel": 1.0}, '"kernel".* set'),
        ({"actor": {"kernel": make_singleton(1)}}, "flat"),
        ({("actor", "kernel"): make_singleton(1)}, "pattern"),
        (NonNegative, r"NonNegative\("),
        (pg.Jointly(None), "a set"),
        (None, "a set"),
        (lambda step: 1.0, "a set"),
    ],
)
def test_invalid_rules_raise(rules, message):
    with pytest.raises(ValueError, match=message):
        pg.project(PARAMS, rules)
    with pytest.raises(ValueError, match=message):
        pg.project_onto(rules).init(PARAMS)


def test_list_indices_and_keys_with_slashes_are_segments():
    params = {"mlp/linear": {"w": jnp.ones(1)}, "layers": [jnp.ones(1), jnp.ones(1)]}
    assert get_first_entries(
        pg.project(params, {"layers/1": make_singleton(2), "linear/w": make_singleton(3)})
    ) == [1, 2, 3]


def test_unmatched_leaves_may_have_any_type():
    params = {"w": jnp.array([-1.0]), "ids": jnp.arange(2), "name": "net"}
    z = pg.project(params, {"w": NonNegative()})
    assert z["ids"] is params["ids"]
    assert (z["w"][0], z["name"]) == (0, "net")


@pytest.mark.parametrize("set_class", VECTOR_SETS)
def test_a_whole_tree_or_a_joint_rule_is_one_vector(set_class):
    flat = np.random.default_rng(0).normal(size=10).astype(np.float32)
    tree = {"a": flat[:6].reshape(2, 3), "b": flat[6:9], "c": flat[9]}
    expected = VECTOR_SETS[set_class](flat)
    for z in (
        pg.project(tree, set_class()),
        pg.project({"in": tree, "out": jnp.ones(2)}, {"in": pg.Jointly(set_class())})["in"],
    ):
        np.testing.assert_allclose(np.hstack([z["a"].ravel(), z["b"], z["c"]]), expected, atol=1e-6)


def test_a_joint_vector_may_mix_dtypes():
    tree = {"a": jnp.array([3], jnp.bfloat16), "b": jnp.array([4j]), "c": jnp.array([0.0])}
    z = pg.project(tree, L2Ball())
    assert jax.tree.map(lambda x: x.dtype, z) == jax.tree.map(lambda x: x.dtype, tree)
    np.testing.assert_allclose([complex(z["a"][0]), z["b"][0]], [0.6, 0.8j], rtol=1e-2)
    assert compute_norm([complex(leaf[0]) for leaf in z.values()], 2) <= 1
    assert pg.violation(z, L2Ball()) == 0


def test_violation_is_the_maximum_over_rules():
    params = {"a": jnp.array([3.0, 4.0]), "b": jnp.array([-2.0], jnp.float16)}
    assert pg.violation(params, {"a": L2Ball(), "b": NonNegative()}) == 4
    assert pg.violation(params, {"a": None, "b": NonNegative()}) == 2
    assert pg.violation(params, {}) == 0


def test_a_function_of_the_step_is_evaluated_at_the_given_step():
    def make_growing_simplex(step):
        return Simplex(step.astype(float) + 1)

    assert pg.project([5.0], make_growing_simplex) == 1
    assert pg.project([5.0], make_growing_simplex, step=2) == 3
    assert pg.violation([5.0], make_growing_simplex, step=2) == 2


class Clip:
    def project(self, x):
        return jax.tree.map(lambda leaf: jnp.clip(leaf, 0.125, 0.75), x)


def test_a_custom_set_needs_only_project():
    assert get_first_entries(pg.project(PARAMS, Clip())) == [0.75] * 4
    assert get_first_entries(pg.project(PARAMS, {"critic": pg.Jointly(Clip())})) == [
        9,
        9,
        0.75,
        0.75,
    ]
    assert pg.violation(PARAMS, {"bias": Clip()}) == 8.25


def test_overridden_project_and_violation_are_used():
    class Doubled(L2Ball):
        def project(self, x):
            return 2 * x

        def violation(self, x):
            return 7

    assert pg.project([1.0], Doubled()) == 2
    assert pg.violation([1.0], Doubled()) == 7


def test_a_custom_set_that_changes_the_shape_raises():
    class Flatten:
        def project(self, x):
            return x.ravel()

    with pytest.raises(ValueError, match=r'Flatten.*shape.*"w"'):
        pg.project({"w": jnp.eye(2)}, {"w": Flatten()})


def test_flax_boxes_add_no_path_segment():
    boxed = {"kernel": nn.Partitioned(jnp.full(2, 9.0), ("x",)), "value": jnp.full(2, 9.0)}
    assert get_first_entries(
        pg.project(boxed, {"kernel": make_singleton(1), "value": make_singleton(2)})
    ) == [1, 2]


def test_nnx_optimizer():
    model, rules = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), {"kernel": L2Ball(0.5, per=-1)}
    optimizer = nnx.Optimizer(model, pg.constrain(optax.adam(0.1), rules), wrt=nnx.Param)
    for _ in range(3):
        optimizer.update(model, nnx.grad(lambda m: m(jnp.ones((1, 3))).sum())(model))
    assert compute_norm(model.kernel[...], 2, 0).max() <= 0.5
    assert pg.violation(nnx.state(model), rules) == 0
    np.testing.assert_allclose(model.bias[...], -0.3, rtol=1e-4)
