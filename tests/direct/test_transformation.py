import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import projgrad as pg
from projgrad.noise import Normal, Off
from projgrad.oracles import Multiclass

RNG = np.random.default_rng(0)
X, W = (jnp.asarray(RNG.normal(size=shape), jnp.float32) for shape in ((8, 3), (3, 4)))
LABELS = jnp.arange(8) % 4


def update(tx, state=None, *, x=X, w=W, updates=None, **extra):
    scores, pullback = jax.vjp(lambda w: x @ w, w)
    extra = {"scores": scores, "pullback": pullback, "targets": LABELS} | extra
    return tx.update(updates, tx.init(w) if state is None else state, w, **extra)


@pytest.mark.parametrize("options", [{}, {"noise": Off()}, {"noise": Normal(), "central": True}])
@pytest.mark.parametrize("eps", [-2.0, 2.0, "auto"])
def test_update_is_the_gradient_of_the_mean_loss(eps, options):
    key = jax.random.key(0)

    def loss(w):
        return pg.direct_loss(X @ w, LABELS, Multiclass(), eps, key=key, **options).mean()

    actual, state = update(pg.direct_loss_grad(eps, Multiclass(), **options), key=key)
    np.testing.assert_allclose(actual, jax.grad(loss)(W), atol=1e-6)
    assert state.task_loss == loss(W)


def test_changed_fraction():
    _, state = update(pg.direct_loss_grad(-1.0, Multiclass(), noise=Off()))
    scores = np.asarray(X @ W)
    changed = scores.argmax(-1) != (scores + np.eye(4)[LABELS]).argmax(-1)
    assert 0 < state.changed_fraction == changed.mean() < 1


def test_mean_excludes_padded_examples():
    tx = pg.direct_loss_grad(-2.0, Multiclass())
    padded = update(tx, where=jnp.arange(8) < 5, targets=LABELS.at[5:].set(-1))
    chex.assert_trees_all_close(padded, update(tx, x=X[:5], targets=LABELS[:5]), atol=1e-7)
    empty_gradient, state = update(tx, where=jnp.zeros(8, bool))
    assert not empty_gradient.any()
    assert state.task_loss == 0


@pytest.mark.parametrize("oracle", [pg.oracles.AveragePrecision(), pg.oracles.Recall(2)])
def test_mean_excludes_lists_with_no_positive(oracle):
    labels = np.eye(8, 4)  # The last four lists have no positive.
    step = jax.jit(lambda x, y: update(pg.direct_loss_grad("auto", oracle), x=x, targets=y))
    expected = step(X[:4], labels[:4])
    assert expected[1].task_loss > 0
    chex.assert_trees_all_close(step(X, labels), expected, atol=1e-6)


def test_eps_follows_its_schedule_and_the_step_compiles_once():
    tx = pg.direct_loss_grad(lambda step: -1.0 - step.astype(float), Multiclass())
    step = jax.jit(chex.assert_max_traces(lambda state: update(tx, state), n=1))
    state = tx.init(W)
    for eps in (-1.0, -2.0, -3.0):
        actual, state = step(state)
        expected, _ = update(pg.direct_loss_grad(eps, Multiclass()))
        np.testing.assert_allclose(actual, expected, atol=1e-7)


def test_chains_with_constrain_in_16_bits_and_under_inject_hyperparams():
    estimator = optax.inject_hyperparams(pg.direct_loss_grad)(eps=-3.0, oracle=Multiclass())
    tx = optax.chain(estimator, pg.constrain(optax.adam(1.0), pg.sets.L2Ball(per=-1)))
    w = jnp.zeros((3, 4), jnp.bfloat16)
    updates, _ = update(tx, x=X.astype(w.dtype), w=w)
    assert updates.dtype == w.dtype
    np.testing.assert_allclose(np.linalg.norm(np.float64(updates), axis=0), 1, atol=1e-2)


def test_invalid_call_raises_with_its_cause():
    tx = pg.direct_loss_grad(-1.0, Multiclass())
    with pytest.raises(ValueError, match="incoming updates must be None"):
        update(tx, updates=W)
    with pytest.raises(ValueError, match="MultiSteps or apply_if_finite after it"):
        update(optax.apply_if_finite(tx, 3), updates=W)
    with pytest.raises(ValueError, match="where=, not mask="):
        update(tx, mask=LABELS > 0)
    with pytest.raises(ValueError, match="needs scores= and pullback="):
        tx.update(None, tx.init(W), W)
    with pytest.raises(ValueError, match="function of the parameters alone"):
        update(tx, pullback=jax.vjp(jnp.matmul, X, W)[1])
    with pytest.raises(ValueError, match="eps must be finite and not zero"):
        pg.direct_loss_grad(0.0, Multiclass())
