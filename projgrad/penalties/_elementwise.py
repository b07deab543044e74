"""Penalties that are a sum over entries, with an optional box."""

import abc
from collections.abc import Sequence
from dataclasses import KW_ONLY, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from projgrad._core.dataclass import dynamic_field
from projgrad._core.pytrees import FlatTree, PyTree
from projgrad._core.validation import is_concrete, nan_if_negative
from projgrad._kernels.vectors import Vectors
from projgrad.penalties._base import AbstractPenalty, soft_threshold
from projgrad.sets._base import AxisFreeSet
from projgrad.sets._binding import Group
from projgrad.sets._fields import per_entry


class ElementwisePenalty(AxisFreeSet, AbstractPenalty):
    """`sum(l1 * abs(x) + l2 * x**2 / 2)`, for `x` in `box`."""

    is_separable = True

    strength: PyTree = per_entry(non_negative=True, finite=True)
    _: KW_ONLY
    box: Any = dynamic_field(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(map(np.iscomplexobj, jax.tree.leaves(self.strength))):
            raise ValueError(f"{self.name}'s strength must be real, got {self.strength!r}.")
        is_box = getattr(self.box, "is_separable", False) and not self.box.is_penalty
        if self.box is not None and (not is_box or isinstance(self.box, type)):
            raise ValueError(
                f"{self.name}'s box must be a Box(...), NonNegative() or LinfBall(...), got "
                f"{self.box!r}."
            )

    @abc.abstractmethod
    def get_weights(self) -> tuple[Vectors, Vectors | None]:
        """Return `l1` and `l2`."""

    def bind(self, tree: FlatTree, indices: Sequence[int]) -> list[Group]:
        groups = super().bind(tree, indices)
        if self.box is None:
            return groups
        pairs = zip(groups, self.box.bind(tree, indices), strict=True)
        return [replace(group, set=group.set._replace(box=box.set)) for group, box in pairs]

    def prox_vectors(self, x: Vectors, step_size: Array) -> Vectors:
        l1, l2 = self.get_weights()
        z = x.map(soft_threshold, l1 * step_size)
        return self.project_vectors(z if l2 is None else z / (l2 * step_size + 1))

    def evaluate_vectors(self, x: Vectors) -> Array:
        l1, l2 = self.get_weights()
        terms = x * x.map(jnp.sign) * l1  # Unlike that of `abs`, its derivative at 0 is 0.
        return (terms if l2 is None else terms + x * x * l2 / 2).sum()

    def project_vectors(self, x: Vectors) -> Vectors:
        return x if self.box is None else self.box.project_vectors(x)

    def get_rounding_bounds(self, z: Vectors, previous: Vectors | None = None) -> tuple[Any, Any]:
        return (-np.inf, np.inf) if self.box is None else self.box.get_rounding_bounds(z)


class L1(ElementwisePenalty):
    """The lasso penalty, `sum(strength * abs(x))`. It sets entries to exactly zero.

    Args:
        strength: A non-negative number, an array that broadcasts to each leaf, or a tree with the
            input's paths.
        box: A `Box`, `NonNegative` or `LinfBall` that also constrains `x`.

    Raises:
        ValueError: If a concrete `strength` is negative or infinite, or `box` is another set.

    Examples:
        >>> print(L1(1.0).prox(jnp.array([3.0, -2.0, 0.5]), 1.0))
        [ 2. -1.  0.]
        >>> print(L1(1.0, box=pg.sets.NonNegative()).prox(jnp.array([3.0, -2.0, 0.5]), 1.0))
        [2. 0. 0.]

    References:
        Tibshirani, Regression shrinkage and selection via the lasso, 1996.
    """

    def get_weights(self) -> tuple[Vectors, None]:
        return self.strength, None


class ElasticNet(ElementwisePenalty):
    """`sum(strength * (l1_ratio * abs(x) + (1 - l1_ratio) * x**2 / 2))`, as in scikit-learn.

    Args:
        strength: As in `L1`.
        l1_ratio: The weight of the L1 term, from 0 to 1, in any form that `strength` can have.
        box: As in `L1`.

    Raises:
        ValueError: As `L1` does, or if a concrete `l1_ratio` is outside `[0, 1]`.

    Examples:
        >>> print(ElasticNet(2.0, l1_ratio=0.5).prox(jnp.array([3.0, 0.5]), 1.0))
        [1. 0.]

    References:
        Zou and Hastie, Regularization and variable selection via the elastic net, 2005.
    """

    l1_ratio: PyTree = per_entry(0.5, non_negative=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(
            is_concrete(r) and np.any(np.asarray(r) > 1) for r in jax.tree.leaves(self.l1_ratio)
        ):
            raise ValueError(f"ElasticNet's l1_ratio must be at most 1, got {self.l1_ratio}.")

    def get_weights(self) -> tuple[Vectors, Vectors]:
        l2_ratio = self.l1_ratio.map(lambda ratio: nan_if_negative(1 - ratio))
        return self.strength * self.l1_ratio, self.strength * l2_ratio
