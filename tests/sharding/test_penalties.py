"""Penalties and output constraints on a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import projgrad as pg
from tests.sharding.meshes import assert_sharded, assert_trees_close, make_mesh, shard_tree

RULES = {
    "a": pg.penalties.L1(0.5, box=pg.sets.Box(-1, 1)),
    "b": pg.penalties.GroupL1(0.5, per=-1),
    "c": pg.penalties.Nuclear(0.5),
    "d": pg.penalties.TotalVariation(0.5, axis=0),
}


@pytest.mark.parametrize("axis_type", ["auto", "explicit"])
def test_sharded_steps_match_one_device(axis_type):
    tx = pg.constrain(optax.sgd(0.1), RULES)
    lagrangian = pg.Lagrangian(upper_bounds={"means": 0.0})

    def compute_loss(params, dual_state):
        values = {"means": params["b"].mean(0)}
        return (params["a"] ** 2).sum() + lagrangian.compute_penalty(dual_state, values), values

    @jax.jit
    def take_step(params, state, dual_state):
        gradients, values = jax.grad(compute_loss, has_aux=True)(params, dual_state)
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, lagrangian.update(dual_state, values)

    def train(params):
        carry = params, tx.init(params), lagrangian.init({"means": params["b"].mean(0)})
        for _ in range(3):
            carry = jax.block_until_ready(take_step(*carry))
        return carry[0], carry[2].multipliers

    params = dict.fromkeys(RULES, jnp.array(np.random.default_rng(0).normal(size=(8, 4))))
    expected, mesh, spec = train(params), make_mesh(axis_type), jax.P("data", "model")
    with jax.set_mesh(mesh):
        actual = train(shard_tree(params, mesh, spec))
    assert_trees_close(actual, expected, 1e-4)
    assert_sharded([actual[0]["a"], actual[0]["b"]], mesh, spec)
