"""A list of scored items with labels."""

import math
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from projgrad._core.dataclass import PyTreeDataclass
from projgrad._core.dtypes import to_ordered_bits
from projgrad.noise import Off
from projgrad.oracles._targets import check_binary_labels, check_shapes, read_binary_labels
from projgrad.solvers._base import is_selectable


class ListOracle(PyTreeDataclass):
    """The base class of oracles whose scores and labels have the same shape."""

    padding_target: ClassVar[int] = 1
    """The only label that is valid in both encodings, 0/1 and -1/+1."""

    def check(self, scores: Array, targets: Array) -> None:
        self._check_shapes(scores, targets)
        self._check_labels(targets)

    def _check_shapes(self, scores: Array, targets: Array) -> None:
        check_shapes(type(self).__name__, scores, targets, True, "a label for each score")

    def _check_labels(self, labels: Array) -> None:
        check_binary_labels(labels)


class RankingOracle(ListOracle):
    """The base class of oracles whose output is an order of the items."""

    # A list has so many close pairs that some always swap.
    default_noise: ClassVar[Off] = Off()

    def check(self, scores: Array, targets: Array) -> None:
        shape = scores.shape if isinstance(scores, Array) else ()
        if shape[-1:] == (1,) and math.prod(shape) > 1:
            raise ValueError(
                f"A ranking is along the last axis, so scores of shape {shape} are lists of one "
                "item. For a model with one output, pass scores[..., 0]."
            )
        super().check(scores, targets)

    def is_defined(self, scores: Array, target: Array) -> Array:
        return (is_selectable(scores) & (target.astype(scores.dtype) > 0)).any()


def argsort_descending(scores: Array) -> Array:
    """Return a stable argsort from the highest score to the lowest."""
    return lax.sort_key_val(-to_ordered_bits(scores), jnp.arange(scores.size, dtype=jnp.int32))[1]


def scatter_permutation(values: Array, destinations: Array) -> Array:
    slots = jnp.zeros_like(values).at[destinations]
    return slots.set(values, unique_indices=True, mode="promise_in_bounds")


class SortedList(NamedTuple):
    """The positives in descending order of score, then the negatives, then the padding."""

    scores: Array
    input_indices: Array
    positive_count: Array
    negative_count: Array
    has_valid_labels: Array

    @classmethod
    def from_scores(cls, scores: Array, labels: Array) -> SortedList:
        is_positive, has_valid_labels = read_binary_labels(labels, is_selectable(scores))
        order = argsort_descending(scores)
        is_positive = is_positive[order]
        counts = jnp.cumsum(is_positive, dtype=jnp.int32)
        negative_slots = counts[-1] + jnp.arange(scores.size, dtype=jnp.int32) - counts
        order = scatter_permutation(order, jnp.where(is_positive, counts - 1, negative_slots))
        negative_count = is_selectable(scores).sum(dtype=jnp.int32) - counts[-1]
        return cls(scores[order], order, counts[-1], negative_count, has_valid_labels)

    @property
    def indices(self) -> Array:
        return jnp.arange(self.scores.size, dtype=jnp.int32)

    @property
    def is_positive(self) -> Array:
        return self.indices < self.positive_count

    def get_negative_scores(self, index: Array) -> Array:
        """Return the scores at `index` among the negatives, or `-inf` beyond the last negative."""
        scores = self.scores.at[self.positive_count + index].get(mode="clip")
        return jnp.where(index < self.negative_count, scores, -jnp.inf)

    def unsort(self, values: Array) -> Array:
        return scatter_permutation(values, self.input_indices)
