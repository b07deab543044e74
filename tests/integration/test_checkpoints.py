"""Saving, restoring, migrating and resuming optimizer state."""

from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx, serialization

import projgrad as pg
from projgrad.sets import L1Ball, L2Ball, Simplex
from tests.integration.checkpoint_run import TX, initialize_run, train_ten_steps

FORMAT_1 = serialization.msgpack_restore(
    (Path(__file__).parent / "checkpoints/format-1.msgpack").read_bytes()
)


def round_trip_with_flax(tree, target, directory):
    data = serialization.to_bytes(tree)
    return (
        serialization.msgpack_restore(data)
        if target is None
        else serialization.from_bytes(target, data)
    )


def round_trip_with_orbax(tree, target, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "run", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory / "run", target)


each_library = pytest.mark.parametrize("round_trip", [round_trip_with_flax, round_trip_with_orbax])


@each_library
def test_a_restored_run_is_bitwise_equal_to_an_uninterrupted_run(round_trip, tmp_path):
    saved = train_ten_steps(initialize_run())
    assert all(leaf.any() for leaf in jax.tree.leaves(saved["state"][1].groups["kernel"]))
    restored = round_trip(saved, initialize_run(), tmp_path)
    chex.assert_trees_all_equal(train_ten_steps(restored), train_ten_steps(saved), strict=True)


@each_library
def test_migrating_the_current_format_changes_nothing(round_trip, tmp_path):
    saved = train_ten_steps(initialize_run())
    for state in saved["state"], round_trip(saved, None, tmp_path)["state"]:
        chex.assert_trees_all_equal(
            pg.migrate_state(state, TX, saved["params"]), saved["state"], strict=True
        )


def restore_format_1_with_orbax(directory):
    """Orbax stores a tuple as a list, and an empty state as None."""

    def convert(node):
        if not isinstance(node, dict):
            return node
        items = {key: convert(value) for key, value in node.items()}
        return (tuple(items.values()) if "0" in items else items) or None

    return round_trip_with_orbax(convert(FORMAT_1["saved"]), None, directory)["state"]


@pytest.mark.parametrize(
    "restore", [lambda _: FORMAT_1["saved"]["state"], restore_format_1_with_orbax]
)
def test_format_1_migrates_completely_and_resumes(restore, tmp_path):
    old, params = FORMAT_1["saved"]["state"], jax.device_put(FORMAT_1["saved"]["params"])
    state = pg.migrate_state(restore(tmp_path), TX, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, TX.init(params))
    new = serialization.to_state_dict(state)
    chex.assert_trees_all_equal(new["0"], old["0"])
    chex.assert_trees_all_equal(new["1"]["inner_state"], old["1"]["inner_state"])
    chex.assert_trees_all_equal(new["1"]["multipliers"]["mix"], old["1"]["multipliers"]["mix"])
    assert (state[1].step, state[2].step) == (10, 10)
    expected = np.linalg.norm(old["1"]["multipliers"]["kernel"], axis=0, keepdims=True)
    np.testing.assert_allclose(state[1].groups["kernel"].statistics.multiplier, expected, 1e-6)
    # The release took the next ten steps with its own method, at a rate of 0.05.
    later = train_ten_steps({"params": params, "state": state})["params"]
    chex.assert_trees_all_close(later, FORMAT_1["later"]["params"], atol=0.05)


PARAMS = {"a": jnp.full((3, 2), 0.5), "layers": [jnp.full(2, 0.1 * i) for i in range(12)]}
ADAM = optax.chain(optax.clip(1.0), optax.adam(optax.linear_schedule(0.1, 0.0, 100)))


def take_steps(tx, params=PARAMS):
    state = tx.init(params)
    for _ in range(3):
        _, state = jax.jit(tx.update)(jax.tree.map(jnp.negative, params), state, params)
    return state


@pytest.mark.parametrize("serialize", [lambda state: state, serialization.to_state_dict])
def test_a_bare_optimizers_state_migrates(serialize):
    old = take_steps(ADAM)
    state = pg.migrate_state(serialize(old), pg.constrain(ADAM, {"a": L2Ball()}), PARAMS)
    chex.assert_trees_all_equal((state.inner_state, state.step), (old, 3))
    state = pg.migrate_state(serialize(old), optax.chain(ADAM, pg.project_onto(L2Ball())), PARAMS)
    chex.assert_trees_all_equal((state[0], state[1].step), (old, 3))


@pytest.mark.parametrize(
    ("rules", "path"),
    [
        ({"a": L1Ball(per=0), "layers/3": Simplex()}, "layers/3"),
        ({"a": L1Ball(per=1)}, '"a"'),
        ({"a": L2Ball(per=0)}, '"a"'),
        ({"a": None}, '"a"'),
    ],
)
def test_changed_rules_raise_and_then_migrate(rules, path):
    old, tx = take_steps(pg.constrain(ADAM, {"a": L1Ball(per=0)})), pg.constrain(ADAM, rules)
    with pytest.raises(ValueError, match=f"{path}.*migrate_state"):
        tx.update(PARAMS, old, PARAMS)
    state = pg.migrate_state(old, tx, PARAMS)
    chex.assert_trees_all_equal(state.inner_state, old.inner_state)
    assert jax.eval_shape(tx.update, PARAMS, state, PARAMS)[1].step.shape == ()
    assert state.step == 3
    if "layers/3" in rules:
        chex.assert_trees_all_equal(
            (state.groups["a"], state.multipliers["a"]), (old.groups["a"], old.multipliers["a"])
        )


def test_a_bare_state_or_another_optimizer_raises():
    tx = pg.constrain(ADAM, {"a": L2Ball()})
    with pytest.raises(ValueError, match=r"on a .*migrate_state"):
        tx.update(PARAMS, ADAM.init(PARAMS), PARAMS)
    with pytest.raises(ValueError, match=r"trace.*must be the same"):
        pg.migrate_state(optax.sgd(0.1, 0.9).init(PARAMS), tx, PARAMS)


@pytest.mark.parametrize("wrap", [nnx.Param, lambda x: nn.Partitioned(x, (None,))])
def test_flax_parameter_wrappers_migrate(wrap):
    params = {"w": wrap(jnp.ones(2)), "value": jnp.ones(2)}
    tx = pg.constrain(ADAM, {"*": L1Ball()})
    old = take_steps(tx, params)
    chex.assert_trees_all_equal(pg.migrate_state(old, tx, params), old)
