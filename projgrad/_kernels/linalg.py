"""Matrix products at full precision, and viewing an array as a batch of rows or matrices."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from projgrad._core.control_flow import fori_loop
from projgrad._kernels.platform import dispatch_by_platform

type Layout = Sequence[tuple[int, ...]]
"""For each axis of a merged array, the axes of the original array that it spans."""


def matmul(a: Array, b: Array) -> Array:
    # GPUs and TPUs multiply at reduced precision by default.
    multiply = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    if min(a.ndim, b.ndim) == 1:  # On a CPU, that option makes a product with a vector 4x slower.
        return dispatch_by_platform(a, b, cpu=jnp.matmul, accelerator=multiply)
    return multiply(a, b)


def invert_small(matrix: Array) -> Array:
    """Invert a positive definite matrix by Gauss-Jordan elimination, which `vmap` vectorizes."""

    def eliminate(i: Array, matrix: Array) -> Array:
        is_pivot = jnp.arange(len(matrix)) == i
        row, column = (lax.dynamic_index_in_dim(matrix, i, axis, False) for axis in (0, 1))
        row = jnp.where(is_pivot, 1, row) / lax.dynamic_index_in_dim(row, i)
        others = jnp.where(is_pivot[None], 0, matrix) - column[:, None] * row[None]
        return jnp.where(is_pivot[:, None], row[None], others)

    return fori_loop(0, len(matrix), eliminate, matrix)


def adjoint(x: Array) -> Array:
    return x.mT.conj()


def merge_axes(x: Array, layout: Layout) -> Array:
    sizes = [math.prod(x.shape[axis] for axis in axes) for axes in layout]
    return x.transpose(sum(layout, ())).reshape(sizes)


def unmerge_axes(merged: Array, layout: Layout, shape: Sequence[int]) -> Array:
    order = sum(layout, ())
    return merged.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
