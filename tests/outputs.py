"""Every output of a small instance of each oracle, with its task loss from the definition."""

import functools
import itertools

import jax
import numpy as np
from sklearn import metrics

from projgrad import oracles
from tests.structures import SOLVERS, enumerate_alignments, enumerate_subsets

METRICS = {
    oracles.AveragePrecision: metrics.average_precision_score,
    oracles.NDCG: lambda labels, scores: metrics.ndcg_score([labels], [scores]),
}


def compute_pair_features(labels, scores):
    """The derivative of the mean over pairs of the upper score minus the lower."""
    labels, scores = np.asarray(labels) > 0, np.asarray(scores, float)
    order = np.sign(np.subtract.outer(scores[labels], scores[~labels]))
    features = np.zeros(len(labels))
    features[labels], features[~labels] = order.sum(1), -order.sum(0)
    return features / max(order.size, 1)


def enumerate_rankings(metric, labels):
    """Return the pairwise features and the loss of each ranking, the ideal rankings first."""
    losses, outputs = {}, []
    for ranks in itertools.permutations(range(len(labels))):
        pattern = tuple(np.array(labels)[np.argsort(ranks)])
        if pattern not in losses:
            losses[pattern] = 1 - metric(labels, ranks)
        outputs.append((compute_pair_features(labels, ranks), losses[pattern]))
    return sorted(outputs, key=lambda output: -output[0] @ labels)


def enumerate_discounted_rankings(discounts, gains, normalizer):
    features = np.array(sorted(set(itertools.permutations(discounts))))
    return list(zip(features, 1 - features @ gains / normalizer, strict=True))


def compute_reciprocal_rank(labels, scores):
    return 1 / (1 + np.argmax(np.array(labels)[np.argsort(scores)[::-1]]))


def enumerate_predictions(labels, metric=metrics.f1_score):
    subsets = enumerate_subsets(len(labels))
    return [(y, 1 - metric(labels, y, zero_division=1)) for y in subsets]


def _dot(a, b):
    return sum(jax.tree.leaves(jax.tree.map(np.vdot, a, b)))


def _make_linear_cases():
    rng = np.random.default_rng(0)
    for name, (solver, structures) in SOLVERS.items():
        truth = structures[-1 if solver.clips_scores else len(structures) // 2]
        errors = [abs(jax.tree.leaves(y)[0] - jax.tree.leaves(truth)[0]).sum() for y in structures]
        yield (
            f"Hamming-{name}",
            (oracles.Hamming(solver), truth, list(zip(structures, errors, strict=True))),
        )
        true_scores = jax.tree.map(lambda y: np.float32(rng.normal(size=y.shape)), truth)
        true_scores = -abs(true_scores) if solver.clips_scores else true_scores
        best = max(_dot(true_scores, y) for y in structures)
        yield (
            f"Regret-{name}",
            (
                oracles.Regret(solver),
                true_scores,
                [(y, best - _dot(true_scores, y)) for y in structures],
            ),
        )


def _find_boundaries(y):
    return y.argmax(0)[1:]


LABELS, SYMBOLS = np.array([0, 1, 0, 0, 1, 1]), np.array([0, 0, 0, 1, 2, 2, 3])
GRADES, DISCOUNTS = np.array([0, 3, 1, 0, 2]), np.append(1 / np.log2([2, 3, 4]), [0, 0])
ORACLES = {
    "Multiclass": (oracles.Multiclass(), np.array(1), list(zip(np.eye(3), [1, 0, 1], strict=True))),
    "Enumerated": (
        oracles.Enumerated(),
        np.array([2, 0.5, 1]),
        list(zip(np.eye(3), [2, 0.5, 1], strict=True)),
    ),
    **{
        oracle_type.__name__: (oracle_type(), LABELS, enumerate_rankings(metric, LABELS))
        for oracle_type, metric in METRICS.items()
    },
    "F1": (oracles.F1(), LABELS, enumerate_predictions(LABELS)),
    "FBeta": (
        oracles.FBeta(0.4),
        LABELS,
        enumerate_predictions(LABELS, functools.partial(metrics.fbeta_score, beta=0.4)),
    ),
    "IoU": (oracles.IoU(), LABELS, enumerate_predictions(LABELS, metrics.jaccard_score)),
    "MRR": (oracles.MRR(), LABELS, enumerate_rankings(compute_reciprocal_rank, LABELS)),
    "AUC": (
        oracles.AUC(0.5),
        LABELS,
        enumerate_rankings(functools.partial(metrics.roc_auc_score, max_fpr=0.5), LABELS),
    ),
    "NDCG-graded": (
        oracles.NDCG(3),
        GRADES,
        enumerate_discounted_rankings(DISCOUNTS, 2**GRADES - 1, DISCOUNTS[:3] @ [7, 3, 1]),
    ),
    "Recall": (oracles.Recall(3), LABELS, enumerate_discounted_rankings(LABELS / 1, LABELS, 3)),
    "Precision": (
        oracles.Precision(3),
        LABELS,
        enumerate_discounted_rankings(LABELS / 1, LABELS, 3),
    ),
    "BoundaryError": (
        oracles.BoundaryError(),
        SYMBOLS,
        [
            (y, abs(_find_boundaries(y) - _find_boundaries(np.eye(4)[SYMBOLS])).mean())
            for y in enumerate_alignments(7, 4)
        ],
    ),
    **dict(_make_linear_cases()),
}
