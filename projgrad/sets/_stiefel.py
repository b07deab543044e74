"""Matrices with orthonormal columns."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from projgrad._core.control_flow import cond, max_over_vmap
from projgrad._kernels.linalg import adjoint, matmul
from projgrad._kernels.polar import compute_gram_error, compute_polar_factor
from projgrad._kernels.spectral import map_spectrum
from projgrad._kernels.vectors import Vectors
from projgrad.sets._matrix_base import MatrixSet


class Stiefel(MatrixSet):
    """The matrices with `X' X == I`, or with `X X' == I` if they have more columns than rows.

    The projection is the polar factor, `U V'` of the SVD. Near the set it takes only matrix
    products.

    Args:
        columns: The column axes. An array with more than two axes outside `per` needs it.
        per: The axes that index independent matrices.

    Examples:
        >>> print(Stiefel().project(jnp.array([[2.0, 0.0], [0.0, -0.5], [0.0, 0.0]])) + 0)
        [[ 1.  0.]
         [ 0. -1.]
         [ 0.  0.]]

    References:
        Higham 1986.
    """

    is_convex = False

    def project_vectors(self, x: Vectors) -> Vectors:
        return self._map_tall(compute_polar_factor, x)

    def project_tangent(self, x: Vectors, direction: Vectors) -> Vectors:
        def project(g: Array) -> Array:
            overlap = matmul(adjoint(self._to_tall(x)), g)
            return g - matmul(self._to_tall(x), (overlap + adjoint(overlap)) / 2)

        return self._map_tall(project, direction)

    def get_radial_normal(self, x: Vectors) -> tuple[Vectors, Any]:
        return x, min(self._get_matrix_shape(x.leaves[0])) ** 0.5

    def compute_violation(self, x: Vectors) -> Array:
        return jnp.abs(compute_gram_error(self._to_tall(x)))


def _set_to_one(values: Array) -> tuple[Array, Array]:
    return jnp.ones_like(values), jnp.zeros(values.shape, bool)


def _project_rotation(x: Array) -> Array:
    # A polar factor's determinant is well conditioned, where that of `x` may not be.
    polar = compute_polar_factor(x)
    is_reflection = max_over_vmap(jnp.linalg.slogdet(lax.stop_gradient(polar))[0] < 0)
    return cond(
        is_reflection,
        lambda: compute_polar_factor(map_spectrum(_set_to_one, "oriented", x)),
        lambda: polar,
    )


class Rotation(Stiefel):
    """The square matrices with `X' X == I` and `det(X) == 1`.

    Args:
        columns: The column axes. An array with more than two axes outside `per` needs it.
        per: The axes that index independent matrices.

    Examples:
        >>> print(Rotation().project(jnp.array([[2.0, 0.0], [0.0, -1.0]])) + 0)
        [[1. 0.]
         [0. 1.]]

    References:
        Kabsch 1976.
    """

    supports_complex, is_square = False, True

    def project_vectors(self, x: Vectors) -> Vectors:
        return self._map_tall(_project_rotation, x)

    def compute_violation(self, x: Vectors) -> Array:
        sign, _ = jnp.linalg.slogdet(self._to_tall(x))
        return jnp.maximum(super().compute_violation(x), 1 - sign[:, None, None])
