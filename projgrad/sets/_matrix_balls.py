"""Balls in the spectral and the nuclear norm."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from projgrad._core.dtypes import get_epsilon
from projgrad._core.rounding import DOWN
from projgrad._kernels.spectral import compute_singular_values, map_spectrum
from projgrad._kernels.spectral_bounds import compute_spectral_norm, project_spectral_ball
from projgrad._kernels.threshold import find_threshold
from projgrad._kernels.vectors import Vectors
from projgrad.sets._fields import per_vector
from projgrad.sets._matrix_base import MatrixSet

_NORM_ERROR = 16
"""The relative error of a computed matrix norm, in eps."""


def compute_safe_radii(radius: Any, x: Vectors, storage_error: float) -> tuple[Array, Array]:
    """Return the computed norm up to which a point is certainly inside, and the one to project to.

    Storing a point may raise its norm by `storage_error` eps of the stored dtype.
    """
    error = _NORM_ERROR * x.eps
    factor = max(1 - 3 * error - storage_error * get_epsilon(x.stored_dtypes[0]), 0.5)
    return radius * (1 - error), radius * factor


class SpectralBall(MatrixSet):
    """The matrices with `||X||_2 <= radius`: the linear maps with that Lipschitz constant.

    The projection clips the singular values. Inside the ball or near it, it takes no SVD.

    Args:
        radius: A non-negative number, or an array with one for each matrix.
        columns: The column axes. An array with more than two axes outside `per` needs it.
        per: The axes that index independent matrices.

    Raises:
        ValueError: If a concrete `radius` is negative.

    Examples:
        >>> print(SpectralBall(1.0).project(jnp.array([[3.0, 0.0], [0.0, 0.5]])).round(3))
        [[1.  0. ]
         [0.  0.5]]
    """

    radius: ArrayLike = per_vector(1.0, rounding=DOWN, non_negative=True)

    def project_vectors(self, x: Vectors) -> Vectors:
        return self._map_tall(project_spectral_ball, x, *compute_safe_radii(self.radius, x, 1))

    def compute_violation(self, x: Vectors) -> Array:
        norms = compute_spectral_norm(self._to_tall(x))
        return norms.reshape(x.reduced_shape) - self.radius


def _shrink_values(values: Array, limit: Array, target: Array) -> tuple[Array, Array]:
    is_inside = values.sum(1, keepdims=True) <= limit
    x, total = Vectors.from_arrays([values], (1,)), jnp.where(is_inside, 1, target)
    (shrunk,) = find_threshold(x, total, is_upper_bound=True).shrink(x, total).leaves
    return jnp.where(is_inside, values, shrunk), is_inside | (shrunk > 0)


def _project_nuclear(x: Array, limit: Array, target: Array) -> Array:
    is_inside = compute_singular_values(lax.stop_gradient(x)).sum(1, keepdims=True) <= limit
    shrunk = map_spectrum(_shrink_values, "singular", x, limit, target)
    return jnp.where(is_inside[:, None], x, shrunk)


class NuclearBall(MatrixSet):
    """The matrices whose singular values sum to at most `radius`.

    The projection soft-thresholds the singular values, so it lowers the rank.

    Args:
        radius: A non-negative number, or an array with one for each matrix.
        columns: The column axes. An array with more than two axes outside `per` needs it.
        per: The axes that index independent matrices.

    Raises:
        ValueError: If a concrete `radius` is negative.

    Examples:
        >>> print(NuclearBall(1.0).project(jnp.array([[3.0, 0.0], [0.0, 0.5]])).round(3))
        [[1. 0.]
         [0. 0.]]
    """

    radius: ArrayLike = per_vector(1.0, rounding=DOWN, non_negative=True)

    def project_vectors(self, x: Vectors) -> Vectors:
        # Rounding adds noise of full rank, whose nuclear norm grows as the root of that rank.
        storage_error = min(self._get_matrix_shape(x.leaves[0])) ** 0.5 / 2
        return self._map_tall(
            _project_nuclear, x, *compute_safe_radii(self.radius, x, storage_error)
        )

    def compute_violation(self, x: Vectors) -> Array:
        norms = compute_singular_values(self._to_tall(x)).sum(1)
        return norms.reshape(x.reduced_shape) - self.radius
