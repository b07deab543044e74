"""The base class of sets that see one leaf as a batch of matrices."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from projgrad._kernels.linalg import Layout, merge_axes, unmerge_axes
from projgrad._kernels.vectors import Vectors
from projgrad.sets._base import AbstractSet
from projgrad.sets._binding import Group
from projgrad.sets._fields import Axes


class MatrixSet(AbstractSet):
    """A set of matrices. The row axes are those that are neither in `columns` nor in `per`."""

    supports_complex = requires_single_array = True
    is_square: ClassVar[bool] = False
    axis: ClassVar[None] = None  # type: ignore[misc]

    _: KW_ONLY
    columns: Axes = None

    def get_vector_axes(self, ndim: int, leaf_name: str) -> tuple[int, ...]:
        _, rows, columns = self._get_layout(ndim, leaf_name)
        return tuple(sorted(rows + columns))

    def _get_layout(self, ndim: int, leaf: str = "") -> Layout:
        per = self._resolve_axes("per", ndim, leaf)
        free = tuple(axis for axis in range(ndim) if axis not in per)
        if len(free) < 2:
            raise ValueError(f"{self.name} needs a matrix, but {leaf} has {len(free)} free axes.")
        if self.columns is None and len(free) > 2:
            raise ValueError(
                f"{self.name} needs columns= for {leaf}, which has {ndim} axes: columns=-1 for a "
                "convolution kernel, or columns=-1, per=0 for stacked layers."
            )
        columns = free[-1:] if self.columns is None else self._resolve_axes("columns", ndim, leaf)
        if set(columns) & set(per):
            raise ValueError(f"{self.name}'s columns and per name the same axis of {leaf}.")
        if not (rows := tuple(axis for axis in free if axis not in columns)):
            raise ValueError(f"{self.name}'s columns={self.columns} leaves {leaf} no row axis.")
        return per, rows, columns

    def _get_matrix_shape(self, x: Array) -> tuple[int, ...]:
        return tuple(math.prod(x.shape[a] for a in axes) for axes in self._get_layout(x.ndim)[1:])

    def check_input(self, group: Group) -> None:
        shape = self._get_matrix_shape(group.arrays[0])
        if self.is_square and shape[0] != shape[1]:
            raise ValueError(f"{self.name} needs square matrices, but {group.name} has {shape}.")

    def _to_matrices(self, x: Vectors) -> Array:
        """Return the leaf as `[batch, rows, columns]`."""
        return merge_axes(x.leaves[0], self._get_layout(x.leaves[0].ndim))

    def _from_matrices(self, matrices: Array, like: Vectors) -> Vectors:
        return like.map(lambda x: unmerge_axes(matrices, self._get_layout(x.ndim), x.shape))

    def _to_tall(self, x: Vectors) -> Array:
        """Return the matrices, transposed if they have more columns than rows."""
        matrices = self._to_matrices(x)
        return matrices.mT if matrices.shape[1] < matrices.shape[2] else matrices

    def _map_tall(self, fn: Callable[..., Array], x: Vectors, *fields: Any) -> Vectors:
        """Apply `fn(self._to_tall(x), *fields)`, with each per-vector field as `[batch, 1]`."""
        columns = (jnp.broadcast_to(field, x.reduced_shape).reshape(-1, 1) for field in fields)
        z = fn(self._to_tall(x), *columns)
        is_tall = z.shape[1:] == self._get_matrix_shape(x.leaves[0])
        return self._from_matrices(z if is_tall else z.mT, x)
