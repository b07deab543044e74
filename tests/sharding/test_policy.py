"""Batches of policy searches on 8 devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import projgrad as pg
from tests.sharding.meshes import (
    AXIS_TYPES,
    assert_sharded,
    assert_trees_close,
    make_mesh,
    shard_tree,
)

pytestmark = pytest.mark.unoptimized


@pytest.mark.parametrize("kind", AXIS_TYPES)
@pytest.mark.parametrize(
    ("search", "options", "action_count"),
    [
        (pg.direct_policy_beam_search, {"width": 4}, 3),
        (pg.direct_policy_beam_search, {"width": 4}, 70),
        (pg.direct_policy_search, {"budget": 12, "bound": lambda _: 30.0}, 3),
        (pg.direct_policy_search, {"budget": 40}, 70),
    ],
    ids=["beam", "beam-many-actions", "astar", "astar-many-actions"],
)
def test_search_and_gradient_match_one_device(search, options, action_count, kind):
    def make_model(params):
        def step_fn(key, hidden, action):
            reward = jax.random.normal(key, dtype=jnp.float32) + (action % 2).astype(jnp.float32)
            return jnp.tanh(params[0] * hidden + reward), reward, reward > 2

        return lambda hidden: params * hidden, step_fn

    def compute_loss(params, seed):
        logits_fn, step_fn = make_model(params)
        result = search(jax.random.key(seed), logits_fn, step_fn, 1.0, 2.0, horizon=2, **options)
        return pg.direct_policy_loss(logits_fn, result, step_fn=step_fn), result

    run_batch = jax.vmap(jax.grad(compute_loss, has_aux=True))
    arguments = np.float32(np.random.default_rng(0).normal(size=(8, action_count))), np.arange(8)
    expected = jax.jit(run_batch)(*arguments)
    assert expected[0].any()
    with jax.set_mesh(mesh := make_mesh(kind)):
        call = jax.shard_map(run_batch, out_specs=P("data")) if kind == "manual" else run_batch
        actual = jax.jit(call)(*shard_tree(arguments, mesh, P("data")))
    assert_sharded(actual[0], mesh, P("data"))
    assert_trees_close(actual, expected)
