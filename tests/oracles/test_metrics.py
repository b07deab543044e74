"""The values of the ranking and set metrics against Rax and scikit-learn, and their `axis=`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rax
from sklearn import metrics

import projgrad as pg
from projgrad.oracles import AUC, F1, MRR, NDCG, AveragePrecision, FBeta, IoU, Precision, Recall
from tests.outputs import enumerate_discounted_rankings, enumerate_predictions

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
SCORES = np.float32(RNG.normal(size=(16, 40)))
GRADES = np.float32(RNG.choice(5, (16, 40), p=[0.6, 0.2, 0.1, 0.05, 0.05]))
GRADES[:, :2], GRADES[0] = [0, 1], np.arange(40) % 2
LABELS, WHERE = GRADES > 0, np.arange(40) < np.linspace(3, 40, 16)[:, None]


@jax.jit
def compute_metric(oracle, scores, labels, where=None):
    return 1 - pg.direct_loss(scores, labels, oracle, where=where, key=KEY)


@pytest.mark.parametrize(
    ("oracle", "metric", "topn"),
    [
        (NDCG(), rax.ndcg_metric, None),
        (NDCG(5), rax.ndcg_metric, 5),
        (Recall(5), rax.recall_metric, 5),
        (Precision(10), rax.precision_metric, 10),
        (MRR(), rax.mrr_metric, None),
    ],
    ids=type,
)
def test_value_matches_rax(oracle, metric, topn):
    labels = GRADES if isinstance(oracle, NDCG) else np.float32(LABELS)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        reference = jax.jit(functools.partial(metric, topn=topn, reduce_fn=None))
        expected = reference(SCORES, labels, where=WHERE)
    np.testing.assert_allclose(compute_metric(oracle, SCORES, labels, WHERE), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("oracle", "metric"),
    [
        (AUC(), metrics.roc_auc_score),
        (AUC(0.13), functools.partial(metrics.roc_auc_score, max_fpr=0.13)),
        (FBeta(2), lambda labels, scores: metrics.fbeta_score(labels, scores > 0, beta=2)),
        (IoU(), lambda labels, scores: metrics.jaccard_score(labels, scores > 0)),
        (NDCG(7), lambda labels, scores: metrics.ndcg_score([2**labels - 1], [scores], k=7)),
    ],
    ids=type,
)
def test_value_matches_scikit_learn(oracle, metric):
    labels = GRADES if isinstance(oracle, NDCG) else LABELS
    expected = [metric(y[mask], s[mask]) for y, s, mask in zip(labels, SCORES, WHERE, strict=True)]
    np.testing.assert_allclose(compute_metric(oracle, SCORES, labels, WHERE), expected, atol=1e-6)


def test_ndcg_with_an_explicit_eps_and_no_cutoff_takes_graded_labels():
    grades, discounts = np.array([0, 2, 0.5, 2]), 1 / np.log2(np.arange(2, 6))
    gains = 2**grades - 1
    outputs = enumerate_discounted_rankings(discounts, gains, np.sort(gains)[::-1] @ discounts)
    pg.testing.check_oracle(NDCG(), grades, outputs)


def test_ndcg_of_ties_and_of_gains_that_overflow():
    scores = np.float32([[0, 0, 0], [3, 2, 1], [1, 2, 3]])
    actual = compute_metric(NDCG(1), scores, np.array([[2, 0, 1], [299, 300, 0], [0, 0, 0]]))
    np.testing.assert_allclose(actual, [0, 0.5, 1], atol=1e-6)


@pytest.mark.parametrize("labels", [[0, 0, 0], [1, 1, 1], [0, 1, 0]])
def test_set_metrics_of_imbalanced_lists_match_brute_force(labels):
    outputs = enumerate_predictions(labels, metrics.jaccard_score)
    pg.testing.check_oracle(IoU(), labels, outputs)
    outputs = enumerate_predictions(labels, functools.partial(metrics.fbeta_score, beta=0.3))
    pg.testing.check_oracle(FBeta(0.3), labels, outputs)


def test_axis_0_gives_the_terms_of_macro_f1():
    is_valid = np.arange(16) < 12
    expected = metrics.f1_score(LABELS[:12], SCORES[:12] > 0, average=None, zero_division=1)
    actual = compute_metric(F1(axis=0), SCORES, LABELS, is_valid)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_image_axes_match_flattened_images():
    scores, labels = (x.reshape(4, 4, 20, 2) for x in (SCORES, LABELS))

    @jax.jit
    def run(oracle, scores, labels):
        def loss_fn(scores):
            options = {"noise": pg.noise.Off(), "return_solution": True}
            loss, prediction = pg.direct_loss(scores, labels, oracle, **options)
            return loss.sum(), (loss, prediction)

        return jax.grad(loss_fn, has_aux=True)(scores)

    def flatten(x):
        return np.moveaxis(x, -1, 1).reshape(4, 2, 80)

    gradient, (loss, prediction) = run(IoU(axis=(1, 2)), scores, labels)
    expected_gradient, (expected_loss, _) = run(IoU(), flatten(scores), flatten(labels))
    np.testing.assert_array_equal(prediction, scores > 0)
    np.testing.assert_array_equal(loss, expected_loss)
    np.testing.assert_allclose(flatten(gradient), expected_gradient, atol=1e-6)
    assert gradient.any()


@pytest.mark.parametrize("oracle", [F1(), FBeta(2), IoU()], ids=type)
@pytest.mark.parametrize("shape", [(5, 1), (2, 4, 4, 1)])
def test_set_metric_rejects_a_last_axis_of_length_1(oracle, shape):
    with pytest.raises(ValueError, match="Pass axis="):
        pg.direct_loss(jnp.zeros(shape), jnp.zeros(shape), oracle, key=KEY)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Recall(0), "topn must be a concrete integer, 1 or more"),
        (lambda: NDCG(2.5), "topn must be a concrete integer"),
        (lambda: AUC(0), r"max_fpr must be a number in \(0, 1\]"),
        (lambda: FBeta(-1), "beta must be one positive"),
        (lambda: IoU(axis=1.5), "axis must be an integer"),
        (lambda: pg.direct_loss(SCORES, LABELS, F1(axis=2)), "axis 2 is out of bounds"),
        (lambda: pg.direct_loss(SCORES, GRADES, Recall(3)), "binary labels"),
        (lambda: pg.direct_loss(SCORES, GRADES - 1, NDCG()), "labels are not negative"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_memory_of_negative_eps_is_bounded_for_a_batch_of_long_lists():
    def loss_fn(scores, labels):
        return pg.direct_loss(scores, labels, AveragePrecision(), -1.0).sum()

    shapes = (jax.ShapeDtypeStruct((8, 8, 30_000), dtype) for dtype in (jnp.float32, bool))
    executable = jax.jit(jax.grad(loss_fn)).lower(*shapes).compile()
    assert executable.memory_analysis().temp_size_in_bytes < 400e6


def test_chunked_dynamic_program_matches_one_batch(monkeypatch):
    def compute_gradient():
        jax.clear_caches()
        loss_fn = functools.partial(pg.direct_loss, targets=LABELS, oracle=AUC(0.5), eps=-1.0)
        return jax.jit(jax.grad(lambda scores: loss_fn(scores).sum()))(SCORES)

    expected = compute_gradient()
    monkeypatch.setattr("projgrad.oracles._interleaving._MAX_TABLE_BYTES", 1100)
    np.testing.assert_array_equal(compute_gradient(), expected)
    assert expected.any()
