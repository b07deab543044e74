"""The base classes of penalties."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from projgrad._core.dtypes import get_working_dtype
from projgrad._core.pytrees import FlatTree, PyTree
from projgrad._core.validation import nan_if_negative
from projgrad._kernels.vectors import Vectors
from projgrad.sets._base import AbstractSet
from projgrad.sets._binding import Group
from projgrad.sets._custom import bind_set
from projgrad.sets._fields import NumericField, per_vector

_STEP_SIZE = NumericField(is_per_entry=False, non_negative=True, finite=True)


class AbstractPenalty(AbstractSet):
    """The base class of the built-in penalties.

    As a set, a penalty is its domain: `project` and `violation` see only its box, if it has one.
    """

    is_penalty = True

    def prox(self, x: PyTree, step_size: ArrayLike = 1.0) -> PyTree:
        """Return the `z` that minimizes `||z - x||**2 / 2 + step_size * penalty(z)`.

        Args:
            x: A floating-point array. `L1` and `ElasticNet` also take a pytree of them.
            step_size: A non-negative scalar, which may be traced.

        Returns:
            The minimizer, with the structure, shapes and dtypes of `x`. It is differentiable.

        Raises:
            ValueError: If `step_size` is not a non-negative scalar, or `x` does not fit.
        """
        step_size = _STEP_SIZE.read(step_size, "step_size")
        if jnp.ndim(step_size):
            raise ValueError(f"step_size must be a scalar, got shape {jnp.shape(step_size)}.")
        tree = FlatTree.from_tree(x)
        leaves: dict[int, Array] = {}
        for group in bind_set(self, tree, range(len(tree.leaves))):
            leaves |= group.index_leaves(group.run(_apply_prox, step_size))
        return tree.replace_leaves(leaves)

    def evaluate(self, x: PyTree) -> Array:
        """Return the value of the penalty, summed over `x`. A box does not count.

        Args:
            x: As in `prox`.

        Returns:
            A scalar, as float32 or wider.
        """
        tree = FlatTree.from_tree(x)
        return sum_penalties(bind_set(self, tree, range(len(tree.leaves))))

    @abc.abstractmethod
    def prox_vectors(self, x: Vectors, step_size: Array) -> Vectors: ...

    @abc.abstractmethod
    def evaluate_vectors(self, x: Vectors) -> Array: ...

    def project_vectors(self, x: Vectors) -> Vectors:
        return x


class Shrinkage(NamedTuple):
    """The decomposition `x = point + threshold * subgradient`."""

    point: Vectors
    subgradient: Vectors
    """A subgradient of the norm at `point`. It is valid even if the threshold is 0."""
    zero_fraction: Array
    """For each vector, the fraction of the norm's terms that are zero at `point`."""


class NormPenalty(AbstractPenalty):
    """`strength` times a norm or a seminorm of each vector."""

    requires_single_array = True

    strength: Any = per_vector(non_negative=True, finite=True)

    @abc.abstractmethod
    def shrink_vectors(self, x: Vectors, threshold: Array) -> Shrinkage:
        """Apply the proximal operator of `threshold` times the norm."""

    @abc.abstractmethod
    def compute_norms(self, x: Vectors) -> Array:
        """Return the norm of each vector."""

    def prox_vectors(self, x: Vectors, step_size: Array) -> Vectors:
        return self.shrink_vectors(x, step_size * self.strength).point

    def evaluate_vectors(self, x: Vectors) -> Array:
        return (self.strength * self.compute_norms(x)).sum()


def soft_threshold(x: Array, threshold: Array) -> Array:
    return x - jnp.where(abs(x) < threshold, x, jnp.copysign(threshold, x))


def _apply_prox(penalty: AbstractPenalty, x: Vectors, step_size: Array) -> list[Array]:
    z = penalty.prox_vectors(x, nan_if_negative(step_size.astype(x.dtype)))
    return z.round_to_stored_between(*penalty.get_rounding_bounds(z)).cast_to_stored()


def _evaluate(penalty: AbstractPenalty, x: Vectors) -> Array:
    return penalty.evaluate_vectors(x)


def sum_penalties(groups: Sequence[Group]) -> Array:
    values = [group.run(_evaluate) for group in groups if group.set.is_penalty]
    dtype = get_working_dtype(value.dtype for value in values)
    return sum((value.astype(dtype) for value in values), jnp.zeros((), dtype))
