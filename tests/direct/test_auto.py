"""`eps="auto"`, and eps that varies by example."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import projgrad as pg
from projgrad import oracles, solvers
from projgrad.noise import Off
from tests.outputs import ORACLES

pytestmark = pytest.mark.usefixtures("strict_dtypes")

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
SCORES, LABELS = np.float32(RNG.normal(size=(6, 5))), np.array([0, 1, 2, 3, 4, 0])
COSTS = np.float32(RNG.uniform(size=(6, 5)))


@jax.jit
def value_and_grad(oracle, scores, targets, where=None):
    value, pullback = jax.vjp(
        lambda s: pg.direct_loss(s, targets, oracle, where=where, key=KEY), scores
    )
    return value, pullback(jnp.ones_like(value))[0]


@pytest.mark.parametrize("class_count", [2, 5])
def test_gradient_is_that_of_the_smoothed_loss_of_the_normalized_scores(class_count):
    scores, labels = np.float64(SCORES[:, :class_count]), LABELS % class_count
    rule, losses = pg.protocols.AutoEpsRule(), 1 - np.eye(class_count)[labels]

    def compute_objective(scores):
        variance = scores.var(-1, ddof=1, keepdims=True)
        z = rule.score_scale * scores / np.sqrt(variance.mean() if class_count == 2 else variance)
        shifted, baseline = (scipy.special.logsumexp(z + e * losses, -1) for e in (rule.eps, 0))
        return (shifted - baseline).sum() / rule.eps

    steps = 1e-6 * np.eye(scores.size).reshape(-1, *scores.shape)
    expected = [
        (compute_objective(scores + h) - compute_objective(scores - h)) / 2e-6 for h in steps
    ]
    value, gradient = value_and_grad(oracles.Multiclass(), np.float32(scores), labels)
    np.testing.assert_array_equal(value, scores.argmax(-1) != labels)
    np.testing.assert_allclose(gradient.ravel(), expected, atol=1e-5)
    assert abs(gradient).max() > 0.01


QUICK_CASES = "Multiclass", "NDCG-graded", "IoU", "Regret-TopK", "Hamming-Chain"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK_CASES else pytest.mark.slow) for n in ORACLES]
)
def test_every_oracle_is_scale_invariant_and_has_a_gradient_at_zero(name):
    oracle, target, outputs = ORACLES[name]
    rng, offset = np.random.default_rng(0), 2 * ("Path" in name)
    scores = jax.tree.map(
        lambda y: np.float32(rng.normal(size=(8, *y.shape)) - offset), outputs[0][0]
    )
    targets = jax.tree.map(lambda t: np.float32([t] * 8), target)

    def evaluate(scale):
        value, gradient = value_and_grad(oracle, jax.tree.map(lambda s: s * scale, scores), targets)
        return value, np.asarray(jax.tree.leaves(gradient)[0])

    value, gradient = evaluate(1)
    assert abs(gradient).max() > 1e-3
    for scale in 2.0**-60, 2.0**60:
        np.testing.assert_array_equal(evaluate(scale)[0], value)
        np.testing.assert_allclose(evaluate(scale)[1] * scale, gradient, atol=1e-5)
    assert 1e-3 < abs(evaluate(0)[1]).max() < 1e3


@jax.tree_util.register_static
class CandidateOracle:
    """A user's oracle with only `solve`, whose loss scale is measured by two more solves."""

    def solve(self, scores, target, eps):
        index = jnp.argmax(scores + eps * target)
        return oracles.Solution(jax.nn.one_hot(index, scores.size), target[index])


@pytest.mark.parametrize(
    "oracle", [oracles.Enumerated(), oracles.Regret(solvers.TopK(2)), CandidateOracle()], ids=type
)
def test_gradient_is_proportional_to_the_scale_of_the_loss(oracle):
    _, expected = value_and_grad(oracle, SCORES, COSTS)
    assert expected.any()
    for scale in 2.0**-30, 2.0**30:
        actual = value_and_grad(oracle, SCORES, COSTS * scale)[1] / scale
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_examples_are_independent():
    _, expected = value_and_grad(oracles.Multiclass(), SCORES, LABELS)
    scores = SCORES.copy()
    scores[0], scores[1, 2], scores[2, 0], scores[3] = 1e30 * scores[0], np.nan, np.inf, 0.1
    _, actual = value_and_grad(oracles.Multiclass(), scores, LABELS)
    np.testing.assert_allclose(actual[4:], expected[4:], atol=1e-6)
    assert np.isnan(actual).all(-1).tolist() == [False, True, False, False, False, False]
    assert np.isfinite(np.delete(actual, 1, 0)).all()
    _, mapped = jax.vmap(value_and_grad, (None, 0, 0))(oracles.Multiclass(), SCORES, LABELS)
    np.testing.assert_allclose(mapped, expected, atol=1e-6)


def test_single_binary_example_has_a_gradient():
    _, gradient = value_and_grad(oracles.Multiclass(), np.float32([1, 0]), 1)
    assert gradient[0] == pytest.approx(-float(gradient[1]))
    assert gradient[0] > 0.1


@pytest.mark.parametrize("class_count", [2, 5])
def test_padding_and_additive_masks_do_not_change_the_spread(class_count):
    scores, labels = SCORES[:, :class_count], LABELS % class_count
    _, expected = value_and_grad(oracles.Multiclass(), scores, labels)
    is_valid = np.arange(7)[None] < class_count
    for fill_value, where in (np.nan, is_valid), (-np.inf, None), (-1e9, None):
        padded = np.pad(scores, ((0, 0), (0, 7 - class_count)), constant_values=fill_value)
        _, actual = value_and_grad(oracles.Multiclass(), padded, labels, where)
        np.testing.assert_allclose(actual[:, :class_count], expected, atol=1e-5)
        assert not actual[:, class_count:].any()


def test_value_is_exact_for_adjacent_floats():
    low = np.float32(RNG.uniform(1, 2, 100))
    scores = np.stack([low, np.nextafter(low, np.float32(2)), -low / 3], 1)
    assert not value_and_grad(oracles.Multiclass(), scores, np.ones(100, int))[0].any()


@pytest.mark.parametrize(
    ("oracle", "targets", "noise"),
    [
        (oracles.Multiclass(), LABELS, None),
        (oracles.AveragePrecision(), COSTS > 0.5, Off()),
        (oracles.Regret(solvers.TopK(2)), COSTS, Off()),
    ],
    ids=type,
)
def test_eps_for_each_example_matches_scalar_eps(oracle, targets, noise):
    @jax.jit
    def compute_gradient(eps):
        return jax.grad(lambda s: pg.direct_loss(s, targets, oracle, eps, noise=noise).sum())(
            SCORES
        )

    eps = np.float32([-4, 2, -4, -4, 2, 2])
    expected = np.where(eps[:, None] < 0, compute_gradient(-4.0), compute_gradient(2.0))
    assert expected.any()
    np.testing.assert_allclose(compute_gradient(eps), expected, atol=1e-6)


def test_padding_does_not_change_the_noise_of_rbg_keys():
    layer = pg.differentiable_argmax(solvers.Argmax(), -1.0, noise=pg.noise.Gumbel())
    sample = jax.jit(lambda scores: layer(scores, jax.random.key(0, impl="rbg")))
    padded = np.pad(np.zeros((20, 5), np.float32), (0, 3), constant_values=-np.inf)
    np.testing.assert_array_equal(sample(padded)[:20, :5], sample(padded[:20, :5]))
