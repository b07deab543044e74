import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

import projgrad as pg
from projgrad.noise import Gumbel, SumOfGamma
from projgrad.solvers import Argmax, TopK
from tests.structures import SOLVERS

KEY = jax.random.key(0)


def run_layer_and_pullback(layer, scores, cotangent, *arguments, **options):
    @jax.jit
    def run(scores, cotangent):
        y, pullback = jax.vjp(lambda s: layer(s, *arguments, **options), scores)
        return y, pullback(cotangent)[0]

    return jax.device_get(run(scores, cotangent))


@pytest.mark.usefixtures("strict_dtypes")
@pytest.mark.parametrize(
    ("name", "eps", "central"),
    [("TopK", 2.0, False), ("BestPath", -2.0, True), ("External", -2.0, False)],
)
def test_gradient_matches_the_finite_difference(name, eps, central):
    solver, structures = SOLVERS[name]
    shape, table = structures[0].shape, np.reshape(structures, (len(structures), -1))
    scores, cotangent = np.float32(np.random.default_rng(0).normal(size=(2, 20, *shape)))

    def solve_by_enumeration(step):
        totals = (scores + step * cotangent).reshape(20, -1) @ table.T
        return table[totals.argmax(1)].reshape(scores.shape)

    y, gradient = run_layer_and_pullback(
        pg.differentiable_argmax(solver, eps, central=central), scores, cotangent
    )
    base = -eps if central else 0
    np.testing.assert_array_equal(y, solve_by_enumeration(0))
    np.testing.assert_array_equal(
        gradient, (solve_by_enumeration(eps) - solve_by_enumeration(base)) / (eps - base)
    )
    assert gradient.any()


def test_shared_transitions_receive_the_summed_gradient():
    rng, chain = np.random.default_rng(0), pg.solvers.Chain()
    (unary, cotangent), transitions = (
        np.float32(rng.normal(size=(2, 6, 5, 3))),
        np.eye(3, dtype="f"),
    )
    layer = pg.differentiable_argmax(chain, -1.0)
    y, gradient = run_layer_and_pullback(
        layer, (unary, transitions), (cotangent, np.zeros((6, 3, 3), "f"))
    )
    np.testing.assert_array_equal(
        gradient[1], (y[1] - chain((unary - cotangent, transitions))[1]).sum(0)
    )
    assert gradient[1].any()


def test_gumbel_noise_samples_the_softmax_and_both_passes_share_it():
    scores, cotangent = np.float32([[1, 0, -1], [1, 0, 0.5]])
    layer = pg.differentiable_argmax(Argmax(), -2.0, noise=Gumbel())
    y, gradient = run_layer_and_pullback(
        layer, *(np.tile(x, (40_000, 1)) for x in (scores, cotangent)), KEY
    )
    before, after = (scipy.special.softmax(scores + step * cotangent) for step in (0, -2))
    assert set(np.unique(y)) == {0, 1}
    np.testing.assert_allclose(y.mean(0), before, atol=0.01)
    np.testing.assert_allclose(gradient.mean(0), (after - before) / -2, atol=0.005)
    assert not gradient[y[:, 1] == 1].any()  # No class has a lower cotangent.
    averaged_layer = pg.differentiable_argmax(Argmax(), -2.0, noise=Gumbel(num_samples=40_000))
    np.testing.assert_allclose(
        run_layer_and_pullback(averaged_layer, scores, cotangent, KEY),
        [before, (after - before) / -2],
        atol=0.01,
    )


def test_padding_nan_and_16_bits():
    scores = jnp.bfloat16([[2, 1, np.nan], [2, np.nan, 0], [2, 1, 0]])
    cotangent = jnp.bfloat16([[1, 0, np.nan], [1, 0, 0], [1, np.nan, 0]])
    layer = pg.differentiable_argmax(lambda s: s == s.max(), -2.0)
    y, gradient = run_layer_and_pullback(
        layer, scores, cotangent, where=[[1, 1, 0], [1, 1, 1], [1, 1, 1]]
    )
    assert y.dtype == gradient.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(y), [[1, 0, 0], [np.nan] * 3, [1, 0, 0]], equal_nan=True)
    np.testing.assert_allclose(
        np.float32(gradient), [[0.5, -0.5, 0]] + [[np.nan] * 3] * 2, equal_nan=True
    )


def test_traced_eps_under_vmap():
    def loss_fn(scores, eps):
        return pg.differentiable_argmax(Argmax(), eps)(scores)[0]

    actual = jax.jit(jax.vmap(jax.grad(loss_fn), (None, 0)))(
        jnp.array([1.0, 0]), jnp.array([-0.5, -4])
    )
    assert actual.tolist() == [[0, 0], [0.25, -0.25]]


@pytest.mark.parametrize("scale", [1.0, 1e-4])
def test_imle_learns_a_subset_at_any_loss_scale(scale):
    x = np.float32(np.random.default_rng(0).normal(size=(32, 20)))
    layer = pg.differentiable_argmax(TopK(3), pg.AdaptiveEps(-1.0), noise=SumOfGamma(k=3))
    tx = optax.adam(0.1)

    def loss_fn(logits, key):
        indicator = layer(jnp.broadcast_to(logits, x.shape), key)
        return scale * (((indicator * x).sum(1) - x[:, [2, 7, 11]].sum(1)) ** 2).mean()

    def step(carry, key):
        updates, state = tx.update(jax.grad(loss_fn)(carry[0], key), carry[1])
        return (carry[0] + updates, state), None

    (logits, _), _ = jax.lax.scan(
        step, (jnp.zeros(20), tx.init(jnp.zeros(20))), jax.random.split(KEY, 60)
    )
    assert np.flatnonzero(TopK(3)(logits)).tolist() == [2, 7, 11]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pg.differentiable_argmax(Argmax(), 0), "not zero"),
        (lambda: pg.differentiable_argmax(pg.oracles.Multiclass(), -1), "A solver is"),
        (lambda: pg.differentiable_argmax(Argmax(), -1, noise=Gumbel())([1.0]), "random key"),
        (lambda: pg.differentiable_argmax(jnp.argmax, -1)([1.0]), "must return an indicator"),
    ],
)
def test_invalid_call_raises_with_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
