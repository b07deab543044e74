"""`constrain` reaches the constrained optimum."""

import chex
import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import projgrad as pg
from projgrad.sets import Box, L1Ball, L2Ball, L2Sphere, Simplex, Stiefel
from tests.constraints.quadratics import OPTIMIZERS, compute_relative_gaps
from tests.constraints.training import train
from tests.reference import (
    BALL_ORDERS,
    CORE_SETS,
    VECTOR_SETS,
    compute_norm,
    compute_polar_factor,
    project_l2_ball,
    to_float64,
)

TARGET = jnp.array([3.0, 4.0])


def make_quadratic_gradient(target):
    return lambda x, step: jax.tree.map(jnp.subtract, x, target)


def make_adam(step_count=1000, learning_rate=0.05):
    return optax.adam(optax.cosine_decay_schedule(learning_rate, step_count))


@pytest.mark.parametrize(
    "optimizer",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "adam")) for name in OPTIMIZERS],
)
@pytest.mark.parametrize("name", [name for name in CORE_SETS if "-" not in name])
def test_every_optimizer_on_every_set(name, optimizer):
    constraint, reference = CORE_SETS[name]
    exact_gap, noisy_gap = compute_relative_gaps(
        pg.constrain(OPTIMIZERS[optimizer], constraint), reference
    )
    assert exact_gap <= 1e-5
    assert noisy_gap <= 5e-3


def test_adam_with_project_onto_is_suboptimal():
    constraint, reference = CORE_SETS["L2Ball"]
    gaps = compute_relative_gaps(
        optax.chain(OPTIMIZERS["adam"], pg.project_onto(constraint)), reference
    )
    assert gaps.min() > 0.05


@pytest.mark.parametrize("scale", [1e-5, 1.0, 1e6])
def test_adam_on_the_ball_at_any_gradient_scale(scale):
    tx = pg.constrain(optax.adam(0.01), L2Ball())
    actual = train(tx, jnp.zeros(2), lambda x, step: scale * (x - TARGET), 1000)
    np.testing.assert_allclose(actual, [0.6, 0.8], atol=1e-4)


def test_adam_on_the_simplex():
    tx = pg.constrain(optax.adam(0.01), Simplex())
    actual = train(tx, jnp.full(3, 1 / 3), lambda x, step: jnp.array([1.0, 2, 3]), 1000)
    np.testing.assert_allclose(actual, [1, 0, 0], atol=1e-6)


def test_a_portfolio_matches_cvxpy():
    rng = np.random.default_rng(0)
    returns = 0.02 * (
        rng.normal(size=(100, 1)) + rng.normal(size=(100, 20)) * rng.uniform(1, 3, 20)
    )
    covariance, mean = np.cov(returns.T), 0.05 * returns.mean(0)
    w = cp.Variable(20)
    objective = 1e3 * (cp.quad_form(w, covariance) - mean @ w)
    cp.Problem(cp.Minimize(objective), [w >= 0, cp.sum(w) == 1]).solve(cp.CLARABEL)
    tx = pg.constrain(make_adam(2000, 0.01), Simplex())
    actual = train(
        tx, jnp.full(20, 0.05), lambda x, step: 2 * jnp.asarray(covariance) @ x - mean, 2000
    )
    np.testing.assert_allclose(actual, w.value, atol=1e-4)


@pytest.mark.parametrize("learning_rate", [1.5, 1.9])
def test_large_sgd_steps_on_a_sphere(learning_rate):
    # Projected SGD crosses the origin, or amplifies its steps, for targets inside the sphere.
    targets = jnp.array([0.05, 0.2, 0.3, 0.5, 0.9, 3.0])[:, None] * jnp.array([[0.6, 0.8]])
    tx = pg.constrain(optax.sgd(learning_rate), L2Sphere(axis=1))
    actual = train(
        tx, jnp.tile(jnp.array([1.0, 0]), (6, 1)), make_quadratic_gradient(targets), 2000
    )
    # The gradient along the sphere is the error times the target's norm.
    assert (
        compute_norm(actual - np.array([[0.6, 0.8]]), 2, 1) * compute_norm(targets, 2, 1)
    ).max() < 1e-5


def test_large_sgd_steps_on_stiefel():
    targets = np.random.default_rng(0).normal(size=(3, 6, 3)) * [[[0.05]], [[0.2]], [[1]]]
    initial_params = jnp.tile(jnp.eye(6, 3), (3, 1, 1))
    actual = train(
        pg.constrain(optax.sgd(1.5), Stiefel(per=0)),
        initial_params,
        make_quadratic_gradient(targets),
        3000,
    )
    np.testing.assert_allclose(actual, compute_polar_factor(targets), atol=1e-3)


@pytest.mark.parametrize("set_class", VECTOR_SETS)
def test_warm_up_from_a_zero_rate(set_class):
    learning_rate = optax.warmup_cosine_decay_schedule(0.0, 0.05, 200, 1000)
    target = jnp.array([0.9, 0.5, -0.3, 0.1])
    initial_params = set_class().project(jnp.ones(4))
    path = train(
        pg.constrain(optax.adam(learning_rate), set_class()),
        initial_params,
        make_quadratic_gradient(target),
        1000,
        history=True,
    )
    np.testing.assert_array_equal(path[0], initial_params)
    np.testing.assert_allclose(path[-1], VECTOR_SETS[set_class](target), atol=1e-4)


@pytest.mark.parametrize("constraint", [L2Ball(), L1Ball(), Box(-0.5, 0.5)], ids=repr)
def test_convergence_after_a_constraint_becomes_inactive(constraint):
    interior_point = jnp.array([0.2, -0.1])

    def gradient_fn(x, step):
        return x - jnp.where(step < 3000, TARGET, interior_point)

    actual = train(
        pg.constrain(optax.adam(0.02), constraint),
        jnp.zeros(2),
        gradient_fn,
        4500 if isinstance(constraint, Box) else 3600,
    )
    # On a box Adam sees the whole gradient, so its second moment starts large.
    np.testing.assert_allclose(actual, interior_point, atol=1e-4)


@pytest.mark.parametrize("initial_params", [[3.0, 4.0], [-1e3, 1e3]])
def test_infeasible_initialization_causes_no_multiplier_windup(initial_params):
    tx = pg.constrain(optax.adam(0.01), L2Ball())
    actual = train(tx, jnp.array(initial_params), lambda x, step: -TARGET, 1000)
    np.testing.assert_allclose(actual, [0.6, 0.8], atol=1e-3)


def test_a_set_that_shrinks_faster_than_the_optimizer_moves():
    radius = optax.linear_schedule(100.0, 1.0, 200)
    tx = pg.constrain(optax.adam(0.01), lambda step: L2Ball(radius(step)))
    actual = train(tx, jnp.array([100.0, 0]), lambda x, step: -TARGET, 1500)
    np.testing.assert_allclose(actual, [0.6, 0.8], atol=1e-3)


def test_restart_after_the_learning_rate_decays_to_zero():
    learning_rate = optax.join_schedules(
        [optax.exponential_decay(0.02, 10, 0.5), lambda step: 0.02], [600]
    )
    tx = pg.constrain(optax.adam(learning_rate), L2Sphere())
    actual = train(
        tx, jnp.array([1.0, 0]), lambda x, step: x - jnp.where(step < 600, 1.0, TARGET), 1000
    )
    np.testing.assert_allclose(actual, [0.6, 0.8], atol=1e-3)


@pytest.mark.parametrize("is_inner_wrapper", [True, False])
def test_multi_steps(is_inner_wrapper):
    def accumulate_gradients(tx):
        return optax.MultiSteps(tx, 4)

    constraint = L2Sphere()
    tx = (
        pg.constrain(accumulate_gradients(make_adam()), constraint)
        if is_inner_wrapper
        else accumulate_gradients(pg.constrain(make_adam(), constraint))
    )

    def gradient_fn(x, step):
        return x - TARGET + jnp.array([1.0, -1, 5, -5])[step % 4]

    path = train(tx, jnp.array([1.0, 0]), gradient_fn, 4000, history=True)
    for micro_step in range(3):
        np.testing.assert_array_equal(path[4 + micro_step :: 4], path[3:-1:4])
    np.testing.assert_allclose(path[-1], [0.6, 0.8], atol=1e-4)


def freeze_one_leaf(optimizer):
    labels = {"free": "train", "frozen": "freeze"}
    return optax.partition({"train": optimizer, "freeze": optax.set_to_zero()}, labels)


@pytest.mark.parametrize("set_class", VECTOR_SETS)
def test_a_frozen_leaf_with_its_own_set_is_unchanged(set_class):
    rules = {"*": set_class()}
    initial_params = pg.project({"free": jnp.ones(2), "frozen": jnp.array([0.3, 0.9, 0.7])}, rules)
    target = {"free": TARGET, "frozen": jnp.zeros(3)}
    actual = train(
        pg.constrain(freeze_one_leaf(make_adam()), rules),
        initial_params,
        make_quadratic_gradient(target),
        1000,
    )
    np.testing.assert_array_equal(actual["frozen"], initial_params["frozen"])
    np.testing.assert_allclose(actual["free"], VECTOR_SETS[set_class](TARGET), atol=1e-4)


@pytest.mark.parametrize("set_class", VECTOR_SETS)
@pytest.mark.parametrize("frozen_gradient", [0.0, 1.0])
def test_a_frozen_leaf_in_a_joint_set_is_unchanged(set_class, frozen_gradient):
    remaining_size = 0.8 if set_class in (L2Ball, L2Sphere) else 0.4
    initial_params = {
        "free": jnp.array(
            [0.999 * remaining_size if set_class in BALL_ORDERS else remaining_size, 0]
        ),
        "frozen": jnp.array([0.6]),
    }

    def gradient_fn(x, step):
        return {"free": x["free"] - TARGET / 10 * 3, "frozen": jnp.array([frozen_gradient])}

    path = train(
        pg.constrain(freeze_one_leaf(make_adam()), set_class()),
        initial_params,
        gradient_fn,
        1000,
        history=True,
    )
    assert (path["frozen"] == initial_params["frozen"][0]).all()
    np.testing.assert_allclose(
        path["free"][-1], VECTOR_SETS[set_class]([0.9, 1.2], remaining_size), atol=1e-5
    )
    vectors = np.hstack([*path.values()])
    if set_class in BALL_ORDERS:
        assert compute_norm(vectors, BALL_ORDERS[set_class], 1).max() <= 1
    else:
        np.testing.assert_allclose(
            compute_norm(vectors, 1 if set_class is Simplex else 2, 1), 1, rtol=1e-6
        )
        assert set_class is not Simplex or vectors.min() >= 0


@pytest.mark.parametrize("set_class", VECTOR_SETS)
def test_an_unused_leaf_in_a_joint_set_does_not_block_convergence(set_class):
    initial_params = pg.project({"used": jnp.ones(2), "unused": jnp.ones(1)}, set_class())

    def gradient_fn(x, step):
        return {"used": x["used"] - TARGET, "unused": jnp.zeros(1)}

    actual = train(pg.constrain(make_adam(), set_class()), initial_params, gradient_fn, 1000)
    np.testing.assert_allclose(actual["used"], VECTOR_SETS[set_class](TARGET), atol=1e-4)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("set_class", VECTOR_SETS)
def test_16_bit_parameters(set_class, dtype):
    target = np.random.default_rng(0).normal(size=8) * np.logspace(0, -1, 8)
    initial_params = set_class().project(jnp.ones(8, dtype))
    tx = pg.constrain(optax.adam(optax.cosine_decay_schedule(0.03, 1000), eps=1e-3), set_class())
    actual = train(tx, initial_params, make_quadratic_gradient(jnp.asarray(target, dtype)), 1000)
    eps = float(jnp.finfo(dtype).eps)
    np.testing.assert_allclose(to_float64(actual), VECTOR_SETS[set_class](target), atol=8 * eps)


def test_slices_of_very_different_scale():
    target = np.random.default_rng(0).normal(size=(6, 5)) * 2
    scales = jnp.logspace(-4, 4, 5)[None]
    tx = pg.constrain(make_adam(), L2Ball(per=-1))
    actual = train(tx, jnp.zeros((6, 5)), lambda x, step: scales * (x - target), 1000)
    np.testing.assert_allclose(actual, project_l2_ball(target, 1.0, 0), atol=1e-4)


def test_box_entries_of_very_different_scale():
    target = np.random.default_rng(0).normal(size=40)
    scales = jnp.logspace(-4, 4, 40)
    tx = pg.constrain(make_adam(), Box(-0.5, 0.5))
    actual = train(tx, jnp.zeros(40), lambda x, step: scales * (x - target), 1000)
    np.testing.assert_allclose(actual, target.clip(-0.5, 0.5), atol=1e-4)


def test_custom_set():
    class ZeroMean:
        def project(self, x):
            return x - x.mean()

    target = jnp.array([1.0, 2.0, 9.0])
    actual = train(
        pg.constrain(make_adam(2000, 0.1), ZeroMean()),
        jnp.zeros(3),
        make_quadratic_gradient(target),
        2000,
    )
    np.testing.assert_allclose(actual, [-3, -2, 5], atol=1e-4)


def test_inner_apply_if_finite_preserves_the_multiplier():
    tx, w = pg.constrain(optax.apply_if_finite(make_adam(), 5), L2Ball()), jnp.array([1.0, 0])
    _, state = tx.update(w - TARGET, tx.init(w), w)
    updates, new_state = tx.update(w * jnp.nan, state, w)
    assert not updates.any()
    chex.assert_trees_all_equal(new_state.groups, state.groups)


def test_lookahead_as_outer_wrapper():
    tx = optax.lookahead(pg.constrain(make_adam(), L2Ball()), 5, 0.5)
    initial_params = optax.LookaheadParams.init_synced(jnp.zeros(2))
    actual = train(tx, initial_params, lambda x, step: x.fast - TARGET, 1000)
    np.testing.assert_allclose(actual.slow, [0.6, 0.8], atol=1e-4)
    assert compute_norm(actual.slow, 2) < 1 + 1e-7


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.contrib.schedule_free_adamw(0.1), "schedule_free"),
        (optax.lbfgs(), "lbfgs"),
        (optax.lbfgs(0.1, linesearch=None), "lbfgs"),
        (optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)), "line search"),
        (optax.adam, "optimizer"),
    ],
)
def test_unsupported_optimizers_raise(optimizer, message):
    with pytest.raises(ValueError, match=message):
        pg.constrain(optimizer, L2Ball()).init(jnp.zeros(2))


def test_extra_arguments_are_forwarded_to_the_optimizer():
    def update(updates, state, params, *, factor):
        return updates * factor, state

    inner = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    tx, w = pg.constrain(inner, L2Ball(100.0)), jnp.zeros(2)
    np.testing.assert_array_equal(tx.update(TARGET, tx.init(w), w, factor=2)[0], [6, 8])
