"""Hyperplanes, halfspaces and subspaces."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from projgrad._core.dataclass import dynamic_field
from projgrad._core.pytrees import PyTree
from projgrad._core.validation import is_concrete, read_real_array
from projgrad._kernels.box_section import Section
from projgrad._kernels.hyperplane import orthonormalize_equations, project_hyperplane
from projgrad._kernels.linalg import matmul
from projgrad._kernels.vectors import Vectors
from projgrad.sets._base import AbstractSet
from projgrad.sets._binding import Group
from projgrad.sets._fields import per_entry, per_vector


class _LinearConstraint(AbstractSet):
    is_halfspace: ClassVar[bool]

    normal: PyTree = per_entry(finite=True)
    offset: ArrayLike = per_vector(finite=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if is_concrete(self):
            excludes_zero = np.any(
                np.asarray(self.offset) < 0 if self.is_halfspace else self.offset
            )
            if excludes_zero and not any(map(np.any, jax.tree.leaves(self.normal))):
                raise ValueError(f"{self!r} is empty: its normal is zero.")

    def project_vectors(self, x: Vectors) -> Vectors:
        return project_hyperplane(x, self.normal, jnp.asarray(self.offset), self.is_halfspace)

    def compute_violation(self, x: Vectors) -> Array:
        residual = (x * self.normal).sum() - self.offset
        return residual if self.is_halfspace else abs(residual)


class Hyperplane(_LinearConstraint):
    """The points with `sum(normal * x) == offset`.

    Args:
        normal: A number, an array that broadcasts to each leaf, or a tree with the input's paths.
        offset: A number, or an array with one for each vector.
        axis: The axes of one vector. By default the whole input is one vector.
        per: The other axes, as an alternative to `axis`.

    Raises:
        ValueError: If a concrete `normal` is zero and `offset` is not.

    Examples:
        >>> Hyperplane([1.0, 1.0], 1.0).project(jnp.array([2.0, 0.0]))
        Array([ 1.5, -0.5], dtype=float32)
    """

    is_halfspace = False

    def check_input(self, group: Group) -> None:
        self._check_not_empty(self.offset, group)

    def get_section(self) -> Section:
        return Section(-np.inf, np.inf, self.normal, self.offset)

    def project_tangent(self, x: Vectors, direction: Vectors) -> Vectors:
        return project_hyperplane(direction, self.normal, jnp.zeros((), x.dtype), False)


class Halfspace(_LinearConstraint):
    """The points with `sum(normal * x) <= offset`.

    Args:
        normal: A number, an array that broadcasts to each leaf, or a tree with the input's paths.
        offset: A number, or an array with one for each vector.
        axis: The axes of one vector. By default the whole input is one vector.
        per: The other axes, as an alternative to `axis`.

    Raises:
        ValueError: If a concrete `normal` is zero and `offset` is negative.

    Examples:
        >>> Halfspace([1.0, 1.0], 1.0).project(jnp.array([2.0, 0.0]))
        Array([ 1.5, -0.5], dtype=float32)
    """

    is_halfspace = True


class _Subspace(AbstractSet):
    """From far away, one projection leaves an error that is large for its result: use two."""

    requires_single_array = True

    _basis: Any = dynamic_field(None, hidden=True)

    def check_input(self, group: Group) -> None:
        self._check_length(self._basis.shape[1], group)


class Affine(_Subspace):
    """The vectors with `A @ x == b`.

    The equations may be redundant. They are factored in the constructor, so construct the set
    once and not in every step.

    Args:
        A: The coefficients, of shape `[equations, length]`.
        b: The right-hand sides, of shape `[equations]`.
        axis: The axes of one vector, which is flattened. By default, the whole array.
        per: The other axes, as an alternative to `axis`.

    Raises:
        ValueError: If the shapes do not match, or concrete equations have no solution.

    Examples:
        >>> line = Affine([[1.0, 1.0], [2.0, 2.0]], [1.0, 2.0])
        >>> print(line.project(jnp.array([2.0, 0.0])).round(2))
        [ 1.5 -0.5]
    """

    A: Any = dynamic_field()
    b: Any = dynamic_field()
    _offsets: Any = dynamic_field(None, hidden=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        rows, b = read_real_array(self.A, "Affine's A", 2), read_real_array(self.b, "Affine's b", 1)
        if len(rows) != len(b):
            raise ValueError(f"Affine's A has {len(rows)} rows, but its b has {len(b)} entries.")
        basis, offsets, is_solvable = orthonormalize_equations(rows, b)
        if not is_concrete(is_solvable):
            offsets = jnp.where(is_solvable, offsets, jnp.nan)
        elif not is_solvable:
            raise ValueError("Affine is empty: its equations contradict each other.")
        vars(self).update(A=rows, b=b, _basis=basis, _offsets=offsets)

    def project_vectors(self, x: Vectors) -> Vectors:
        basis, offsets = self._basis.astype(x.dtype), self._offsets.astype(x.dtype)[None]

        def project(rows: Array) -> Array:
            return rows - matmul(matmul(rows, basis.T) - offsets, basis)

        return x.replace_rows(project(project(x.to_rows())))

    def project_tangent(self, x: Vectors, direction: Vectors) -> Vectors:
        return self._replace(_offsets=jnp.zeros_like(self._offsets)).project_vectors(direction)

    def compute_violation(self, x: Vectors) -> Array:
        rows, b = (jnp.asarray(part).astype(x.dtype) for part in (self.A, self.b))
        return abs(matmul(x.to_rows(), rows.T) - b[None])


class Span(_Subspace):
    """The linear combinations of the rows of `vectors`.

    Args:
        vectors: An array of shape `[count, length]`. Its rows need not be independent.
        axis: The axes of one vector, which is flattened. By default, the whole array.
        per: The other axes, as an alternative to `axis`.

    Raises:
        ValueError: If `vectors` is not a finite, real matrix.

    Examples:
        >>> print(Span([[1.0, 1.0]]).project(jnp.array([2.0, 0.0])).round(3))
        [1. 1.]
    """

    vectors: Any = dynamic_field()

    def __post_init__(self) -> None:
        super().__post_init__()
        rows = read_real_array(self.vectors, "Span's vectors", 2)
        vars(self).update(
            vectors=rows, _basis=orthonormalize_equations(rows, np.zeros(len(rows)))[0]
        )

    def project_vectors(self, x: Vectors) -> Vectors:
        basis = self._basis.astype(x.dtype)
        weights = matmul(x.to_rows(), basis.T)
        return x.replace_rows(matmul(2 * weights - matmul(matmul(weights, basis), basis.T), basis))

    def project_tangent(self, x: Vectors, direction: Vectors) -> Vectors:
        return self.project_vectors(direction)
