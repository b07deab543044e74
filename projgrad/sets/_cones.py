"""The second-order cone and the cone of sorted vectors."""

import jax.numpy as jnp

from projgrad._kernels.isotonic import project_isotonic
from projgrad._kernels.norm import compute_norm
from projgrad._kernels.vectors import Vectors
from projgrad.sets._base import AbstractSet


class SecondOrderCone(AbstractSet):
    """The vectors with `||x[:-1]||_2 <= x[-1]`.

    Args:
        axis: The axes of one vector, which is flattened. By default, the whole array.
        per: The other axes, as an alternative to `axis`.

    Examples:
        >>> SecondOrderCone().project(jnp.array([6.0, 8.0, 0.0]))
        Array([3., 4., 5.], dtype=float32)
    """

    requires_single_array = True

    def project_vectors(self, x: Vectors) -> Vectors:
        if x.length == 1:
            return x.map(jnp.maximum, 0)
        rows = x.to_rows()
        base, height = Vectors.from_arrays([rows[:, :-1]], (1,)), rows[:, -1:]
        norm = compute_norm(base, 2)
        new_height = jnp.maximum(norm.value / 2 + height / 2, 0)
        projected = jnp.hstack([*norm.rescale(base, new_height).leaves, new_height])
        return x.replace_rows(jnp.where(norm.value <= height, rows, projected))


class Monotone(AbstractSet):
    """The vectors with `x[i] <= x[i + 1]`. The projection is isotonic regression, in linear time.

    Args:
        axis: The axes of one vector, which is flattened. By default, the whole array.
        per: The other axes, as an alternative to `axis`.

    Examples:
        >>> Monotone().project(jnp.array([1.0, 3.0, 2.0]))
        Array([1. , 2.5, 2.5], dtype=float32)

    References:
        Ayer, Brunk, Ewing, Reid and Silverman 1955.
    """

    requires_single_array = True

    def project_vectors(self, x: Vectors) -> Vectors:
        return x.map_vectors(project_isotonic)
