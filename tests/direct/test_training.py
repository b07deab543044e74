"""Linear models train from zero weights with each oracle's default settings."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import projgrad as pg
from projgrad import oracles, solvers

pytestmark = pytest.mark.unoptimized


def train(loss_fn, params, tx, step_count):
    def train_step(carry, key):
        params, state = carry
        updates, state = tx.update(jax.grad(loss_fn)(params, key), state)
        return (optax.apply_updates(params, updates), state), None

    keys = jax.random.split(jax.random.key(0), step_count)
    return jax.lax.scan(train_step, (params, tx.init(params)), keys)[0][0]


def test_linear_digits_classifier_trains_from_zero_weights():
    x, y = load_digits(return_X_y=True)
    x = np.float32(np.pad(x / 16, ((0, 0), (0, 1)), constant_values=1))
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.25, stratify=y, random_state=0)

    def loss_fn(weights, key):
        return pg.direct_loss(x @ weights, y, oracles.Multiclass()).mean()

    weights = train(loss_fn, jnp.zeros((65, 10), jnp.float32), optax.adam(0.02), 500)
    assert np.mean(np.argmax(x_test @ weights, -1) == y_test) >= 0.96


TREE = solvers.SpanningTree(list(itertools.combinations(range(5), 2)))
TASKS = {
    "Enumerated": (oracles.Enumerated(), (10,), jnp.negative),
    "binary": (oracles.Multiclass(), (2,), lambda true_scores: true_scores.argmax(-1)),
    "AveragePrecision": (oracles.AveragePrecision(), (20,), solvers.TopK(5)),
    "NDCG": (oracles.NDCG(), (20,), lambda true_scores: true_scores.round().clip(0)),
    "Recall": (oracles.Recall(3), (20,), solvers.TopK(3)),
    "Precision": (oracles.Precision(5), (20,), solvers.TopK(5)),
    "MRR": (oracles.MRR(), (20,), solvers.TopK(1)),
    "AUC": (oracles.AUC(0.3), (20,), solvers.TopK(5)),
    "F1": (oracles.F1(), (20,), lambda true_scores: true_scores > 0),
    "IoU": (oracles.IoU(), (20,), lambda true_scores: true_scores > 0),
    "Hamming": (oracles.Hamming(solvers.TopK(5)), (20,), solvers.TopK(5)),
    "Regret": (oracles.Regret(TREE), (10,), jnp.positive),
    "BoundaryError": (oracles.BoundaryError(), (12, 4), solvers.Alignment()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_auto_eps_recovers_the_true_weights(name):
    oracle, shape, make_targets = TASKS[name]
    rng = np.random.default_rng(0)
    x, true_weights = (
        np.float32(rng.normal(size=(512 if name == "binary" else 64, *shape, 8))),
        np.float32(rng.normal(size=8)),
    )
    true_weights /= np.linalg.norm(true_weights)
    targets = make_targets(x @ true_weights)

    def loss_fn(weights, key):
        return pg.direct_loss(x @ weights, targets, oracle, key=key).mean()

    weights = train(loss_fn, jnp.zeros(8, jnp.float32), optax.adam(0.05), 100)
    assert weights @ true_weights / np.linalg.norm(weights) > 0.98
