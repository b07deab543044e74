"""Ranking metrics of the form `sum(gains * discounts[ranks])`, which one sort maximizes."""

import abc
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from projgrad._core.control_flow import cond, max_over_vmap
from projgrad._core.dtypes import to_ordered_bits
from projgrad._core.validation import is_concrete
from projgrad.oracles._lists import RankingOracle, argsort_descending, scatter_permutation
from projgrad.oracles._pairwise import BinaryNDCG
from projgrad.oracles._protocol import Solution
from projgrad.oracles._targets import check_binary_labels, read_binary_labels
from projgrad.protocols import AutoEpsRule
from projgrad.solvers._base import is_selectable, read_count
from projgrad.solvers._batch import set_nan


class _DiscountedOracle(RankingOracle, abc.ABC):
    """A ranking's score is `sum(scores * discounts[ranks])`. A tie counts against the higher gain.

    The metric is linear in the same discounts, so `eps * loss` is a shift of the scores.
    """

    topn: Any
    auto_eps_rule = AutoEpsRule(score_scale=1.0, eps=2.0, central=True)

    def __post_init__(self) -> None:
        self._set_field("topn", read_count(self.topn, f"{type(self).__name__}'s topn", 1))

    @abc.abstractmethod
    def _compute_gains(self, scores: Array, target: Array) -> tuple[Array, Array]:
        """Return the normalized gain of each item, and the loss of the ideal ranking."""

    def _compute_discounts(self, scores: Array) -> Array:
        return jnp.asarray(jnp.arange(scores.size) < self.topn, scores.dtype)

    def _rank_items(self, scores: Array, keys: Array, gains: Array) -> tuple[Array, Array]:
        """Return the features and the gain at each rank, in descending order of `keys`."""
        indices = jnp.arange(scores.size, dtype=jnp.int32)
        _, gains, order = lax.sort((-to_ordered_bits(keys), gains, indices), num_keys=2)
        features = scatter_permutation(self._compute_discounts(scores), order)
        return jnp.where(is_selectable(scores), features, 0), gains

    def loss_scale(self, scores: Array, target: Array) -> Array:
        return self._compute_gains(scores, target)[0].max()

    def solve(self, scores: Array, target: Array, eps: Array) -> Solution:
        """Return the ranking with the highest `score + eps * loss`."""
        return self._solve_by_sorting(scores, target, eps)

    @jax.jit
    def _solve_by_sorting(self, scores: Array, target: Array, eps: Array) -> Solution:
        gains, ideal_loss = self._compute_gains(scores, target)
        features, ranked_gains = self._rank_items(scores, scores - eps * gains, gains)
        # A difference at each rank is exactly 0 for the ideal ranking.
        shortfalls = gains[argsort_descending(gains)] - ranked_gains
        return Solution(features, ideal_loss + (self._compute_discounts(scores) * shortfalls).sum())

    def truth(self, scores: Array, target: Array) -> Array:
        """Return the features of the ideal ranking. The higher score wins a tie."""
        gains, _ = self._compute_gains(scores, target)
        return self._rank_items(scores, jnp.where(is_selectable(scores), gains, scores), -scores)[0]


def _read_positives(scores: Array, target: Array) -> Array:
    is_positive, has_valid_labels = read_binary_labels(target, is_selectable(scores))
    return set_nan(is_positive.astype(scores.dtype), ~has_valid_labels)


@dataclass(frozen=True, eq=False, repr=False)
class Recall(_DiscountedOracle):
    """One minus recall at `topn`: the fraction of the positives that are ranked in the top `topn`.

    Scores and binary labels are `[..., n]`. A tie counts against the positive. A list with no
    positive has loss 0. Each solve costs about one sort.

    Args:
        topn: The number of items retrieved.

    Raises:
        ValueError: If `topn` is not a positive integer.

    Examples:
        >>> pg.direct_loss([0.9, 0.8, 0.1], [0, 1, 1], pg.oracles.Recall(2))
        Array(0.5, dtype=float32)
    """

    topn: int

    def _compute_gains(self, scores: Array, target: Array) -> tuple[Array, Array]:
        positives = _read_positives(scores, target)
        count = positives.sum().clip(1)
        return positives / count, (count - self.topn).clip(0) / count


@dataclass(frozen=True, eq=False, repr=False)
class Precision(_DiscountedOracle):
    """One minus precision at `topn`: the fraction of the top `topn` items that are positive.

    A list with fewer than `topn` valid items is divided by their number, as in Rax. Shapes and
    ties are as in `Recall`, and a list with no positive has loss 0.

    Args:
        topn: The number of items retrieved.

    Raises:
        ValueError: If `topn` is not a positive integer.

    Examples:
        >>> pg.direct_loss([0.9, 0.8, 0.1], [0, 1, 0], pg.oracles.Precision(2))
        Array(0.5, dtype=float32)
    """

    topn: int

    def _compute_gains(self, scores: Array, target: Array) -> tuple[Array, Array]:
        positives = _read_positives(scores, target)
        count = is_selectable(scores).astype(scores.dtype).sum().clip(1, self.topn)
        return positives / count, positives.max() * (count - positives.sum()).clip(0) / count


@dataclass(frozen=True, eq=False, repr=False)
class NDCG(_DiscountedOracle):
    """One minus normalized discounted cumulative gain, with graded labels.

    `DCG = sum((2**labels - 1) / log2(1 + ranks))` over the top `topn` ranks, and NDCG divides it
    by that of the ideal ranking. Scores and non-negative labels are `[..., n]`. A tie counts
    against the higher label. A list with no positive label has loss 0.

    The score of a ranking is `sum(scores / log2(1 + ranks))`, and each solve costs about one sort.
    There is one exception: with an explicit eps and `topn=None`, a list whose labels are all
    binary has the pairwise score and the limits of `AveragePrecision`.

    Args:
        topn: The number of ranks that count. None means all.

    Raises:
        ValueError: If `topn` is not a positive integer, or a label is negative or not finite.

    Examples:
        >>> pg.direct_loss([0.9, 0.8, 0.1], [1, 2, 0], pg.oracles.NDCG(topn=1))
        Array(0.666..., dtype=float32)

    References:
        Järvelin and Kekäläinen, Cumulated gain-based evaluation of IR techniques, 2002.
    """

    topn: int | None = None

    def __post_init__(self) -> None:
        if self.topn is not None:
            super().__post_init__()

    def _check_labels(self, labels: Array) -> None:
        if not is_concrete(labels):
            return
        values = np.asarray(labels, np.float64)
        if not (is_graded := ((values >= 0) & (values < np.inf)).all(-1)).all():
            check_binary_labels(values[~is_graded], "labels are not negative, or are all -1/+1")

    def _compute_discounts(self, scores: Array) -> Array:
        ranks = jnp.arange(1, scores.size + 1, dtype=scores.dtype)
        return jnp.where(ranks <= (self.topn or scores.size), 1 / jnp.log2(1 + ranks), 0)

    def _compute_gains(self, scores: Array, target: Array) -> tuple[Array, Array]:
        labels = jnp.where(is_selectable(scores), target.astype(scores.dtype), 0)
        _, is_binary = read_binary_labels(target, is_selectable(scores))
        is_valid = is_binary | ((labels >= 0) & (labels < jnp.inf)).all()
        labels = labels.clip(0)  # Gains are relative to `2**max(labels)`, which may overflow.
        gains = jnp.exp2(labels - labels.max()) * -jnp.expm1(-np.log(2).item() * labels)
        ideal = (gains[argsort_descending(gains)] * self._compute_discounts(scores)).sum()
        return set_nan(gains / jnp.where(ideal > 0, ideal, 1), ~is_valid), 0 * ideal

    @property
    def auto_eps_rule(self) -> AutoEpsRule:  # type: ignore[override]
        return super().auto_eps_rule._replace(oracle=NDCG(self.topn or 2**31 - 1))

    def solve(self, scores: Array, target: Array, eps: Array) -> Solution:
        """Return the ranking with the highest `score + eps * loss`."""
        if self.topn is not None:
            return super().solve(scores, target, eps)
        pairwise = BinaryNDCG().solve(scores, target.astype(scores.dtype) > 0, eps)
        return self._replace_if_graded(pairwise, scores, target, eps)

    @jax.jit
    def _replace_if_graded(self, pairwise: Any, scores: Array, target: Array, eps: Array) -> Any:
        _, is_binary = read_binary_labels(target, is_selectable(scores))

        def select_solution() -> Solution:
            graded = self._solve_by_sorting(scores, target, eps)
            return jax.tree.map(lambda a, b: jnp.where(is_binary, a, b), pairwise, graded)

        if target.dtype == bool:
            return pairwise
        return cond(max_over_vmap(~is_binary), select_solution, lambda: pairwise)

    def truth(self, scores: Array, target: Array) -> Array:
        """Return the features of the ideal ranking."""
        is_pairwise = read_binary_labels(target, is_selectable(scores))[1] & (self.topn is None)
        pairwise = BinaryNDCG().truth(scores, target)
        return jnp.where(is_pairwise, pairwise, super().truth(scores, target))
