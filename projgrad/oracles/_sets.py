"""Metrics of a predicted set of items: F-scores and intersection over union."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_tuple

from projgrad._core.control_flow import fori_loop
from projgrad._core.validation import is_concrete
from projgrad._kernels.argmax import find_argmax
from projgrad.noise import check_positive_scalar
from projgrad.oracles._lists import ListOracle, SortedList
from projgrad.oracles._protocol import Solution
from projgrad.oracles._targets import read_binary_labels
from projgrad.protocols import AutoEpsRule
from projgrad.solvers._base import is_selectable
from projgrad.solvers._batch import expand_like, read_mask, set_nan


@dataclass(frozen=True, eq=False, repr=False)
class SetOracle(ListOracle):
    """The prediction is `scores > 0`, and its score is the sum over its items.

    With `P` positives and the weights `(b, c)`, `loss = (b FN + FP) / (b P + c TP + FP)`.
    """

    axis: Any = field(default=None, kw_only=True)
    auto_eps_rule = AutoEpsRule(score_scale=4.0, eps=3.0, central=True, is_centered=False)

    def __post_init__(self) -> None:
        if self.axis is not None:
            axes = np.atleast_1d(self.axis)
            if axes.ndim != 1 or axes.dtype.kind != "i":
                raise ValueError(f"axis must be an integer or a tuple of them, got {self.axis!r}.")
            self._set_field("axis", tuple(axes.tolist()))

    @property
    def score_ndim(self) -> int:
        return 1 if self.axis is None else len(self.axis)

    def _get_weights(self) -> tuple[float, float]:
        return 1.0, 1.0

    def _get_axes(self, ndim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return normalize_axis_tuple(self.axis, ndim, "axis"), tuple(range(-len(self.axis), 0))

    def _move_axes_last(self, scores: Any, targets: Any, where: Any) -> tuple[Any, Any, Any]:
        """Transpose the inputs so that the axes of one set come last."""
        if self.axis is None:
            return scores, targets, where
        with jax.ensure_compile_time_eval():
            scores, targets = jnp.asarray(scores), jnp.asarray(targets)
            self._check_shapes(scores, targets)
            axes = self._get_axes(scores.ndim)
            if where is not None:
                where = jnp.moveaxis(
                    expand_like(read_mask(jnp.asarray(where), scores), scores), *axes
                )
            return jnp.moveaxis(scores, *axes), jnp.moveaxis(targets, *axes), where

    def _restore_axes(self, x: Array) -> Array:
        return x if self.axis is None else jnp.moveaxis(x, *self._get_axes(x.ndim)[::-1])

    def check(self, scores: Array, targets: Array) -> None:
        shape = scores.shape if isinstance(scores, Array) else ()
        if self.axis is None and shape[-1:] == (1,) and math.prod(shape) > 1:
            raise ValueError(
                f"{type(self).__name__} counts along the last axis, so each entry of scores "
                f"{shape} would be a set of its own. Pass axis=, such as axis=0 for [n, 1] or "
                "axis=(1, 2) for images [B, H, W, 1]."
            )
        super().check(scores, targets)

    def loss_scale(self, scores: Array, target: Array) -> Array:
        return 1 / self.truth(scores, target).sum().clip(1)

    def solve(self, scores: Array, target: Array, eps: Array) -> Solution:
        """Return the set with the highest `score + eps * loss`."""
        labels, has_valid_labels = read_binary_labels(target, is_selectable(scores))
        if is_concrete(eps) and eps == 0:
            subset = scores > 0
        else:
            subset = self._find_subset(scores.ravel(), target.ravel(), eps).reshape(scores.shape)
        masks = subset & labels, subset & ~labels, labels
        loss = self._compute_loss(*(mask.astype(scores.dtype).sum() for mask in masks))
        return Solution(subset.astype(scores.dtype), set_nan(loss, ~has_valid_labels))

    def truth(self, scores: Array, target: Array) -> Array:
        return read_binary_labels(target, is_selectable(scores))[0].astype(scores.dtype)

    def _compute_loss(self, true_positives: Array, false_positives: Array, count: Array) -> Array:
        b, c = self._get_weights()
        total = b * count + c * true_positives + false_positives
        return (b * (count - true_positives) + false_positives) / jnp.where(total > 0, total, 1)

    @jax.jit
    def _find_subset(self, scores: Array, target: Array, eps: Array) -> Array:
        # The best set is a prefix of the sorted positives and a prefix of the sorted negatives.
        # The objective is concave in the false positives for eps > 0, and otherwise in the true
        # positives. So bisect for the length of that prefix, for every length of the other.
        items, dtype = SortedList.from_scores(scores, target), scores.dtype
        positives = jnp.where(items.is_positive, items.scores, -jnp.inf)
        negatives = items.get_negative_scores(items.indices)
        enumerated = jnp.where(eps > 0, positives, negatives)
        bisected = jnp.where(eps > 0, negatives, positives)
        counts, bit_count = jnp.arange(scores.size + 1, dtype=dtype), scores.size.bit_length()
        positive_count, (b, c) = items.positive_count.astype(dtype), self._get_weights()

        def count_outcomes(lengths: Array) -> tuple[Array, Array]:
            pair = counts, lengths.astype(dtype)
            return jnp.where(eps > 0, *pair), jnp.where(eps > 0, *pair[::-1])

        def bisect(level: Array, lengths: Array) -> Array:
            middle = lengths + jnp.left_shift(1, bit_count - 1 - level)
            true_positives, false_positives = count_outcomes(middle)
            total = b * positive_count + c * true_positives + false_positives
            # The change in the loss from the last item of the prefix, without cancellation.
            numerator = jnp.where(eps > 0, counts, counts + b * positive_count) * (b + c)
            denominator = total * (total - jnp.where(eps > 0, 1.0, c))
            is_defined = denominator > 0
            change = jnp.where(is_defined, numerator / jnp.where(is_defined, denominator, 1), 1)
            score = bisected.at[middle - 1].get(mode="fill", fill_value=-float("inf"))
            return jnp.where(score + abs(eps) * change > 0, middle, lengths)

        lengths = jnp.zeros(counts.shape, jnp.int32)
        lengths = fori_loop(jnp.int32(0), jnp.int32(bit_count), bisect, lengths)
        true_positives, false_positives = count_outcomes(lengths)
        gains = eps * self._compute_loss(true_positives, false_positives, positive_count)
        gains = gains - _compute_prefix_costs(enumerated) - _compute_prefix_costs(bisected)[lengths]
        i = find_argmax(gains)
        stop = jnp.where(items.is_positive, true_positives[i], positive_count + false_positives[i])
        return items.unsort(items.indices.astype(dtype) < stop)


def _compute_prefix_costs(scores: Array) -> Array:
    """Return the highest sum of a prefix of the sorted `scores`, minus the sum of each prefix."""
    excluded = jnp.pad(lax.cumsum(jnp.maximum(scores, 0), reverse=True), (0, 1))
    return excluded + jnp.pad(jnp.maximum(-scores, 0).cumsum(), (1, 0))


class F1(SetOracle):
    """One minus the F1 score, `2 TP / (2 TP + FP + FN)`, of predicting `scores > 0`.

    Scores and binary labels have the same shape. A prediction's score is the sum over its items.
    With no positives, the empty prediction has loss 0. Each solve costs about one sort.

    Args:
        axis: The axes of `scores` that form one set, by default the last. The other axes are
            batch axes. `axis=0` on `[n, classes]` gives the terms of macro-F1, and `axis=(1, 2)`
            on `[B, H, W, C]` one loss for each image and channel.

    Raises:
        ValueError: If `axis` is None and the last axis has length 1.

    Examples:
        >>> key = jax.random.key(0)
        >>> pg.direct_loss([2.0, 1.0, 1.0, -1.0], [1, 0, 0, 0], pg.oracles.F1(), key=key)
        Array(0.5, dtype=float32)

    References:
        Joachims, A support vector method for multivariate performance measures, 2005.
    """


@dataclass(frozen=True, eq=False, repr=False)
class FBeta(SetOracle):
    """One minus the F-score `(1 + beta**2) TP / ((1 + beta**2) TP + beta**2 FN + FP)`.

    The prediction is `scores > 0`. Shapes and costs are those of `F1`.

    Args:
        beta: The weight of recall relative to precision.
        axis: As in `F1`.

    Raises:
        ValueError: If `beta` is not a concrete positive number.

    Examples:
        >>> oracle, key = pg.oracles.FBeta(2.0), jax.random.key(0)
        >>> pg.direct_loss([1.0, 1.0], [1, 0], oracle, key=key)
        Array(0.166..., dtype=float32)
    """

    beta: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive_scalar(self.beta, "FBeta's beta")
        if not is_concrete(self.beta):
            raise ValueError("FBeta's beta must be concrete.")
        self._set_field("beta", float(self.beta))

    def _get_weights(self) -> tuple[float, float]:
        return self.beta**2, 1.0


class IoU(SetOracle):
    """One minus intersection over union, `TP / (TP + FP + FN)`, of predicting `scores > 0`.

    Shapes and costs are those of `F1`.

    Args:
        axis: As in `F1`.

    Examples:
        >>> scores, mask = jnp.ones((1, 2, 2, 1)), jnp.eye(2).reshape(1, 2, 2, 1)
        >>> pg.direct_loss(scores, mask, pg.oracles.IoU(axis=(1, 2)), key=jax.random.key(0))
        Array([[0.5]], dtype=float32)
    """

    def _get_weights(self) -> tuple[float, float]:
        return 1.0, 0.0
