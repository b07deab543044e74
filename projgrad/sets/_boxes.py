"""Sets that bound each entry independently."""

import abc
import itertools
from dataclasses import KW_ONLY, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from projgrad._core.pytrees import FlatTree, PyTree
from projgrad._core.rounding import DOWN, UP, clip, round_concrete, round_next
from projgrad._core.validation import is_concrete
from projgrad._kernels.vectors import Vectors
from projgrad.sets._base import AxisFreeSet
from projgrad.sets._binding import Group
from projgrad.sets._fields import is_inexact_in_float32, per_entry


class IntervalSet(AxisFreeSet):
    """A set with an interval for each entry."""

    is_separable, is_exact, has_control_flow = True, True, False

    @abc.abstractmethod
    def get_rounding_bounds(self, z: Vectors, previous: Vectors | None = None) -> tuple[Any, Any]:
        """Return the lower and the upper bounds."""

    def project_vectors(self, x: Vectors) -> Vectors:
        return x.map(clip, *self.get_rounding_bounds(x))

    def compute_violation(self, x: Vectors) -> Array:
        return x.map(lambda v, z: jnp.where(v == z, 0, abs(v - z)), self.project_vectors(x)).max()


class Box(IntervalSet):
    """The arrays with `lower <= x <= upper` in every entry.

    Args:
        lower: A number, an array that broadcasts to each leaf, or a tree with the input's paths.
            It may be `-inf`.
        upper: The same, and it may be `inf`.

    Raises:
        ValueError: If concrete bounds cross, or enclose no value of the input's dtype.

    Examples:
        >>> Box(0.0, 1.0).project(jnp.array([2.0, 0.5, -1.0]))
        Array([1. , 0.5, 0. ], dtype=float32)
    """

    lower: PyTree = per_entry(-np.inf, rounding=UP)
    upper: PyTree = per_entry(np.inf, rounding=DOWN)

    def __post_init__(self) -> None:
        super().__post_init__()
        trees = map(FlatTree.from_tree, (self.lower, self.upper))
        bounds = (zip(tree.names, tree.leaves, strict=True) for tree in trees)
        for (lower_path, lower), (upper_path, upper) in itertools.product(*bounds):
            # A bound that is not a tree has the empty path, and applies to every leaf.
            if lower_path == upper_path or "" in (lower_path, upper_path):
                _check_ordered(lower, upper)

    def get_rounding_bounds(self, z: Vectors, previous: Vectors | None = None) -> tuple[Any, Any]:
        return self.lower, self.upper

    def check_input(self, group: Group) -> None:
        bounds = (group.get_field_values(name, getattr(self, name)) for name in ("lower", "upper"))
        for i, x, lower, upper in zip(group.indices, group.arrays, *bounds, strict=True):
            if is_concrete((lower, upper)):
                low, high = round_concrete(lower, x.dtype, UP), round_concrete(upper, x.dtype, DOWN)
                if np.any((low > high) | (low == np.inf) | (high == -np.inf)):
                    raise ValueError(
                        f"The box from {lower} to {upper} holds no {x.dtype} value, the dtype of "
                        f"{group.tree.describe_leaf(i)}. Widen the box or the dtype."
                    )


def _check_ordered(lower: Any, upper: Any) -> None:
    shapes = np.shape(lower), np.shape(upper)
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"Box's lower and upper do not broadcast: got shapes {shapes}.") from None
    if is_concrete((lower, upper)) and np.any(np.asarray(lower) > np.asarray(upper)):
        raise ValueError(f"Box's lower bound {lower} is above its upper bound {upper}.")


class NonNegative(Box):
    """The arrays with `x >= 0` in every entry.

    Examples:
        >>> NonNegative().project(jnp.array([2.0, -1.0]))
        Array([2., 0.], dtype=float32)
    """

    def __init__(self) -> None:
        super().__init__(0.0, np.inf)

    def __repr__(self) -> str:
        return "NonNegative()"


def _compute_bound(center: Array, radius: Array, direction: int) -> Array:
    """Return `center + direction * radius`, rounded toward `center`."""
    # One of the two differences is exact. The select keeps XLA from cancelling the sum in them.
    z = jnp.where(radius == 0, center, center + direction * radius)
    is_outside = (direction * (z - center) > radius) | (direction * z - radius > direction * center)
    return z + lax.stop_gradient(jnp.where(is_outside, round_next(z, z.dtype, -direction) - z, 0))


class LinfBall(IntervalSet):
    """The arrays with `|x - center| <= radius` in every entry.

    Args:
        radius: A non-negative number, an array that broadcasts to each leaf, or a tree with the
            input's paths.
        center: A number, an array or a tree, likewise.

    Raises:
        ValueError: If a concrete `radius` is negative, or `center` is not finite.

    Examples:
        >>> LinfBall(0.25, center=jnp.array([0.0, 1.0])).project(jnp.array([1.0, 0.0]))
        Array([0.25, 0.75], dtype=float32)
    """

    radius: PyTree = per_entry(1.0, rounding=DOWN, non_negative=True)
    _: KW_ONLY
    center: PyTree = per_entry(0, finite=True)
    _is_center_rounded: bool = field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_field("_is_center_rounded", is_inexact_in_float32(self.center))

    def get_rounding_bounds(self, z: Vectors, previous: Vectors | None = None) -> tuple[Any, Any]:
        radius = self.radius
        if self._is_center_rounded:
            center_error = abs(self.center) * z.eps + radius.map(jnp.minimum, 1e30) * z.eps
            radius = (radius - center_error).map(jnp.maximum, 0)
        return self.center.map(_compute_bound, radius, -1), self.center.map(
            _compute_bound, radius, 1
        )
