"""Constraints on outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import projgrad as pg
from tests.constraints.output_problems import OPTIMIZERS, measure, train

CENTER = np.array([2.0, -1.0])


def compute_distance(x):
    return ((x - CENTER) ** 2).sum() / 2


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_solution_matches_cvxpy_at_any_constraint_scale(optimizer):
    errors, multiplier_errors = measure(optimizer, range(4), [1e-3, 1e3])
    assert errors.max() < 5e-3
    assert multiplier_errors.max() < 5e-3


@pytest.mark.parametrize("loss_scale", [1e-3, 1e3])
def test_solution_matches_cvxpy_at_any_loss_scale(loss_scale):
    assert measure("Adam", range(4), [1.0], loss_scale)[0].max() < 5e-3


def test_inactive_bounds_change_no_step():
    def compute_outputs(x, _):
        return compute_distance(x), {"x": x}

    def run(upper, lower):
        lagrangian = pg.Lagrangian(upper_bounds={"x": upper}, lower_bounds={"x": lower})
        return train(optax.adam(0.01), lagrangian, compute_outputs, jnp.zeros(2), 2000)

    x, state = jax.vmap(run)(jnp.array([3.0, jnp.inf]), jnp.array([-2.0, -jnp.inf]))
    np.testing.assert_array_equal(x[0], x[1])
    np.testing.assert_allclose(x[0], CENTER, atol=1e-3)
    np.testing.assert_array_equal([state.multipliers["x"], state.violations["x"]], 0)


def test_noisy_values_bind_only_in_the_mean():
    def compute_outputs(x, step):
        noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), step), (2,))
        return compute_distance(x), {"x": jnp.where(step == 100, jnp.inf, x + 0.3 * noise)}

    lagrangian = pg.Lagrangian(upper_bounds={"x": [1.0, -0.8]})
    tx = optax.adam(optax.cosine_decay_schedule(0.02, 3000))
    x, state = train(tx, lagrangian, compute_outputs, jnp.zeros(2))
    np.testing.assert_allclose(x, [1, -1], atol=0.04)
    # A multiplier integrates the noise, which the parameters stop following as the rate decays.
    assert 0.5 < state.multipliers["x"][0] < 2
    assert state.multipliers["x"][1] < 0.05


@pytest.mark.parametrize("tx", [optax.sgd(0.1, momentum=0.9), optax.adam(0.1)])
def test_infeasible_bound_is_reported_and_parameters_are_finite(tx):
    def compute_outputs(x, _):
        return compute_distance(x), {"norm": (x**2).sum()}

    lagrangian = pg.Lagrangian(upper_bounds={"norm": -1.0})
    x, state = train(tx, lagrangian, compute_outputs, jnp.ones(2), 20_000)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((x, state)))
    assert state.violations["norm"] > 0.99


@pytest.mark.usefixtures("strict_dtypes")
def test_lagrangian_is_a_pytree_and_reads_any_dtype():
    lagrangian = pg.Lagrangian(lower_bounds={"a": 3}, targets={"b": np.ones(2)})
    values = {"a": 1, "b": jnp.array([2.0, 0.0], jnp.bfloat16), "unbounded": 1.0}
    state = lagrangian.init(jax.eval_shape(lambda: values))
    state = jax.jit(pg.Lagrangian.update, donate_argnums=1)(lagrangian, state, values)
    assert state.violations["a"] == 2
    assert state.multipliers["a"] > 0
    np.testing.assert_array_equal(jnp.sign(state.multipliers["b"]), [1, -1])
    assert lagrangian.compute_penalty(state, values) > 0


def test_invalid_arguments_raise():
    lagrangian = pg.Lagrangian(upper_bounds={"rate": [0.1, 0.2]})
    state = lagrangian.init({"rate": jnp.zeros(2)})
    for call, message in [
        (lambda: lagrangian.update(state, {"rates": jnp.zeros(2)}), '"rate" has a bound'),
        (lambda: lagrangian.compute_penalty(state, {"rate": 0.0}), "has shape"),
        (lambda: lagrangian.init({"rate": jnp.zeros(3)}), "does not broadcast"),
        (pg.Lagrangian, "needs upper_bounds"),
        (lambda: pg.Lagrangian(upper_bounds=0.1), "must be a mapping"),
        (lambda: pg.Lagrangian(upper_bounds={"a": 0}, lower_bounds={"a": 1}), "No value"),
        (lambda: pg.Lagrangian(upper_bounds={"a": 0}, targets={"a": 1}), "both a target"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
