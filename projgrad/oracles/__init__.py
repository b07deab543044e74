"""Oracles: each is a task loss with a method that maximizes `score + eps * loss`."""

from projgrad.oracles._candidates import Enumerated, Multiclass
from projgrad.oracles._discounted import NDCG, Precision, Recall
from projgrad.oracles._linear import BoundaryError, Hamming, Regret
from projgrad.oracles._pairwise import AUC, MRR, AveragePrecision
from projgrad.oracles._protocol import KnownOptimum, Oracle, Solution
from projgrad.oracles._sets import F1, FBeta, IoU

__all__ = [
    "AUC",
    "F1",
    "MRR",
    "NDCG",
    "AveragePrecision",
    "BoundaryError",
    "Enumerated",
    "FBeta",
    "Hamming",
    "IoU",
    "KnownOptimum",
    "Multiclass",
    "Oracle",
    "Precision",
    "Recall",
    "Regret",
    "Solution",
]
