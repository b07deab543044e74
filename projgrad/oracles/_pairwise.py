"""Ranking metrics for binary labels, with a pairwise score for a ranking."""

import abc
import functools
from dataclasses import dataclass
from numbers import Real

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from projgrad._core.control_flow import cond, max_over_vmap
from projgrad._core.validation import is_concrete
from projgrad.oracles._interleaving import (
    interleave_by_bisection,
    interleave_by_dynamic_program,
    interleave_by_score,
    run_on_positives,
)
from projgrad.oracles._lists import RankingOracle, SortedList
from projgrad.oracles._protocol import Solution
from projgrad.oracles._targets import read_binary_labels
from projgrad.protocols import AutoEpsRule
from projgrad.solvers._base import is_selectable
from projgrad.solvers._batch import set_nan

_MAX_QUADRATIC_SIZE = 2**15


class _PairwiseOracle(RankingOracle, abc.ABC):
    """A ranking's score is the mean over positive-negative pairs of the upper minus the lower.

    The loss is the sum of `_compute_item_loss` over the positives, divided by the sum of their
    ideal gains. `i` numbers the positives in descending order of score, from 1.
    """

    auto_eps_rule = AutoEpsRule(score_scale=1.0, eps=1.0)

    @abc.abstractmethod
    def _compute_ideal_gain(self, i: Array) -> Array:
        """Return the gain of positive `i` with no negative above it."""

    @abc.abstractmethod
    def _compute_item_loss(self, i: Array, negatives_above: Array, negative_count: Array) -> Array:
        """Return the ideal gain of positive `i` minus its gain with `negatives_above`."""

    @abc.abstractmethod
    def _compute_marginal_loss(self, i: Array, rank: Array, negative_count: Array) -> Array:
        """Return the loss of positive `i` at `rank` minus that at `rank - 1`, accurately."""

    def loss_scale(self, scores: Array, target: Array) -> Array:
        # At `eps = 5 P / n`, the margin of a well-ranked positive is about one spread. From a
        # random ranking, `eps = 1 / P` is needed to move about every other positive by one rank.
        masks = read_binary_labels(target, is_selectable(scores))[0], is_selectable(scores)
        positive_count, count = (mask.astype(scores.dtype).sum().clip(1) for mask in masks)
        return jnp.minimum(count / (5 * positive_count), positive_count)

    def solve(self, scores: Array, target: Array, eps: Array) -> Solution:
        """Return the ranking with the highest `score + eps * loss`."""
        sign = int(np.sign(eps)) if is_concrete(eps) else None
        if sign == -1 and scores.size > _MAX_QUADRATIC_SIZE:
            raise ValueError(
                f"{type(self).__name__.removeprefix('Binary')} is quadratic for negative eps and "
                f"for central=True, so it takes lists of at most {_MAX_QUADRATIC_SIZE:,} items, got"
                f" {scores.size:,}. Use a positive eps without central, or split the list."
            )
        return self._solve(scores, target, eps, sign)

    def truth(self, scores: Array, target: Array) -> Array:
        labels, _ = read_binary_labels(target, is_selectable(scores))
        upper, lower = (x.astype(scores.dtype) for x in (labels, is_selectable(scores) & ~labels))
        pair_weight = 1 / jnp.maximum(upper.sum() * lower.sum(), 1)
        return (upper * lower.sum() - lower * upper.sum()) * pair_weight

    @functools.partial(jax.jit, static_argnums=4)
    def _solve(self, scores: Array, target: Array, eps: Array, sign: int | None) -> Solution:
        items, dtype = SortedList.from_scores(scores, target), scores.dtype
        ordinals, is_too_long = (items.indices + 1).astype(dtype), scores.size > _MAX_QUADRATIC_SIZE
        negative_count = items.negative_count.astype(dtype)
        pair_weight = 1 / jnp.maximum(items.positive_count.astype(dtype) * negative_count, 1)
        ideal = jnp.where(items.is_positive, self._compute_ideal_gain(ordinals), 0).sum().clip(1)
        swap_cost = jnp.minimum(2 * ideal * pair_weight / abs(eps), jnp.finfo(dtype).max)

        def search(sign: int, positives: Array) -> Array:
            """Count the negatives above each positive, with ties and without them."""
            if sign == 0 or (sign < 0 and is_too_long):
                sides = "right", "left"
                return jnp.stack([interleave_by_score(items, positives, side) for side in sides])
            method = interleave_by_bisection if sign > 0 else interleave_by_dynamic_program
            return jnp.stack([method(items, self._compute_marginal_loss, swap_cost, positives)] * 2)

        def run_search(sign: int) -> Array:
            return run_on_positives(items, functools.partial(search, sign))

        if sign is None:
            # `vmap` over eps would run every branch of a switch. These run only if needed.
            counts = zeros = jnp.zeros((2, scores.size), jnp.int32)
            for case in (-1, 0, 1):
                is_case, search_case = jnp.sign(eps) == case, functools.partial(run_search, case)
                result = cond(max_over_vmap(is_case), search_case, lambda: zeros)
                counts = jnp.where(is_case, result, counts)
        else:
            counts = run_search(sign)
        item_losses = self._compute_item_loss(ordinals, counts[0].astype(dtype), negative_count)
        loss = jnp.where(items.is_positive, item_losses, 0).sum() / ideal
        features = _compute_features(items, counts, pair_weight)
        is_valid = items.has_valid_labels & ((eps >= 0) | (not is_too_long))
        return Solution(set_nan(features, ~is_valid), set_nan(loss, ~is_valid))


def _compute_features(items: SortedList, counts: Array, pair_weight: Array) -> Array:
    """For each item, count the other class's items below it minus those above, without ties."""
    slots = jnp.where(items.is_positive[None], items.positive_count + counts, items.scores.size)
    twice_above = jnp.zeros_like(items.indices).at[slots].add(1, mode="drop").cumsum()
    positive_margins = items.negative_count - counts[0] - counts[1]
    margins = jnp.where(items.is_positive, positive_margins, items.positive_count - twice_above)
    features = margins.astype(pair_weight.dtype) * pair_weight
    return items.unsort(jnp.where(is_selectable(items.scores), features, 0))


class AveragePrecision(_PairwiseOracle):
    """One minus average precision: the mean over the positives of the precision at their ranks.

    Scores and binary labels are `[..., n]`. A tie counts against the positive. A list with only
    one class has loss 0.

    Positive eps costs about one sort. Negative eps and `central=True` take time and memory
    proportional to `n` times the number of positives.

    Raises:
        ValueError: If eps is negative and `n` exceeds 32,768. A traced eps then gives NaN.

    Examples:
        >>> pg.direct_loss([0.9, 0.8, 0.1], [0, 1, 0], pg.oracles.AveragePrecision())
        Array(0.5, dtype=float32)

    References:
        Song, Schwing, Zemel and Urtasun, Training deep neural networks via direct loss
        minimization, 2016.

        Mohapatra et al., Efficient optimization for rank-based loss functions, 2018.
    """

    def _compute_ideal_gain(self, i: Array) -> Array:
        return jnp.ones_like(i)

    def _compute_item_loss(self, i: Array, negatives_above: Array, negative_count: Array) -> Array:
        return negatives_above / (i + negatives_above)

    def _compute_marginal_loss(self, i: Array, rank: Array, negative_count: Array) -> Array:
        return i / (rank * (rank - 1))


class BinaryNDCG(_PairwiseOracle):
    """The part of `NDCG` for binary labels and an explicit eps."""

    def _compute_ideal_gain(self, i: Array) -> Array:
        return 1 / jnp.log2(1 + i)

    def _compute_item_loss(self, i: Array, negatives_above: Array, negative_count: Array) -> Array:
        log_ratio = jnp.log1p(negatives_above / (1 + i))
        return self._compute_ideal_gain(i) * log_ratio / jnp.log(1 + i + negatives_above)

    def _compute_marginal_loss(self, i: Array, rank: Array, negative_count: Array) -> Array:
        return self._compute_item_loss(rank - 1, jnp.ones_like(rank), negative_count)


class MRR(_PairwiseOracle):
    """One minus the reciprocal rank of the first positive. Its mean over lists is `1 - MRR`.

    Shapes, ties and limits are those of `AveragePrecision`.

    Examples:
        >>> pg.direct_loss([0.9, 0.8, 0.1], [0, 1, 1], pg.oracles.MRR())
        Array(0.5, dtype=float32)
    """

    def _compute_ideal_gain(self, i: Array) -> Array:
        return (i == 1).astype(i.dtype)

    def _compute_item_loss(self, i: Array, negatives_above: Array, negative_count: Array) -> Array:
        return jnp.where(i == 1, negatives_above / (1 + negatives_above), 0)

    def _compute_marginal_loss(self, i: Array, rank: Array, negative_count: Array) -> Array:
        return jnp.where(i == 1, 1 / (rank * (rank - 1)), 0)


@dataclass(frozen=True, eq=False, repr=False)
class AUC(_PairwiseOracle):
    """One minus the area under the ROC curve: the fraction of pairs with the negative on top.

    Shapes, ties and limits are those of `AveragePrecision`.

    Args:
        max_fpr: The largest false positive rate that counts. The partial area is standardized as
            in scikit-learn, so that a random ranking scores 0.5.

    Raises:
        ValueError: If `max_fpr` is not in `(0, 1]`.

    Examples:
        >>> pg.direct_loss([0.9, 0.8, 0.1], [0, 1, 0], pg.oracles.AUC())
        Array(0.5, dtype=float32)

    References:
        McClish, Analyzing a portion of the ROC curve, 1989.
    """

    max_fpr: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.max_fpr, Real) and 0 < self.max_fpr <= 1):
            raise ValueError(f"AUC's max_fpr must be a number in (0, 1], got {self.max_fpr!r}.")
        self._set_field("max_fpr", float(self.max_fpr))

    def loss_scale(self, scores: Array, target: Array) -> Array:
        return jnp.asarray(0.5 / (self.max_fpr * (2 - self.max_fpr)), scores.dtype)

    def _compute_ideal_gain(self, i: Array) -> Array:
        return jnp.ones_like(i)

    def _compute_item_loss(self, i: Array, negatives_above: Array, negative_count: Array) -> Array:
        cutoff = self.max_fpr * negative_count.clip(1)
        return jnp.minimum(negatives_above, cutoff) / cutoff / (2 - self.max_fpr)

    def _compute_marginal_loss(self, i: Array, rank: Array, negative_count: Array) -> Array:
        cutoff = self.max_fpr * negative_count.clip(1)
        return jnp.clip(cutoff - (rank - i - 1), 0, 1) / cutoff / (2 - self.max_fpr)
