"""Direct losses on 8 devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import projgrad as pg
from tests.outputs import ORACLES
from tests.sharding.meshes import (
    AXIS_TYPES,
    assert_sharded,
    assert_trees_close,
    make_mesh,
    shard_tree,
)

ROWS = P("data")
for_each_mesh_kind = pytest.mark.parametrize("kind", AXIS_TYPES)


def run_on_mesh(kind, fn, *batches):
    """`fn` of arrays whose first axis is split."""
    with jax.set_mesh(mesh := make_mesh(kind)):
        call = jax.shard_map(fn, out_specs=ROWS) if kind == "manual" else fn
        actual = jax.jit(call)(*shard_tree(batches, mesh, ROWS))
    assert_sharded(actual, mesh, ROWS)
    return actual


def with_gradient(loss):
    def compute_value_and_gradient(scores, *others):
        value, pullback = jax.vjp(lambda s: loss(s, *others), scores)
        return value, pullback(jax.tree.map(jnp.ones_like, value))

    return compute_value_and_gradient


@pytest.mark.parametrize("name", [name for name in ORACLES if not name.startswith("Regret")])
def test_every_oracle_matches_one_device_and_keeps_the_sharding(name):
    oracle, target, outputs = ORACLES[name]
    rng = np.random.default_rng(0)
    scores = jax.tree.map(lambda y: np.float32(rng.normal(size=(8, *y.shape))), outputs[0][0])
    scores = scores - 2 if "Path" in name else scores
    targets = jax.tree.map(lambda t: np.stack([t] * 8), target)

    @with_gradient
    def loss(scores, targets):
        return pg.direct_loss(scores, targets, oracle, 2.0, central=True, noise=pg.noise.Off())

    expected = jax.jit(loss)(scores, targets)
    assert any(map(np.any, jax.tree.leaves(expected[1])))
    for kind in AXIS_TYPES:
        assert_trees_close(run_on_mesh(kind, loss, scores, targets), expected)


SCORES = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32)
LABELS = np.argsort(SCORES[::-1]) < 2
TOP = pg.solvers.TopK(2)


@for_each_mesh_kind
def test_margin_losses_ap_loss_and_layer_match_one_device(kind):
    layer = pg.differentiable_argmax(TOP, pg.AdaptiveEps(-0.01))

    @with_gradient
    def losses(scores, labels):
        is_valid = scores > -1.5
        return (
            pg.direct_loss(scores, labels.argmax(-1), pg.oracles.Multiclass(), -3.0)
            + pg.structured_hinge_loss(scores, labels, pg.oracles.Regret(TOP), where=is_valid)
            + pg.ap_loss(scores, labels, where=is_valid)
            + ((layer(scores) + TOP(scores)) * labels.astype(scores.dtype)).sum(-1)
        )

    assert_trees_close(run_on_mesh(kind, losses, SCORES, LABELS), jax.jit(losses)(SCORES, LABELS))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("spec", [P("data", "model"), P(None, "model")])
def test_sampled_noise_and_split_examples(kind, spec):
    @jax.jit
    @with_gradient
    def loss(scores, key):
        return pg.direct_loss(scores, LABELS, pg.oracles.Hamming(TOP), -3.0, key=key)

    expected = loss(SCORES, jax.random.key(0))
    with jax.set_mesh(mesh := make_mesh(kind)):
        actual = loss(shard_tree(SCORES, mesh, spec), jax.random.key(0))
    assert_trees_close(actual, expected)
    assert_sharded(actual[1], mesh, spec)


def test_devices_sample_independent_noise_inside_shard_map():
    layer = pg.differentiable_argmax(TOP, -1.0, noise=pg.noise.Gumbel())
    actual = run_on_mesh(
        "manual", lambda s: layer(s, jax.random.key(0)), np.zeros((4, 100), np.float32)
    )
    assert len(np.unique(actual, axis=0)) == 4


@for_each_mesh_kind
def test_auto_eps_and_context_match_one_device(kind):
    knapsack = pg.oracles.Regret(pg.solvers.Knapsack(None, 9))

    @with_gradient
    def losses(scores, labels):
        options = {
            "context": (1 + labels.astype(int), 3 + labels.argmax(-1)),
            "noise": pg.noise.Off(),
        }
        return (
            pg.direct_loss(scores, labels.argmax(-1), pg.oracles.Multiclass())
            + pg.direct_loss(scores[:, :2], labels[:, 0], pg.oracles.Multiclass())
            + pg.direct_loss(scores, labels, pg.oracles.NDCG(3))
            + pg.direct_loss(scores, labels, knapsack, **options)
        )

    assert_trees_close(run_on_mesh(kind, losses, SCORES, LABELS), jax.jit(losses)(SCORES, LABELS))


@for_each_mesh_kind
def test_direct_loss_grad_averages_over_every_device(kind):
    tx = optax.chain(
        pg.direct_loss_grad(pg.AdaptiveEps(-0.01), pg.oracles.Hamming(TOP), noise=pg.noise.Off()),
        optax.sgd(1.0),
    )

    def step(w, x, labels, is_valid):
        scores, pullback = jax.vjp(lambda w: x * w[None], w)
        return tx.update(
            None, tx.init(w), w, scores=scores, pullback=pullback, targets=labels, where=is_valid
        )

    w, batch = np.ones(6, np.float32), (SCORES, LABELS, np.arange(8) < 5)
    expected = jax.jit(step)(w, *batch)
    with jax.set_mesh(mesh := make_mesh(kind)):
        call = jax.shard_map(step, out_specs=P()) if kind == "manual" else step
        assert_trees_close(
            jax.jit(call)(shard_tree(w, mesh, P()), *shard_tree(batch, mesh, ROWS)), expected
        )
