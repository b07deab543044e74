"""The table of Optax's wrappers in the docs. `test_constrain.py` covers the other rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import projgrad as pg
from tests.constraints.training import chain_with_projection, train

BALL, TARGET = pg.sets.L2Ball(), jnp.array([3.0, 4.0])
INITIAL_PARAMS = {"constrained": jnp.array([1.0, 0.0]), "free": jnp.zeros(2)}
MASK, SGD = {"constrained": True, "free": False}, optax.sgd(0.2)


def gradient_fn(params, step):
    return jax.tree.map(lambda x: x - TARGET, params)


COMPOSITIONS = {
    "masked outside": lambda wrap: optax.chain(
        optax.masked(wrap(SGD, BALL), MASK), optax.masked(SGD, {"constrained": False, "free": True})
    ),
    "masked inside": lambda wrap: wrap(
        optax.chain(optax.masked(optax.scale(0.5), MASK), SGD), {"constrained": BALL}
    ),
    "partition outside": lambda wrap: optax.partition({True: wrap(SGD, BALL), False: SGD}, MASK),
    "partition inside": lambda wrap: wrap(
        optax.partition({True: SGD, False: optax.sgd(0.5)}, MASK), {"constrained": BALL}
    ),
    "MultiSteps outside": lambda wrap: optax.MultiSteps(wrap(SGD, {"constrained": BALL}), 2),
    "MultiSteps inside": lambda wrap: wrap(optax.MultiSteps(SGD, 2), {"constrained": BALL}),
    "apply_if_finite inside": lambda wrap: wrap(
        optax.apply_if_finite(SGD, 3), {"constrained": BALL}
    ),
    "inject_hyperparams inside": lambda wrap: wrap(
        optax.inject_hyperparams(optax.sgd)(0.2), {"constrained": BALL}
    ),
    "ema inside": lambda wrap: wrap(optax.chain(SGD, optax.ema(0.5)), {"constrained": BALL}),
}


@pytest.mark.parametrize("wrap", [chain_with_projection, pg.constrain])
@pytest.mark.parametrize("composition", COMPOSITIONS)
def test_each_composition_stays_feasible_and_reaches_the_optimum(composition, wrap):
    path = train(COMPOSITIONS[composition](wrap), INITIAL_PARAMS, gradient_fn, 300, history=True)
    assert np.linalg.norm(np.float64(path["constrained"]), axis=1).max() <= 1
    np.testing.assert_allclose(path["constrained"][-1], [0.6, 0.8], atol=1e-4)
    np.testing.assert_allclose(path["free"][-1], TARGET, atol=1e-4)


def test_project_onto_after_a_line_search_raises():
    tx, w = chain_with_projection(optax.lbfgs(), BALL), INITIAL_PARAMS["constrained"]
    extra_args = {"value": w @ w, "grad": 2 * w, "value_fn": lambda w: w @ w}
    with pytest.raises(ValueError, match=r"lbfgs.*pg\.constrain"):
        jax.eval_shape(lambda: tx.update(2 * w, tx.init(w), w, **extra_args))


def make_direct_loss_grad(eps=-3.0):
    return pg.direct_loss_grad(eps, pg.oracles.Multiclass())


def train_with_direct_loss(tx, step_count):
    w = jnp.zeros(3)
    state = tx.init(w)
    for _ in range(step_count):
        scores, pullback = jax.vjp(lambda w: w, w)
        updates, state = tx.update(None, state, w, scores=scores, pullback=pullback, targets=1)
        w = optax.apply_updates(w, updates)
    return w


@pytest.mark.parametrize(
    ("tx", "step_count"),
    [
        (optax.chain(make_direct_loss_grad(), optax.MultiSteps(SGD, 2)), 2),
        (optax.chain(make_direct_loss_grad(), optax.apply_if_finite(SGD, 3)), 1),
        (optax.chain(make_direct_loss_grad(), optax.masked(SGD, True)), 1),
        (
            optax.inject_hyperparams(lambda eps: optax.chain(make_direct_loss_grad(eps), SGD))(
                -3.0
            ),
            1,
        ),
    ],
    ids=["MultiSteps", "apply_if_finite", "masked", "inject_hyperparams"],
)
def test_wrappers_with_direct_loss_grad(tx, step_count):
    expected = -0.2 * jax.grad(pg.direct_loss)(jnp.zeros(3), 1, pg.oracles.Multiclass(), -3.0)
    np.testing.assert_allclose(train_with_direct_loss(tx, step_count), expected, rtol=1e-5)
