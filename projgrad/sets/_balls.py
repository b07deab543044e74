"""Norm balls."""

import abc
from dataclasses import KW_ONLY, field, replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from projgrad._core.dtypes import get_epsilon
from projgrad._core.pytrees import PyTree
from projgrad._core.rounding import DOWN, add_toward_center
from projgrad._kernels.norm import Norm, compute_norm
from projgrad._kernels.threshold import Threshold, find_threshold
from projgrad._kernels.vectors import Vectors
from projgrad.sets._base import AbstractSet, Projection, SetState
from projgrad.sets._binding import Group
from projgrad.sets._fields import Axes, is_inexact_in_float32, per_entry, per_vector

_MARGIN = 3
"""How many eps a projected point stays below the radius, to cover its own rounding."""


def compute_remaining_radius(radius: Any, used: Array, order: int) -> Array:
    """Return the norm that the rest of a vector may have if one part has the norm `used`."""
    return radius * jnp.where(used < radius, 1 - (used / radius) ** order, 0) ** (1 / order)


class _Ball(AbstractSet):
    """A ball whose stored projection is inside it in exact arithmetic."""

    supports_complex = is_exact = True
    order: ClassVar[int]

    radius: ArrayLike = per_vector(1.0, rounding=DOWN, non_negative=True)
    _: KW_ONLY
    center: PyTree = per_entry(0, finite=True)
    _is_center_rounded: bool = field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        self._set_field("center", 0 if self.center is None else self.center)
        super().__post_init__()
        self._set_field("_is_center_rounded", is_inexact_in_float32(self.center))
        if isinstance(self.center, int | float) and self.center == 0:
            self._set_field("center", None)  # The origin needs no arithmetic.

    @abc.abstractmethod
    def _shrink(self, offset: Vectors, guess: Vectors | None) -> tuple[Vectors, Norm, Array]:
        """Return the projection up to a rescaling, its norm, and which vectors changed."""

    def project_vectors(self, x: Vectors) -> Vectors:
        return self._project(x, None).point

    def project_warm(self, x: Vectors, previous: Vectors, state: SetState | None) -> Projection:
        return self._project(x, previous)

    def _project(self, x: Vectors, previous: Vectors | None) -> Projection:
        radius: Any = self.radius
        if self.center is None:
            shrunk, norm, is_changed = self._shrink(x, previous)
            is_inside = norm.is_at_most(radius) & ~is_changed
            factor = 1 - _MARGIN * x.eps - norm.relative_error_bound
            z = norm.rescale(shrunk, jnp.where(is_inside, 0, radius) * factor)
            return Projection(x.where(is_inside, z), is_active=~is_inside)

        # Subtracting the center rounds, and so did reading one that float32 cannot hold.
        center = x.map(lambda v, c: jnp.broadcast_to(c, v.shape), self.center)
        center_error = self._measure(center) * (x.eps / 2) if self._is_center_rounded else 0.0
        shrunk, norm, is_changed = self._shrink(x - center, previous and previous - center)
        is_inside = norm.is_at_most(radius - center_error, x.eps / 2) & ~is_changed
        # Entries are rounded toward the nearest representable center. An update may be off by
        # one spacing of the offset from it, which the last term of the margin covers.
        stored_center = center.round_to_stored()
        if any(dtype.itemsize < x.dtype.itemsize for dtype in x.stored_dtypes):
            center_error += self._measure(center - stored_center)
        margin = (
            _MARGIN * x.eps + norm.relative_error_bound + max(map(get_epsilon, x.stored_dtypes))
        )
        target = jnp.maximum(jnp.where(is_inside, 0, radius) * (1 - margin) - center_error, 0)
        z = norm.rescale(shrunk, target).map_components(add_toward_center, stored_center)
        return Projection(x.where(is_inside, z), is_active=~is_inside)

    def get_rounding_bounds(self, z: Vectors, previous: Vectors | None = None) -> tuple[Any, Any]:
        if self.center is None:
            return 0.0, z
        return z.replace_leaves(self.center.leaves).round_to_stored(), z

    def get_neutral_value(self) -> Any:
        return 0.0 if self.center is None else self.center

    def exclude_frozen_leaves(self, x: Vectors, is_frozen: Vectors) -> tuple[Self, Vectors]:
        norm = compute_norm((x - self.get_neutral_value()).where(is_frozen, 0), self.order)
        is_feasible = norm.is_at_most(self.radius)
        margin = _MARGIN * x.eps + norm.relative_error_bound
        radius = compute_remaining_radius(self.radius, norm.value * (1 + margin), self.order)
        radius = jnp.where(is_feasible & ~norm.is_zero, radius * (1 - margin), self.radius)
        return self._replace(radius=radius), is_frozen.map(jnp.logical_and, is_feasible)

    def compute_violation(self, x: Vectors) -> Array:
        norm = compute_norm(x if self.center is None else x - self.center, self.order)
        return jnp.where(norm.is_at_most(self.radius), 0, norm.value - self.radius)

    def _measure(self, x: Vectors) -> Array:
        return lax.stop_gradient(compute_norm(x, self.order).value)


class L2Ball(_Ball):
    """The points with `||x - center||_2 <= radius`.

    A point outside is scaled toward the center. The stored result is exactly inside.

    Args:
        radius: A non-negative number, or an array with one for each vector.
        center: A number, an array that broadcasts to each leaf, or a tree with the input's paths.
        axis: The axes of one vector. By default the whole input is one vector.
        per: The other axes, as an alternative to `axis`.

    Raises:
        ValueError: If a concrete `radius` is negative, or `center` is not finite.

    Examples:
        >>> print(L2Ball(1.0).project(jnp.array([3.0, 4.0])).round(3))
        [0.6 0.8]
    """

    order, has_control_flow = 2, False

    def get_radial_normal(self, x: Vectors) -> tuple[Vectors, Any]:
        return x if self.center is None else x - self.center, self.radius

    def _shrink(self, offset: Vectors, guess: Vectors | None) -> tuple[Vectors, Norm, Array]:
        return offset, compute_norm(offset, 2), jnp.asarray(False)


class L1Ball(_Ball):
    """The points with `||x - center||_1 <= radius`.

    The projection is `sign(x) * max(|x| - t, 0)` for one threshold `t`, so it has exact zeros.

    Args:
        radius: A non-negative number, or an array with one for each vector.
        center: A number, an array that broadcasts to each leaf, or a tree with the input's paths.
        axis: The axes of one vector. By default the whole input is one vector.
        per: The other axes, as an alternative to `axis`.

    Raises:
        ValueError: If a concrete `radius` is negative, or `center` is not finite.

    Examples:
        >>> print(L1Ball(1.0).project(jnp.array([2.0, -0.5])).round(3))
        [ 1. -0.]

    References:
        Michelot 1986; Duchi, Shalev-Shwartz, Singer and Chandra 2008.
    """

    order = 1

    def _shrink(self, offset: Vectors, guess: Vectors | None) -> tuple[Vectors, Norm, Array]:
        radius: Any = self.radius
        threshold = find_threshold(offset, radius, guess, use_magnitudes=True, is_upper_bound=True)

        def shrink(t: Threshold) -> Vectors:
            return (offset.map(jnp.sign) * t.shrink(abs(offset), radius)).where(t.is_active, offset)

        # XLA would materialize one expression that the norm and the result share. It fuses two.
        norm = compute_norm(shrink(threshold), 1, estimate=radius)
        return shrink(lax.optimization_barrier(threshold)), norm, threshold.is_active


class GroupL1Ball(AbstractSet):
    """The arrays with `sum(||group||_2 for group in x) <= radius`.

    The projection zeroes whole groups.

    Args:
        radius: A non-negative number, or an array with one for each vector.
        group_axis: The axes of one group, which must be among those of one vector.
        axis: The axes of one vector. By default the whole array is one vector.
        per: The other axes, as an alternative to `axis`.

    Raises:
        ValueError: If a concrete `radius` is negative.

    Examples:
        >>> x = jnp.array([[3.0, 4.0], [0.0, 1.0]])
        >>> print(GroupL1Ball(2.5, group_axis=1).project(x).round(2))
        [[1.5 2. ]
         [0.  0. ]]
    """

    supports_complex = requires_single_array = True

    radius: ArrayLike = per_vector(1.0, rounding=DOWN, non_negative=True)
    group_axis: Axes = field(kw_only=True)

    def check_input(self, group: Group) -> None:
        group_axes = self._resolve_axes("group_axis", group.arrays[0].ndim, group.name)
        if group.axes is not None and not set(group_axes) <= set(group.axes):
            raise ValueError(
                f"{self!r} needs group_axis among the axes of one vector of {group.name}."
            )

    def _measure_groups(self, x: Vectors) -> tuple[Vectors, Norm, Vectors]:
        groups = replace(x, axes=self._resolve_axes("group_axis", x.leaves[0].ndim))
        norm = compute_norm(groups, 2)
        return groups, norm, Vectors.from_arrays([norm.value], x.axes)

    def project_vectors(self, x: Vectors) -> Vectors:
        groups, norm, norms = self._measure_groups(x)
        ball = L1Ball()._replace(radius=self.radius * (1 - _MARGIN * x.eps))
        (new_norms,) = ball.project_vectors(norms).leaves
        # A zero group has a zero derivative if the ball binds.
        is_kept = (new_norms == norm.value) & (~norm.is_zero | (norms.sum() < self.radius))
        return x.where(is_kept, norm.rescale(groups, new_norms))

    def get_rounding_bounds(self, z: Vectors, previous: Vectors | None = None) -> tuple[Any, Any]:
        return 0.0, z

    def compute_violation(self, x: Vectors) -> Array:
        return L1Ball()._replace(radius=self.radius).compute_violation(self._measure_groups(x)[2])
