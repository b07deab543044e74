"""The intersection of a box and a hyperplane."""

import abc
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from projgrad._core.dtypes import get_epsilon, get_working_dtype
from projgrad._core.pytrees import PyTree
from projgrad._core.rounding import DOWN, UP, clip
from projgrad._core.validation import is_concrete
from projgrad._kernels.box_section import Section, project_section
from projgrad._kernels.vectors import Vectors
from projgrad.sets._base import AbstractSet
from projgrad.sets._binding import Group
from projgrad.sets._boxes import Box
from projgrad.sets._fields import get_leaf_values, per_entry, per_vector


class _SectionSet(AbstractSet):
    @abc.abstractmethod
    def get_section(self) -> Section: ...

    def check_input(self, group: Group) -> None:
        if not is_concrete(self):
            return
        *fields, total = self.get_section()
        parts = (get_leaf_values(field, group.tree, group.indices, self.name) for field in fields)
        min_sum: Any = 0.0
        max_sum: Any = 0.0
        for x, *values in zip(group.arrays, *parts, strict=True):
            lower, upper, weights = (np.asarray(value, np.float64) for value in values)
            low, high = (np.where(weights == 0, 0, bound) * weights for bound in (lower, upper))
            min_sum += np.broadcast_to(np.minimum(low, high), x.shape).sum(group.axes)
            max_sum += np.broadcast_to(np.maximum(low, high), x.shape).sum(group.axes)
        total = np.asarray(total, np.float64)
        total = total.squeeze(group.axes) if total.ndim == x.ndim else total
        tolerance = 4 * get_epsilon(get_working_dtype(x.dtype for x in group.arrays)) * abs(total)
        if np.any((total < min_sum - tolerance) | (total > max_sum + tolerance)):
            raise ValueError(
                f"{self!r} is empty for {group.name}, of shape {group.arrays[0].shape}: within "
                "its bounds the sum cannot reach the total."
            )

    def project_vectors(self, x: Vectors) -> Vectors:
        return project_section(x, self.get_section())

    def get_rounding_bounds(self, z: Vectors, previous: Vectors | None = None) -> tuple[Any, Any]:
        return self.get_section()[:2]

    def compute_violation(self, x: Vectors) -> Array:
        lower, upper, weights, total = self.get_section()
        bound_violation = abs(x - x.map(clip, lower, upper)).max()
        return jnp.maximum(bound_violation, abs((x * weights).sum() - total))


class BoxSection(_SectionSet):
    """The points with `lower <= x <= upper` and `sum(weights * x) == total`.

    The projection is `clip(x - t * weights, lower, upper)` for one multiplier `t`.

    Args:
        lower: A number, an array that broadcasts to each leaf, or a tree with the input's paths.
        upper: Likewise.
        weights: Likewise. They may have either sign or be 0.
        total: A number, or an array with one for each vector.
        axis: The axes of one vector. By default the whole input is one vector.
        per: The other axes, as an alternative to `axis`.

    Raises:
        ValueError: If the concrete set is empty.

    Examples:
        >>> BoxSection(0.0, 1.0, [1.0, 2.0], 1.0).project(jnp.array([0.0, 2.0]))
        Array([0. , 0.5], dtype=float32)
    """

    lower: PyTree = per_entry(rounding=UP)
    upper: PyTree = per_entry(rounding=DOWN)
    weights: PyTree = per_entry(finite=True)
    total: ArrayLike = per_vector(finite=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        Box(self.lower, self.upper)  # Validates the bounds.

    def get_section(self) -> Section:
        return Section(self.lower, self.upper, self.weights, self.total)


class CappedSimplex(_SectionSet):
    """The vectors with `0 <= x <= cap` and `sum(x) == total`.

    Args:
        cap: A number, an array that broadcasts to each leaf, or a tree with the input's paths.
        total: A non-negative number, or an array with one for each vector.
        axis: The axes of one vector. By default the whole input is one vector.
        per: The other axes, as an alternative to `axis`.

    Raises:
        ValueError: If the concrete set is empty.

    Examples:
        >>> CappedSimplex(0.5).project(jnp.array([2.0, 0.0, 0.0]))
        Array([0.5 , 0.25, 0.25], dtype=float32)
    """

    cap: PyTree = per_entry(rounding=DOWN, non_negative=True)
    total: ArrayLike = per_vector(1.0, non_negative=True, finite=True)

    def get_section(self) -> Section:
        return Section(0.0, self.cap, 1.0, self.total)
