"""Proximal operators against CVXPY, and penalties as rules of `constrain`."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import projgrad as pg
from projgrad.penalties import L1, ElasticNet, GroupL1, Nuclear, TotalVariation
from tests.penalties.problems import OPTIMIZERS, PROBLEMS, SHAPE, measure

POINT = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
KINDS = ["Lasso", "Group lasso", "Matrix completion", "Fused lasso"]


def run_steps(tx, params, compute_gradient, step_count):
    def take_step(carry, step):
        params, state = carry
        updates, state = tx.update(compute_gradient(params, step), state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(take_step, (params, tx.init(params)), jnp.arange(step_count))[0]


@pytest.mark.parametrize("name", PROBLEMS)
def test_prox_and_value_match_cvxpy(name):
    penalty, x = PROBLEMS[name].penalty, cp.Variable(SHAPE)
    expression = PROBLEMS[name].make_expression(x)
    cp.Problem(cp.Minimize(cp.sum_squares(x - POINT) / 2 + 3 * expression)).solve(cp.CLARABEL)
    z = penalty.prox(POINT, 3.0)
    np.testing.assert_allclose(z, x.value, atol=2e-3)
    x.value = np.asarray(z, float)
    np.testing.assert_allclose(penalty.evaluate(z), expression.value, rtol=1e-5)


@pytest.mark.parametrize("name", KINDS)
def test_prox_derivative_matches_finite_differences(name):
    def compute_output(shift):
        return (PROBLEMS[name].penalty.prox(POINT + shift * POINT[::-1], 3 + shift) * POINT).sum()

    expected = (compute_output(1e-3) - compute_output(-1e-3)) / 2e-3
    np.testing.assert_allclose(jax.grad(compute_output)(0.0), expected, atol=0.02)


@given(st.integers(0, 1000), st.sampled_from([0.0, 1e-3, 0.3, 10.0, 1e4]), st.integers(0, 2))
def test_total_variation_satisfies_optimality_conditions(seed, threshold, kind):
    noise = np.random.default_rng(seed).normal(size=500)
    x = [noise, noise.cumsum(), noise.round()][kind].astype(np.float32)
    z = np.asarray(TotalVariation(threshold).prox(x), float)
    dual, signs = np.cumsum(z - x), np.sign(np.diff(z))
    tolerance = 1e-4 * abs(x).max() + 1e-5 * threshold
    assert abs(dual[-1]) <= tolerance
    assert abs(dual).max() <= threshold + tolerance
    np.testing.assert_allclose(dual[:-1][signs != 0], threshold * signs[signs != 0], atol=tolerance)


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        pytest.param(name, optimizer, marks=[pytest.mark.slow] * ((i + j) % 3 != 0))
        for i, name in enumerate(PROBLEMS)
        for j, optimizer in enumerate(OPTIMIZERS)
    ],
)
def test_constrain_reaches_the_optimum_and_its_support(name, optimizer):
    gaps, zero_fractions, support_fractions = measure(name, optimizer, [3, 4])
    assert gaps[0].max() < 1e-6
    assert gaps[1].max() < 5e-3
    assert zero_fractions[0].min() == support_fractions[0].min() == 1
    assert zero_fractions[1].min() >= 0.9


@pytest.mark.parametrize("penalty", [L1(0.1), GroupL1(0.1, group_axis=())], ids=repr)
def test_sparse_gradients_of_any_scale(penalty):
    scales = jnp.array([1e-3, 1.0, 1e3])[:, None]
    centers = jnp.tile(jnp.array([[0.0, 0.02, 0.6, -1.0]]), (3, 1))
    rule = penalty._replace(strength=0.1 * scales * jnp.ones((3, 4)))
    tx = pg.constrain(optax.adam(optax.cosine_decay_schedule(0.01, 8000)), rule)

    def compute_gradient(x, step):
        return jnp.where(step % 50 == 0, 50 * scales * (x - centers), 0)

    x, _ = run_steps(tx, jnp.ones((3, 4)), compute_gradient, 8000)
    np.testing.assert_array_equal(x[:, :2], 0)
    np.testing.assert_allclose(x[:, 2:], np.tile([0.5, -0.9], (3, 1)), atol=0.02)


@pytest.mark.parametrize("name", KINDS)
def test_scheduled_penalty_is_inert_at_zero_and_acts_without_a_gradient(name):
    adam = optax.adam(0.05)

    def get_rule(step):
        return PROBLEMS[name].penalty._replace(strength=jnp.where(step < 40, 0.0, 1.0))

    def compute_gradient(x, step):
        return jnp.where(step < 40, x + POINT, 0)

    tx, start = pg.constrain(adam, get_rule), jnp.asarray(POINT)
    expected = run_steps(adam, start, compute_gradient, 40)[0]
    np.testing.assert_allclose(run_steps(tx, start, compute_gradient, 40)[0], expected, atol=1e-5)
    x, state = run_steps(tx, start, compute_gradient, 1001)
    np.testing.assert_array_equal(x, 0)
    assert pg.get_diagnostics(state)["*"].active_fraction == 1


@pytest.mark.parametrize("name", ["Non-negative lasso", "Group lasso"])
def test_recovery_from_a_nan_and_a_spike(name):
    penalty = PROBLEMS[name].penalty
    optimizer = optax.chain(optax.zero_nans(), optax.clip(5.0), optax.sgd(0.1))

    def compute_gradient(x, step):
        return jnp.select([step == 50, step == 60], [x * jnp.nan, x + 1e20], x - POINT)

    x, _ = run_steps(pg.constrain(optimizer, penalty), 0 * POINT, compute_gradient, 600)
    np.testing.assert_allclose(x, penalty.prox(POINT), atol=1e-4)


def test_frozen_leaves_and_bfloat16():
    params = dict.fromkeys("abc", jnp.asarray(POINT, jnp.bfloat16))
    rules = {"a": L1(1.0), "b": GroupL1(1.0, per=0), "c": GroupL1(1.0, per=0)}
    optimizer = optax.selective_transform(
        optax.sgd(0.1), freeze_mask={"a": False, "b": False, "c": True}
    )
    result, _ = run_steps(pg.constrain(optimizer, rules), params, lambda x, _: x, 200)
    assert result["a"].dtype == result["b"].dtype == jnp.bfloat16
    assert not result["a"].any()
    assert not result["b"].any()
    assert (result["c"] == params["c"]).all()


def test_rules_that_mix_sets_and_penalties():
    params = {"a": jnp.array([-1.0, 2.0]), "b": jnp.array([3.0, 4.0]), "c": jnp.array([-5.0, 0.0])}
    rules = {"a": L1(1.0, box=pg.sets.Box(0, 3)), "b": GroupL1(2.0, per=()), "c": pg.sets.Box(-2)}
    np.testing.assert_array_equal(
        jax.tree.leaves(pg.project(params, rules)), [[0, 2], [3, 4], [-2, 0]]
    )
    assert pg.violation(params, rules) == 3
    np.testing.assert_allclose(pg.evaluate_penalties(params, rules), 13)
    assert "GroupL1(" in pg.summarize_constraints(params, rules)


def test_migration_from_a_ball_and_between_penalties():
    sgd, x = optax.sgd(0.1), jnp.asarray(POINT)
    ball = pg.constrain(sgd, pg.sets.L2Ball(per=0))
    _, old_state = run_steps(ball, x, lambda x, _: x - POINT, 5)
    tx = pg.constrain(sgd, GroupL1(0.3, per=0))
    with pytest.raises(ValueError, match="migrate_state"):
        tx.update(x, old_state, x)
    _, state = tx.update(x, pg.migrate_state(old_state, tx, x), x)
    assert state.step == 6
    migrated = pg.migrate_state(state, pg.constrain(sgd, GroupL1(0.5, per=0)), x)
    jax.tree.map(np.testing.assert_array_equal, migrated, state)


def test_repeated_eager_calls_do_not_compile(caplog):
    x = jnp.asarray(POINT)

    def call_all(strength):
        lagrangian = pg.Lagrangian(upper_bounds={"x": strength})
        state = lagrangian.update(lagrangian.init({"x": x}), {"x": x})
        jax.grad(lambda x: lagrangian.compute_penalty(state, {"x": x}))(x)
        for penalty in L1(strength), TotalVariation(strength, axis=0):
            tx = pg.constrain(optax.sgd(0.1), penalty)
            tx.update(penalty.prox(x, strength), tx.init(x), x)

    call_all(1.0)
    with jax.log_compiles():
        call_all(2.0)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pg.project_onto(L1(1.0)).init(POINT), "pg.constrain"),
        (lambda: pg.sets.Intersection(L1(1.0), pg.sets.Box()), "box="),
        (lambda: L1(-1.0), "negative"),
        (lambda: L1(1.0, box=pg.sets.L2Ball()), "box must be"),
        (lambda: L1(1.0).prox(POINT, -1.0), "step_size"),
        (lambda: ElasticNet(1.0, l1_ratio=2.0), "at most 1"),
        (lambda: GroupL1(1.0), "exactly one"),
        (lambda: Nuclear(1.0).prox(POINT[0]), "needs a matrix"),
        (lambda: TotalVariation(1.0).prox(POINT), "one axis"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
