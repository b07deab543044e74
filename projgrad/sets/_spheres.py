"""Spheres and shells."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from projgrad._core.rounding import DOWN
from projgrad._core.validation import is_concrete
from projgrad._kernels.norm import compute_norm
from projgrad._kernels.threshold import find_threshold
from projgrad._kernels.vectors import Vectors
from projgrad.sets._balls import L2Ball, compute_remaining_radius
from projgrad.sets._base import AbstractSet, Projection, SetState
from projgrad.sets._binding import Group
from projgrad.sets._fields import per_vector


class _Sphere(AbstractSet):
    is_convex, supports_complex = False, True

    radius: ArrayLike = per_vector(1.0, non_negative=True, finite=True)

    def check_input(self, group: Group) -> None:
        self._check_not_empty(self.radius, group)


class L2Sphere(_Sphere):
    """The points with `||x||_2 == radius`.

    The projection is `radius * x / ||x||_2`. That of the zero vector has equal entries.

    Args:
        radius: A non-negative number, or an array with one for each vector.
        axis: The axes of one vector. By default the whole input is one vector.
        per: The other axes, as an alternative to `axis`.

    Raises:
        ValueError: If a concrete `radius` is negative or infinite.

    Examples:
        >>> L2Sphere(10.0).project(jnp.array([3.0, 4.0]))
        Array([6., 8.], dtype=float32)
    """

    has_control_flow = False

    def project_vectors(self, x: Vectors) -> Vectors:
        norm, radius = compute_norm(x, 2), jnp.asarray(self.radius)
        uniform = x.map(jnp.ones_like) * (radius / x.length**0.5)
        return norm.rescale(x, radius).where(~norm.is_zero, uniform)

    def get_radial_normal(self, x: Vectors) -> tuple[Vectors, Any]:
        return x, self.radius

    def get_neutral_value(self) -> float:
        return 0.0

    def exclude_frozen_leaves(self, x: Vectors, is_frozen: Vectors) -> tuple[Self, Vectors]:
        used = compute_norm(x.where(is_frozen, 0), 2).value
        is_feasible = used <= self.radius * (1 + x.tolerance)
        radius = compute_remaining_radius(self.radius, jnp.where(is_feasible, used, 0), 2)
        return self._replace(radius=radius), is_frozen.map(jnp.logical_and, is_feasible)

    def compute_violation(self, x: Vectors) -> Array:
        return jnp.abs(compute_norm(x, 2).value - self.radius)


class L1Sphere(_Sphere):
    """The points with `||x||_1 == radius`. From inside, a zero entry becomes positive.

    Args:
        radius: A non-negative number, or an array with one for each vector.
        axis: The axes of one vector. By default the whole input is one vector.
        per: The other axes, as an alternative to `axis`.

    Raises:
        ValueError: If a concrete `radius` is negative or infinite.

    Examples:
        >>> L1Sphere(1.0).project(jnp.array([0.5, 0.0]))
        Array([0.75, 0.25], dtype=float32)
    """

    def project_vectors(self, x: Vectors) -> Vectors:
        return self._project(x, None)

    def project_warm(self, x: Vectors, previous: Vectors, state: SetState | None) -> Projection:
        return Projection(self._project(x, previous))

    def _project(self, x: Vectors, previous: Vectors | None) -> Vectors:
        radius = jnp.asarray(self.radius)
        magnitudes = find_threshold(x, radius, previous, use_magnitudes=True).shrink(abs(x), radius)
        return x.map(lambda v: jnp.where(v == 0, 1, jnp.sign(v))) * magnitudes

    def compute_violation(self, x: Vectors) -> Array:
        return jnp.abs(compute_norm(x, 1).value - self.radius)


class L2Shell(AbstractSet):
    """The points with `inner <= ||x||_2 <= outer`, as for Keras's `MinMaxNorm`.

    Args:
        inner: A non-negative number, or an array with one for each vector.
        outer: Likewise. It may be `inf`.
        axis: The axes of one vector. By default the whole input is one vector.
        per: The other axes, as an alternative to `axis`.

    Raises:
        ValueError: If a concrete `inner` is negative, or is above `outer`.

    Examples:
        >>> L2Shell(10.0, 20.0).project(jnp.array([3.0, 4.0]))
        Array([6., 8.], dtype=float32)
    """

    is_convex, supports_complex = False, True

    inner: ArrayLike = per_vector(non_negative=True, finite=True)
    outer: ArrayLike = per_vector(rounding=DOWN, non_negative=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        radii: Any = self.inner, self.outer
        if is_concrete(radii) and np.any(np.greater(*radii)):
            raise ValueError(f"L2Shell's inner, {self.inner}, is above its outer, {self.outer}.")

    def check_input(self, group: Group) -> None:
        self._check_not_empty(self.inner, group)

    def project_vectors(self, x: Vectors) -> Vectors:
        # `outer` was rounded down, so it may be just below an equal `inner`.
        inner = jnp.asarray(self.inner)
        outer = jnp.where(inner <= self.outer * (1 + x.tolerance), self.outer, jnp.nan)
        in_ball = L2Ball()._replace(radius=outer).project_vectors(x)
        on_sphere = L2Sphere()._replace(radius=inner).project_vectors(x)
        return on_sphere.where((compute_norm(x, 2).value < inner) & (outer >= 0), in_ball)

    def compute_violation(self, x: Vectors) -> Array:
        excess = L2Ball()._replace(radius=self.outer).compute_violation(x)
        return jnp.maximum(self.inner - compute_norm(x, 2).value, excess)
