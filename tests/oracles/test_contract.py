"""The contract of every oracle, alone and through each loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import projgrad as pg
from projgrad.oracles import Hamming, Regret
from tests.outputs import ORACLES

pytestmark = pytest.mark.usefixtures("strict_dtypes")

QUICK_CASES = {
    "Multiclass",
    "Enumerated",
    "AveragePrecision",
    "NDCG-graded",
    "F1",
    "BoundaryError",
    "Hamming-Chain",
    "Hamming-Arborescence",
    "Hamming-Custom",
    "Regret-TopK",
    "Regret-Chain",
    "Regret-GridPath",
    "Regret-External",
}
"""One case for each way in which the losses call an oracle."""

for_each_oracle = pytest.mark.parametrize(
    ("oracle", "target", "outputs"), ORACLES.values(), ids=ORACLES
)


def flatten_examples(tree, *batch):
    return np.concatenate([np.reshape(x, (*batch, -1)) for x in jax.tree.leaves(tree)], -1)


def test_every_oracle_is_in_the_table():
    table = {name.split("-")[0] for name in ORACLES}
    assert table == set(pg.oracles.__all__) - {"KnownOptimum", "Oracle", "Solution"}


@for_each_oracle
def test_matches_brute_force(oracle, target, outputs):
    pg.testing.check_oracle(oracle, target, outputs)


@pytest.mark.parametrize(
    ("oracle", "target", "outputs"),
    [
        pytest.param(*case, id=name, marks=() if name in QUICK_CASES else pytest.mark.slow)
        for name, case in ORACLES.items()
    ],
)
def test_losses_match_brute_force_in_a_batch_with_nan_and_padding(oracle, target, outputs):
    rng, size, off = np.random.default_rng(1), 12, pg.noise.Off()
    scores = jax.tree.map(lambda y: np.float32(rng.normal(size=(size, *y.shape))), outputs[0][0])
    if isinstance(oracle, Hamming | Regret) and oracle.solver.clips_scores:
        scores -= 8
    targets = jax.tree.map(lambda t: np.float32([t] * size), target)
    jax.tree.leaves(scores)[0][-2:].reshape(2, -1)[:, 1] = jax.tree.leaves(targets)[0][-1] = np.nan
    is_valid = np.arange(size) < size - 1

    def make_loss_fns(scores):
        arguments = scores, targets, oracle
        yield lambda s: pg.direct_loss(s, *arguments[1:], 1.5, where=is_valid, noise=off)
        yield lambda s: pg.direct_loss(s, *arguments[1:], -1.5, where=is_valid, noise=off)
        yield lambda s: pg.perceptron_loss(s, *arguments[1:], where=is_valid)
        yield lambda s: pg.structured_hinge_loss(s, *arguments[1:], where=is_valid)

    @jax.jit
    def run(scores):
        pairs = [jax.vjp(loss, scores) for loss in make_loss_fns(scores)]
        return [(value, pullback(jnp.ones_like(value))[0]) for value, pullback in pairs]

    features, loss = (
        np.array([flatten_examples(y) for y, _ in outputs]),
        np.array([x for _, x in outputs]),
    )
    totals = flatten_examples(scores, size)[:-2] @ features.T
    best = {eps: (totals + eps * loss).argmax(1) for eps in (-1.5, 0, 1, 1.5)}
    true_index = loss.argmin()
    expected = [(loss[best[0]], (features[best[e]] - features[best[0]]) / e) for e in (1.5, -1.5)]
    expected += [
        (
            (totals + e * loss).max(1) - totals[:, true_index],
            features[best[e]] - features[true_index],
        )
        for e in (0, 1)
    ]
    for (value, gradient), (expected_value, expected_gradient) in zip(
        run(scores), expected, strict=True
    ):
        gradient = flatten_examples(gradient, size)
        np.testing.assert_allclose(value, [*expected_value, np.nan, 0], atol=1e-5, equal_nan=True)
        np.testing.assert_allclose(gradient[:-2], expected_gradient, atol=1e-6)
        assert np.isnan(gradient[-2]).all()
        assert not gradient[-1].any()


class FaultyOracle:
    def __init__(self, weight=abs, loss=lambda x: x, label=1):
        self.weight, self.loss, self.label = weight, loss, label

    def solve(self, scores, target, eps):
        features, loss = pg.oracles.Multiclass().solve(scores, target, self.weight(eps))
        return pg.oracles.Solution(features, self.loss(loss))

    def truth(self, scores, target):
        return jnp.eye(3)[self.label]


@pytest.mark.parametrize(
    ("oracle", "message"),
    [
        (FaultyOracle(), "solution at eps = -30.0 is not the best"),
        (FaultyOracle(jnp.positive, lambda x: 1 - x), "The loss at eps"),
        (FaultyOracle(jnp.positive, label=0), "The truth is not the best"),
    ],
)
def test_check_oracle_rejects_a_faulty_oracle(oracle, message):
    with pytest.raises(AssertionError, match=message):
        pg.testing.check_oracle(oracle, *ORACLES["Multiclass"][1:])
