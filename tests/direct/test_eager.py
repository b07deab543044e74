"""The losses, solvers and layers outside `jit`, and under JAX's debugging modes."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import projgrad as pg
from projgrad import noise, oracles, solvers
from tests.integration.test_eager import measure_repeated_calls
from tests.outputs import ORACLES

pytestmark = pytest.mark.unoptimized

KEY = jax.random.key(0)
SCORES, LABELS = np.float32([[0.5, -1, 2], [0, 0, 0]]), np.array([[1, 0, 0], [0, 1, 1]])


def assert_no_recompilation_or_leak(fn):
    compilation_count, bytes_per_call = measure_repeated_calls(fn)
    assert compilation_count == 0
    assert bytes_per_call < 5000  # The interpreter's bounded caches take up to 2,500 at first.


def apply_update(tx, scores):
    state = tx.init(scores)
    return tx.update(None, state, scores=scores, pullback=lambda g: (g,), targets=LABELS, key=KEY)


def differentiate(fn):
    return lambda scores: jax.grad(lambda s: (fn(s) * s[:, 0].max()).sum())(scores)


def make_hamming():
    return oracles.Hamming(solvers.TopK(1))


FUNCTIONS = {
    "closed form": differentiate(lambda s: pg.direct_loss(s, [0, 1], oracles.Multiclass(), -1.0)),
    "auto": differentiate(lambda s: pg.direct_loss(s, [0, 1], oracles.Multiclass())),
    "auto, sampled": differentiate(
        lambda s: pg.direct_loss(s, LABELS, oracles.Regret(solvers.Argmax()), key=KEY)
    ),
    "AdaptiveEps": differentiate(
        lambda s: pg.direct_loss(s, LABELS, make_hamming(), pg.AdaptiveEps(-0.5), key=KEY)
    ),
    "function": differentiate(
        lambda s: pg.direct_loss(s, LABELS, oracles.Hamming(lambda x: x > 0), -1.0, key=KEY)
    ),
    "direct_loss_grad": lambda s: apply_update(pg.direct_loss_grad(-1.0, make_hamming()), s),
    "perceptron_loss": differentiate(lambda s: pg.perceptron_loss(s, LABELS, make_hamming())),
    "hinge": differentiate(lambda s: pg.structured_hinge_loss(s, LABELS, make_hamming())),
    "ap_loss": differentiate(lambda s: pg.ap_loss(s, LABELS)),
    "differentiable_argmax": differentiate(
        lambda s: pg.differentiable_argmax(
            solvers.TopK(1), pg.AdaptiveEps(-0.5), noise=noise.Gumbel()
        )(s, KEY)[:, 0]
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_repeated_calls_with_rebuilt_objects_do_not_recompile_or_leak(name):
    assert_no_recompilation_or_leak(lambda: FUNCTIONS[name](SCORES))


def make_gradient_fn(name):
    oracle, target, outputs = ORACLES[name]
    scores = jax.tree.map(lambda y: np.float32(y) - 2, outputs[0][0])
    return lambda: jax.grad(pg.direct_loss)(scores, target, copy.deepcopy(oracle), -1.0, key=KEY)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ORACLES if not name.startswith("Regret")])
def test_repeated_calls_with_every_oracle_do_not_recompile_or_leak(name):
    assert_no_recompilation_or_leak(make_gradient_fn(name))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_tracer_leaks(name):
    with jax.checking_leaks():
        shapes = jax.eval_shape(jax.jit(FUNCTIONS[name]), SCORES)
    assert jax.tree.leaves(shapes)[0].shape == SCORES.shape


@pytest.mark.parametrize("name", FUNCTIONS)
def test_valid_input_creates_no_intermediate_nan(name):
    with jax.debug_nans(True), jax.disable_jit():
        result = FUNCTIONS[name](SCORES)
    assert np.isfinite(jax.tree.leaves(result)[0]).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ORACLES if not name.startswith("Regret")])
def test_no_oracle_creates_an_intermediate_nan(name):
    with jax.debug_nans(True), jax.disable_jit():
        gradient = make_gradient_fn(name)()
    assert np.isfinite(jax.tree.leaves(gradient)[0]).all()


def test_padding_creates_no_intermediate_nan():
    with jax.debug_nans(True), jax.disable_jit():
        where = jnp.array([[1, 1, 0], [0, 0, 0]])
        loss = pg.direct_loss(SCORES, [1, -1], oracles.Multiclass(), -1.0, where=where)
    assert loss.tolist() == [1, 0]


@pytest.mark.parametrize("distribution", [noise.Gumbel(), noise.Normal(), noise.SumOfGamma()])
def test_legacy_keys_are_equivalent_to_typed_keys(distribution):
    layer = pg.differentiable_argmax(solvers.Argmax(), -1.0, noise=distribution)
    sample = jax.jit(lambda key: layer(jnp.zeros((20, 5)), key))
    np.testing.assert_array_equal(sample(jax.random.PRNGKey(7)), sample(jax.random.key(7)))
