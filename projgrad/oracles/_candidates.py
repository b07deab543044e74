"""Oracles whose outputs are few enough to enumerate."""

import abc
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from projgrad._core.dataclass import PyTreeDataclass, dynamic_field
from projgrad._core.validation import is_concrete
from projgrad._kernels.argmax import find_argmax, find_argmaxes
from projgrad.oracles._protocol import Solution
from projgrad.oracles._targets import check_class_labels, check_shapes, read_class_labels
from projgrad.solvers import Argmax
from projgrad.solvers._base import is_selectable
from projgrad.solvers._batch import set_nan


def compute_mean_excess_loss(scores: Array, losses: Array) -> Array:
    """Return the mean of `losses - min(losses)` over the selectable candidates, without zeros."""
    mask, losses = is_selectable(scores), losses.astype(scores.dtype)
    excess = jnp.where(mask, losses - jnp.where(mask, losses, jnp.inf).min(), 0)
    return excess.sum() / (excess > 0).astype(excess.dtype).sum().clip(1)


class CandidateOracle(PyTreeDataclass, abc.ABC):
    """The prediction is the highest of the scores `[K]`. The first index wins a tie."""

    @abc.abstractmethod
    def candidate_losses(self, scores: Array, target: Array) -> Array:
        """Return the task loss of each candidate of one example."""

    def solve(self, scores: Array, target: Array, eps: Array) -> Solution:
        """Return the candidate with the highest `score + eps * loss`."""
        losses = self.candidate_losses(scores, target)
        augmented = scores
        if not (is_concrete(eps) and eps == 0):
            # Subtract the maximum first: large scores would absorb a small eps.
            offset = jnp.maximum(scores.max(), jnp.finfo(scores.dtype).min)
            augmented = scores - offset + jnp.where(eps == 0, 0, eps * losses)
        index = find_argmax(jnp.where(is_selectable(scores), augmented, scores))
        return Solution(jax.nn.one_hot(index, scores.size, dtype=scores.dtype), losses[index])

    def _average_solutions(self, scores: Array, target: Array, samples: Array, steps: list) -> list:
        """Return the mean indicator over `samples` for each eps in `steps`, in one pass."""
        losses = jnp.where(is_selectable(scores), self.candidate_losses(scores, target), 0)
        shifts = [jnp.where(eps == 0, 0, eps * losses) for eps in steps]
        indices = jax.vmap(lambda x: find_argmaxes([x + shift for shift in shifts]))(samples)
        return [jax.nn.one_hot(i, scores.size, dtype=scores.dtype).mean(0) for i in indices]

    def truth(self, scores: Array, target: Array) -> Array:
        """Return the selectable candidate with the lowest loss. The highest score wins a tie."""
        losses = jnp.where(is_selectable(scores), self.candidate_losses(scores, target), jnp.inf)
        return Argmax().best(jnp.where(losses == losses.min(), scores, -jnp.inf))


class Enumerated(CandidateOracle):
    """A list of candidate outputs with given losses: `loss = targets[argmax(scores)]`.

    Scores and targets are `[..., K]`. The scores may be any function of the input, the candidate
    and the parameters.

    Examples:
        >>> pg.direct_loss([1.0, 0.0], [0.25, 0.0], pg.oracles.Enumerated())
        Array(0.25, dtype=float32)
    """

    def check(self, scores: Array, targets: Array) -> None:
        check_shapes("Enumerated", scores, targets, True, "the loss of each candidate")

    def candidate_losses(self, scores: Array, target: Array) -> Array:
        return target.astype(scores.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Multiclass(CandidateOracle):
    """Classification: `loss = cost[label, argmax(scores)]`.

    The scores are `[..., K]` and the targets are integer labels `[...]`.

    Args:
        cost: `[K, K]`, indexed as `cost[true, predicted]`. By default every error costs 1.

    Raises:
        ValueError: If `cost` is not a finite square matrix, or a label is out of range.

    Examples:
        >>> pg.direct_loss([[2.0, 1.0], [2.0, 1.0]], [0, 1], pg.oracles.Multiclass())
        Array([0., 1.], dtype=float32)
    """

    cost: Any = dynamic_field(None)

    def __post_init__(self) -> None:
        if self.cost is None:
            return
        cost = np.asarray(self.cost) if is_concrete(self.cost) else jnp.asarray(self.cost)
        if cost.ndim != 2 or cost.shape[0] != cost.shape[1]:
            raise ValueError(f"Multiclass's cost must be a square matrix, got shape {cost.shape}.")
        if is_concrete(cost) and not np.isfinite(np.asarray(cost)).all():
            raise ValueError("Multiclass's cost must be finite. To forbid a class, use `where`.")
        self._set_field("cost", cost)

    def check(self, scores: Array, targets: Array) -> None:
        check_shapes("Multiclass", scores, targets, False, "integer labels, not one-hot")
        check_class_labels(targets, count := scores.shape[-1])
        if self.cost is not None and len(cost := self.cost) != count:
            raise ValueError(f"Multiclass has {cost.shape=}, but there are {count} classes.")

    def loss_scale(self, scores: Array, target: Array) -> Array:
        if self.cost is None:
            return jnp.ones((), scores.dtype)
        # One scale for all labels keeps their relative weights.
        cost = jnp.asarray(self.cost).astype(scores.dtype)
        return compute_mean_excess_loss(jnp.zeros_like(cost), cost - cost.min(1, keepdims=True))

    def truth(self, scores: Array, target: Array) -> Array:
        """Return the one-hot label if it is selectable, and otherwise the lowest-cost class."""
        label, _ = read_class_labels(target, scores.size)
        one_hot = jax.nn.one_hot(label, scores.size, dtype=scores.dtype)
        return jnp.where(is_selectable(scores[label]), one_hot, super().truth(scores, target))

    def candidate_losses(self, scores: Array, target: Array) -> Array:
        label, in_range = read_class_labels(target, scores.size)
        classes = jnp.arange(scores.size, dtype=jnp.int32)
        losses = classes != label if self.cost is None else jnp.asarray(self.cost)[label]
        return set_nan(losses.astype(scores.dtype), ~in_range)
