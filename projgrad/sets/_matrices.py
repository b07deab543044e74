"""Matrices with a given symmetry, rank or range of eigenvalues."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from projgrad._core.validation import check_count, is_concrete, nan_if_negative
from projgrad._kernels.spectral import map_spectrum
from projgrad._kernels.spectral_bounds import project_eigenvalue_bounds
from projgrad._kernels.vectors import Vectors
from projgrad.sets._fields import per_vector
from projgrad.sets._matrix_base import MatrixSet


class Symmetric(MatrixSet):
    """The square matrices with `X == X.T`. The projection is `(X + X.T) / 2`.

    Args:
        columns: The column axes. An array with more than two axes outside `per` needs it.
        per: The axes that index independent matrices.

    Examples:
        >>> print(Symmetric().project(jnp.array([[1.0, 2.0], [0.0, 3.0]])))
        [[1. 1.]
         [1. 3.]]
    """

    is_square = True

    def project_vectors(self, x: Vectors) -> Vectors:
        return self._map_tall(lambda m: m / 2 + m.mT / 2, x)

    def project_tangent(self, x: Vectors, direction: Vectors) -> Vectors:
        return self.project_vectors(direction)


class SkewSymmetric(MatrixSet):
    """The square matrices with `X == -X.T`. The projection is `(X - X.T) / 2`.

    Args:
        columns: The column axes. An array with more than two axes outside `per` needs it.
        per: The axes that index independent matrices.

    Examples:
        >>> print(SkewSymmetric().project(jnp.array([[1.0, 2.0], [0.0, 3.0]])))
        [[ 0.  1.]
         [-1.  0.]]
    """

    is_square = True

    def project_vectors(self, x: Vectors) -> Vectors:
        return self._map_tall(lambda m: m / 2 - m.mT / 2, x)

    def project_tangent(self, x: Vectors, direction: Vectors) -> Vectors:
        return self.project_vectors(direction)


class PSD(MatrixSet):
    """The symmetric or Hermitian matrices with every eigenvalue between two bounds.

    The projection clips the eigenvalues of `(X + X') / 2`. The bounds hold to the rounding of
    the largest eigenvalue, so for a Cholesky factorization set `min_eigenvalue` above that.

    Args:
        min_eigenvalue: A number, or an array with one for each matrix.
        max_eigenvalue: Likewise.
        columns: The column axes. An array with more than two axes outside `per` needs it.
        per: The axes that index independent matrices.

    Raises:
        ValueError: If concrete bounds cross.

    Examples:
        >>> print(PSD().project(jnp.array([[0.0, 2.0], [2.0, 0.0]])).round(3))
        [[1. 1.]
         [1. 1.]]

    References:
        Higham 1988.
    """

    is_square = True

    min_eigenvalue: ArrayLike = per_vector(0.0)
    max_eigenvalue: ArrayLike = per_vector(np.inf)

    def __post_init__(self) -> None:
        super().__post_init__()
        bounds: Any = self.min_eigenvalue, self.max_eigenvalue
        low, high = bounds
        if is_concrete(bounds) and np.any(
            np.greater(*bounds) | (low == np.inf) | (high == -np.inf)
        ):
            raise ValueError(f"PSD has no eigenvalue from {low} to {high}.")

    def project_vectors(self, x: Vectors) -> Vectors:
        bounds = self.min_eigenvalue, self.max_eigenvalue
        return self._map_tall(project_eigenvalue_bounds, x, *bounds)


def _truncate_values(values: Array, rank: Array) -> tuple[Array, Array]:
    is_kept = jnp.arange(1, values.shape[1] + 1, dtype=values.dtype)[None] <= rank
    return jnp.where(is_kept, values, 0 * rank), is_kept


class LowRank(MatrixSet):
    """The matrices with `rank(X) <= rank`. The projection truncates the SVD.

    Args:
        rank: A non-negative integer, or an array with one for each matrix. It may be traced.
        columns: The column axes. An array with more than two axes outside `per` needs it.
        per: The axes that index independent matrices.

    Raises:
        ValueError: If a concrete `rank` is negative or fractional.

    Examples:
        >>> print(LowRank(1).project(jnp.array([[3.0, 0.0], [0.0, 0.5]])))
        [[3. 0.]
         [0. 0.]]

    References:
        Eckart and Young 1936.
    """

    is_convex = False

    rank: ArrayLike = per_vector(keep_dtype=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self.rank, "LowRank's rank")

    def project_vectors(self, x: Vectors) -> Vectors:
        rank = nan_if_negative(jnp.asarray(self.rank).astype(x.dtype))
        return self._map_tall(
            functools.partial(map_spectrum, _truncate_values, "singular"), x, rank
        )
