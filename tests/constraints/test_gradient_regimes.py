"""`constrain` with sparse, noisy, badly scaled and corrupted gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import projgrad as pg
from projgrad.sets import Box, L1Ball, L2Ball, L2Sphere, NonNegative, Simplex, Stiefel
from tests.constraints.training import sample_noise, train
from tests.reference import compute_polar_factor, project_l1_ball, project_l2_ball, project_simplex

TARGET = jnp.array([3.0, 4.0])
TABLE = np.random.default_rng(0).normal(size=(100, 8)).astype(np.float32)
TABLE_SETS = {
    "NonNegative": (NonNegative(), lambda x: np.maximum(x, 0)),
    "L2Ball": (L2Ball(axis=1), lambda x: project_l2_ball(x, 1.0, 1)),
    "Simplex": (Simplex(axis=1), lambda x: project_simplex(x, 1.0, 1)),
}


def compute_sparse_gradient(x, step):
    is_present = jax.random.bernoulli(jax.random.fold_in(jax.random.key(0), step), 0.02, (100, 1))
    return jnp.where(is_present, x - TABLE, 0)


@pytest.mark.parametrize("name", TABLE_SETS)
def test_momentum_with_rows_in_2_percent_of_batches(name):
    constraint, project = TABLE_SETS[name]
    tx, initial = (
        pg.constrain(optax.sgd(0.1, 0.9), constraint),
        np.float32(project(0 * TABLE + 0.1)),
    )
    result, expected = train(tx, initial, compute_sparse_gradient, 20_000), project(TABLE)
    np.testing.assert_allclose(result, expected, atol=1e-5)
    assert (np.asarray(result)[expected == 0] == 0).all()


def test_muon_on_a_box_with_sparse_rows():
    tx = pg.constrain(optax.contrib.muon(optax.cosine_decay_schedule(0.03, 12_000)), NonNegative())
    result = np.asarray(train(tx, jnp.zeros((100, 8)), compute_sparse_gradient, 12_000))
    optimum = np.maximum(TABLE, 0)
    assert ((result - optimum) ** 2).sum() < 1e-3 * (optimum**2).sum()
    assert (result[TABLE < 0] == 0).mean() > 0.9


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [(L2Ball(), [0.6, 0.8]), (L2Sphere(), [0.6, 0.8]), (L1Ball(2.0), [0.5, 1.5])],
    ids=repr,
)
def test_one_bad_entry_behind_optax_guards(constraint, expected):
    tx = pg.constrain(optax.chain(optax.zero_nans(), optax.clip(1.0), optax.adam(0.05)), constraint)

    def run(bad_value, bad_step):
        def compute_gradient(x, step):
            return (x - TARGET).at[0].add(jnp.where(step == bad_step, bad_value, 0))

        return train(tx, jnp.array([1.0, 0.0]), compute_gradient, 1000)

    values, steps = np.meshgrid(np.float32([np.nan, np.inf, -np.inf, 1e20, -1e20]), [0, 5, 30])
    results = jax.vmap(run)(values.ravel(), steps.ravel())
    np.testing.assert_allclose(results, np.tile(expected, (15, 1)), atol=2e-3)


@pytest.mark.parametrize("constraint", [L2Ball(per=-1), Simplex(per=-1), Stiefel()], ids=repr)
def test_clipped_spike_has_no_lasting_effect(constraint):
    target = TABLE[:8, :4]
    adamw = optax.adamw(optax.cosine_decay_schedule(0.02, 400))
    tx = pg.constrain(optax.chain(optax.clip_by_global_norm(1.0), adamw), constraint)

    def compute_final_loss(spike):
        def compute_gradient(x, step):
            return (x - target + 0.3 * sample_noise(step, x)) * jnp.where(step == 200, spike, 1)

        x = train(tx, constraint.project(TABLE[8:16, :4]), compute_gradient, 400)
        return ((x - target) ** 2).sum()

    clean, spiked = jax.vmap(compute_final_loss)(jnp.array([1.0, 1e6]))
    np.testing.assert_allclose(spiked, clean, rtol=2e-4)


@pytest.mark.parametrize(
    ("constraint", "expected"), [(L2Ball(), [0.6, 0.8]), (L1Ball(2.0), [0.5, 1.5])], ids=repr
)
def test_lion_at_any_gradient_scale(constraint, expected):
    tx = pg.constrain(
        optax.lion(optax.cosine_decay_schedule(0.02, 1500), weight_decay=0), constraint
    )
    run = jax.vmap(lambda scale: train(tx, jnp.zeros(2), lambda x, _: scale * (x - TARGET), 1500))
    np.testing.assert_allclose(run(jnp.array([1e-20, 1.0, 1e19])), [expected] * 3, atol=1e-3)


@pytest.mark.parametrize(
    ("constraint", "project"),
    [
        (Box(-1, 1), lambda x: x.clip(-1, 1)),
        (L2Ball(), project_l2_ball),
        (L1Ball(1.5), lambda x: project_l1_ball(x, 1.5)),
        (Simplex(), project_simplex),
    ],
    ids=["Box", "L2Ball", "L1Ball", "Simplex"],
)
def test_weight_decay_inside_the_optimizer_releases_the_boundary(constraint, project):
    # With decay 9, the minimizer is the projection of a tenth of the target.
    def run(decay):
        tx = optax.chain(
            optax.add_decayed_weights(lambda k: jnp.where(k < 500, 0, decay)), optax.sgd(0.01, 0.9)
        )
        return train(
            pg.constrain(tx, constraint), jnp.array([1.0, 0]), lambda x, _: x - TARGET, 2000
        )

    decays = np.float32([1, 9])
    expected = [project(np.asarray(TARGET) / (1 + decay)) for decay in decays]
    np.testing.assert_allclose(jax.vmap(run)(decays), expected, atol=5e-4)


def test_rare_inward_gradients_outweigh_frequent_outward_ones():
    # The mean gradient is zero at 0.25, inside the ball.
    def compute_gradient(x, step):
        return jnp.where(step % 50 == 0, 49 * (x + 1.5), x - 2)

    tx = pg.constrain(optax.adam(optax.cosine_decay_schedule(0.01, 8000)), L2Ball())
    np.testing.assert_allclose(train(tx, jnp.ones(1), compute_gradient, 8000), [0.25], atol=0.01)


def test_box_with_a_dense_preconditioner_reaches_the_optimum():
    preconditioner = jnp.array([[1.0, 0.9], [0.9, 1.0]])
    optimizer = optax.chain(optax.stateless(lambda g, _: preconditioner @ g), optax.sgd(0.3))
    target = jnp.array([-2.0, 1.0])
    result = train(
        pg.constrain(optimizer, NonNegative()), jnp.ones(2), lambda x, _: x - target, 3000
    )
    np.testing.assert_allclose(result, [0, 1], atol=1e-4)


def test_stiefel_keeps_a_nan_entry_out_of_the_other_entries():
    tx = pg.constrain(
        optax.chain(optax.zero_nans(), optax.adam(optax.cosine_decay_schedule(0.05, 600))),
        Stiefel(),
    )
    target = TABLE[:5, :3]

    def compute_gradient(x, step):
        return (x - target).at[0, 0].multiply(jnp.where(step == 5, jnp.nan, 1))

    np.testing.assert_allclose(
        train(tx, jnp.eye(5, 3), compute_gradient, 600), compute_polar_factor(target), atol=1e-3
    )


def test_opaque_sam_goes_outside():
    def make_sam(optimizer):
        ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.001))
        return optax.contrib.sam(optimizer, ascent, opaque_mode=True)

    def bind_gradient(tx):
        def update(updates, state, params):
            return tx.update(updates, state, params, grad_fn=lambda x, _: x - TARGET)

        return optax.GradientTransformation(tx.init, update)

    with pytest.raises(ValueError, match=r"sam\(pg.constrain"):
        train(
            bind_gradient(pg.constrain(make_sam(optax.adam(0.05)), L2Ball())),
            TARGET,
            lambda x, _: x,
            1,
        )
    tx = bind_gradient(make_sam(pg.constrain(optax.adam(0.05), L2Ball())))
    np.testing.assert_allclose(
        train(tx, jnp.zeros(2), lambda x, _: x - TARGET, 600), [0.6, 0.8], atol=1e-3
    )


def test_dpsgd_aggregates_first():
    key = jax.random.key(0)
    with pytest.raises(ValueError, match=r"chain\(optax.contrib.differentially_private_aggregate"):
        pg.constrain(optax.contrib.dpsgd(0.1, 10.0, 0.0, key), L2Ball()).init(TARGET)
    aggregate = optax.contrib.differentially_private_aggregate(10.0, 0.0, key)
    tx = optax.chain(aggregate, pg.constrain(optax.sgd(0.1), L2Ball()))
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        result = train(tx, jnp.zeros(2), lambda x, _: jnp.stack([x - TARGET] * 4), 200)
    np.testing.assert_allclose(result, [0.6, 0.8], atol=1e-4)


def test_mixture_weights_with_a_floor():
    rng, means, weights = np.random.default_rng(0), 2.0 * np.arange(20), 1 / np.arange(1, 21)
    samples = rng.choice(means, 64_000, p=weights / weights.sum()) + rng.normal(size=64_000)
    densities = np.exp(-((samples[:, None] - means) ** 2) / 2)
    optimum = np.full(20, 0.05)
    for _ in range(100):  # Expectation maximization.
        optimum *= (densities / (densities @ optimum)[:, None]).mean(0)
    batches = jnp.asarray(densities.reshape(-1, 128, 20), jnp.float32)

    def run(rate):
        tx = pg.constrain(optax.adam(optax.cosine_decay_schedule(rate, 2000)), Simplex(floor=1e-3))
        compute_gradient = jax.grad(lambda w, step: -jnp.log(batches[step % 500] @ w).mean())
        return train(tx, jnp.full(20, 0.05, jnp.float32), compute_gradient, 2000)

    for result in np.asarray(jax.vmap(run)(jnp.float32([0.01, 0.03])), np.float64):
        assert result.min() >= 1e-3
        assert np.log((densities @ optimum) / (densities @ result)).mean() < 1e-3
