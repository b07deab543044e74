"""Sets and constraints on 8 devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import projgrad as pg
from projgrad import sets
from tests.reference import compute_norm
from tests.sets.table import ELEMENTWISE, SETS
from tests.sharding.meshes import assert_sharded, assert_trees_close, make_mesh, shard_tree

RNG = np.random.default_rng(0)
X, G = RNG.normal(size=(2, 8, 8)).astype(np.float32)
FULLY_SHARDED = P("data", "model")
ALL_REDUCE_SETS = {
    "Box": sets.Box(-0.2, 0.3),
    "LinfBall": sets.LinfBall(0.3, center=G),
    "L2Ball": sets.L2Ball(per=-1),
    "L1Ball": sets.L1Ball(2.0),
    "GroupL1Ball": sets.GroupL1Ball(2.0, group_axis=1),
    "L2Sphere": sets.L2Sphere(),
    "L1Sphere": sets.L1Sphere(axis=0),
    "Simplex": sets.Simplex(axis=1),
    "Sparse": sets.Sparse(9),
}
"""The sets that communicate only by all-reduce."""
ALL_SETS = {name: case.set for name, case in SETS.items() if "-" not in name} | ALL_REDUCE_SETS
ALL_SETS |= {
    "Hyperplane": sets.Hyperplane(G, 3.0),
    "Halfspace": sets.Halfspace(G, -0.5, axis=0),
    "Span": sets.Span(G[:3], axis=1),
    "Affine": sets.Affine(G[:3], G[3, :3], axis=0),
    "BoxSection": sets.BoxSection(-0.5, 1.0, G, 3.0),
    "Polyhedron": sets.Polyhedron(G, np.ones(8), axis=1),
    "ConvSpectralBall": sets.ConvSpectralBall(2.0, (5,)),
    "Intersection-splitting": SETS["Intersection-splitting"].set,
    "Transport": sets.Transport(np.arange(8), np.full(8, 3.5)),
}


def get_input(name):
    return X.reshape(4, 4, 4) if name == "ConvSpectralBall" else X


@functools.cache
def project_on_one_device(name):
    return ALL_SETS[name].project(get_input(name))


@pytest.mark.parametrize("axis_type", ["auto", "explicit"])
@pytest.mark.parametrize("name", ALL_SETS)
def test_every_set_matches_one_device_and_keeps_the_sharding(name, axis_type):
    mesh = make_mesh(axis_type)
    x = shard_tree(get_input(name), mesh, FULLY_SHARDED)
    compiled = jax.jit(ALL_SETS[name].project).lower(x).compile()
    assert_trees_close(compiled(x), project_on_one_device(name))
    assert_sharded(compiled(x), mesh, FULLY_SHARDED)
    assert name not in ALL_REDUCE_SETS or "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("name", ALL_SETS)
def test_a_set_in_shard_map_is_correct_or_raises(name):
    constraint, mesh = ALL_SETS[name], make_mesh("manual")
    x = shard_tree(np.stack([get_input(name)] * 4), mesh, P("data"))

    def apply_shard_map(fn):
        return jax.jit(jax.shard_map(lambda x: fn(x[0])[None], mesh=mesh, out_specs=P("data")))

    if name not in ELEMENTWISE:
        with pytest.raises(ValueError, match=r"'data'.*PerShard"):
            apply_shard_map(constraint.project).trace(x)
    project = apply_shard_map(
        constraint.project if name in ELEMENTWISE else sets.PerShard(constraint).project
    )
    assert_trees_close(np.asarray(project(x))[3], project_on_one_device(name))
    with jax.set_mesh(mesh):
        assert jax.eval_shape(jax.grad(lambda x: project(x).sum()), x).shape == x.shape


def test_a_set_raises_without_varying_axis_tracking():
    constraint, mesh = sets.L2Ball(), make_mesh("manual")
    unchecked = jax.shard_map(
        constraint.project, mesh=mesh, out_specs=FULLY_SHARDED, check_vma=False
    )
    for call, x in (
        (jax.jit(unchecked), shard_tree(X, mesh, FULLY_SHARDED)),
        (jax.pmap(constraint.project), X),
    ):
        with pytest.raises(ValueError, match="PerShard"):
            call(x)
    assert_trees_close(
        jax.pmap(sets.PerShard(constraint).project)(X), sets.L2Ball(axis=1).project(X)
    )


RULES = {
    "box": sets.Box(-0.2, 0.3),
    "ball": sets.L2Ball(per=-1),
    "joint": pg.Jointly(sets.L1Ball(3.0)),
    "stiefel": sets.Stiefel(),
}
SPECS = {
    "box": FULLY_SHARDED,
    "ball": [FULLY_SHARDED, FULLY_SHARDED, P("model")],
    "joint": [P("data"), P(None, "model")],
    "stiefel": P("data"),
}


def train_five_steps(tx, params, state, gradients):
    def body_fn(_, carry):
        params, state = carry
        updates, state = tx.update(jax.tree.map(jnp.add, params, gradients), state, params)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, 5, body_fn, (params, state))


def make_transformations(rules):
    adam = optax.adam(0.05)
    return pg.constrain(adam, rules), optax.chain(adam, pg.project_onto(rules))


@pytest.mark.parametrize("axis_type", ["auto", "explicit"])
@pytest.mark.parametrize("tx", make_transformations(RULES), ids=["constrain", "project_onto"])
def test_a_constrained_step_matches_one_device_and_keeps_the_sharding(tx, axis_type):
    params = pg.project(jax.tree.map(lambda _: X, SPECS), RULES)
    gradients, mesh = jax.tree.map(lambda _: G, SPECS), make_mesh(axis_type)
    run = jax.jit(functools.partial(train_five_steps, tx))
    expected = run(params, tx.init(params), gradients)
    with jax.set_mesh(mesh):
        params, gradients = jax.device_put((params, gradients), (SPECS, SPECS))
        initial_state = tx.init(params)
        actual = run(params, initial_state, gradients)
        assert pg.violation(actual[0], RULES) < 1e-6
    assert compute_norm(np.hstack([x.ravel() for x in jax.device_get(actual[0]["joint"])]), 1) <= 3
    assert all(compute_norm(x, 2, 0).max() <= 1 for x in actual[0]["ball"])
    assert_trees_close(actual, expected, 1e-4)
    jax.tree.map(lambda x, spec: assert_sharded(x, mesh, spec), actual[0], SPECS)
    for state in (initial_state, actual[1]) if isinstance(initial_state, pg.ConstrainState) else ():
        jax.tree.map(
            lambda s, x: jax.tree.map(lambda x: assert_sharded(x, mesh, s), x),
            SPECS,
            state.multipliers,
        )


@pytest.mark.parametrize(
    ("constraint", "spec"),
    [
        (sets.Box(-0.2, 0.3), FULLY_SHARDED),
        (sets.Simplex(), P()),
        (sets.PerShard(ALL_REDUCE_SETS["Simplex"]), P("data")),
    ],
    ids=["elementwise", "replicated", "whole vectors"],
)
def test_a_constrained_step_inside_shard_map(constraint, spec):
    mesh, specs_by_rank = make_mesh("manual"), {0: P(), 1: P(), 2: spec, 3: P(None, *spec)}
    for tx in make_transformations(constraint):
        params = constraint.project(X)
        state = tx.init(params)
        specs = jax.tree.map(lambda x: specs_by_rank[x.ndim], (params, state, G))
        run = jax.shard_map(functools.partial(train_five_steps, tx), out_specs=specs[:2])
        expected = train_five_steps(tx, params, state, G)
        with jax.set_mesh(mesh):
            assert_trees_close(
                jax.jit(run)(*jax.device_put((params, state, G), specs)), expected, 1e-4
            )


def test_a_custom_set_may_close_over_a_sharded_array():
    with jax.set_mesh(mesh := make_mesh("explicit")):
        mask, x = jax.device_put((np.float32(G > 0), X), FULLY_SHARDED)

        class Masked:
            def project(self, x):
                return x * mask

        tx = pg.constrain(optax.sgd(0.1), Masked())
        actual, _ = train_five_steps(tx, x, tx.init(x), x)
    assert not np.asarray(actual)[G <= 0].any()
    assert_sharded(actual, mesh, FULLY_SHARDED)
