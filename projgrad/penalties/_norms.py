"""Penalties that couple the entries of a vector or a matrix."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from projgrad._core.dtypes import compute_binary_scale
from projgrad._kernels.linalg import matmul
from projgrad._kernels.norm import compute_norm
from projgrad._kernels.spectral import compute_singular_values, decompose, map_spectrum
from projgrad._kernels.total_variation import shrink_total_variation
from projgrad._kernels.vectors import Vectors
from projgrad.penalties._base import NormPenalty, Shrinkage, soft_threshold
from projgrad.sets._fields import Axes, per_vector
from projgrad.sets._matrix_base import MatrixSet


class GroupL1(NormPenalty):
    """The group lasso penalty, `sum(strength * ||group||_2)`. It sets whole groups to zero.

    Args:
        strength: A non-negative number, or an array with one for each group.
        group_axis: The axes of one group, as in `GroupL1Ball`.
        per: The other axes, as an alternative: `per=-1` has a group for each output unit.

    Raises:
        ValueError: If a concrete `strength` is negative or infinite, or unless exactly one of
            `group_axis` and `per` is given.

    Examples:
        >>> x = jnp.array([[3.0, 4.0], [0.0, 1.0]])
        >>> print(GroupL1(2.5, group_axis=1).prox(x, 1.0))
        [[1.5 2. ]
         [0.  0. ]]

    References:
        Yuan and Lin, Model selection and estimation in regression with grouped variables, 2006.
    """

    supports_complex = True
    axis: ClassVar[None] = None  # type: ignore[misc]

    _: KW_ONLY
    group_axis: Axes = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.group_axis is None) == (self.per is None):
            raise ValueError(f"{self!r} needs exactly one of group_axis= and per=.")

    def get_vector_axes(self, ndim: int, leaf_name: str) -> tuple[int, ...] | None:
        if self.group_axis is None:
            return super().get_vector_axes(ndim, leaf_name)
        return self._resolve_axes("group_axis", ndim, leaf_name)

    def compute_norms(self, x: Vectors) -> Array:
        return compute_norm(x, 2).value

    def prox_vectors(self, x: Vectors, step_size: Array) -> Vectors:
        return self._shrink(x, step_size * self.strength, self.compute_norms(x)).point

    def shrink_vectors(self, x: Vectors, threshold: Array) -> Shrinkage:
        # One pass suffices in a step: a square underflows only far below the threshold.
        scale = compute_binary_scale(jnp.clip(threshold * 2.0**20, 2.0**-20, 2.0**60))
        (square,) = (x * scale).map(lambda v: (v.conj() * v).real).sum_fused()
        return self._shrink(x, threshold, jnp.sqrt(square) / scale)

    def _shrink(self, x: Vectors, threshold: Array, norm: Array) -> Shrinkage:
        is_zero = (norm <= threshold) & (threshold > 0)
        divisor = jnp.maximum(norm, threshold)
        inverse = 1 / jnp.where(divisor == 0, 1, divisor)
        factor = jnp.where(is_zero, 0, 1 - threshold * inverse)
        factor, inverse = lax.optimization_barrier((factor, inverse))
        return Shrinkage(x * factor, x * inverse, is_zero)


def _shrink_values(values: Array, threshold: Array) -> tuple[Array, Array]:
    return soft_threshold(values, threshold), values >= threshold


def _prox_nuclear(x: Array, threshold: Array) -> Array:
    return map_spectrum(_shrink_values, "singular", x, threshold)


class Nuclear(MatrixSet, NormPenalty):
    """`strength` times the sum of the singular values. It lowers the rank, up to rounding.

    Args:
        strength: A non-negative number, or an array with one for each matrix.
        columns: The column axes. An array with more than two axes outside `per` needs it.
        per: The axes that index independent matrices.

    Raises:
        ValueError: If a concrete `strength` is negative or infinite.

    Examples:
        >>> print(Nuclear(1.0).prox(jnp.array([[3.0, 0.0], [0.0, 0.5]]), 1.0).round(3))
        [[2. 0.]
         [0. 0.]]

    References:
        Cai, Candès and Shen, A singular value thresholding algorithm for matrix completion, 2010.
    """

    def compute_norms(self, x: Vectors) -> Array:
        return compute_singular_values(self._to_tall(x)).sum(1).reshape(x.reduced_shape)

    def prox_vectors(self, x: Vectors, step_size: Array) -> Vectors:
        return self._map_tall(_prox_nuclear, x, step_size * self.strength)

    def shrink_vectors(self, x: Vectors, threshold: Array) -> Shrinkage:
        u, values, vh = decompose(self._to_tall(x), "singular")
        threshold = jnp.broadcast_to(threshold, x.reduced_shape).reshape(-1, 1)
        shrunk = soft_threshold(values, threshold)
        slopes = jnp.where(values == 0, 0, values / jnp.maximum(values, threshold))

        def compose(values: Array) -> Vectors:
            return self._map_tall(lambda _: matmul(u * values[:, None].astype(u.dtype), vh), x)

        zero_fraction = (shrunk == 0).mean(1, dtype=x.dtype).reshape(x.reduced_shape)
        return Shrinkage(compose(shrunk), compose(slopes), zero_fraction)


class TotalVariation(NormPenalty):
    """`strength * (sum(abs(diff(x))) + l1_weight * sum(abs(x)))` along one axis.

    It makes adjacent entries exactly equal. With `l1_weight` it is the fused lasso, which also sets
    whole segments to zero.

    Args:
        strength: A non-negative number, or an array with one for each vector.
        l1_weight: The weight of the L1 term relative to the differences, in the same form.
        axis: The axis of the differences. An array with several axes needs it or `per`.
        per: The other axes, as an alternative to `axis`.

    Raises:
        ValueError: If a concrete weight is negative or infinite, or a vector has several axes.

    Examples:
        >>> print(TotalVariation(1.0).prox(jnp.array([0.0, 1.0, 5.0, 4.0]), 1.0))
        [1. 1. 4. 4.]

    References:
        Tibshirani, Saunders, Rosset, Zhu and Knight, Sparsity and smoothness via the fused lasso,
        2005.
    """

    _: KW_ONLY
    l1_weight: Any = per_vector(None, non_negative=True, finite=True, optional=True)

    def get_vector_axes(self, ndim: int, leaf_name: str) -> tuple[int, ...]:
        axes = super().get_vector_axes(ndim, leaf_name)
        axes = tuple(range(ndim)) if axes is None else axes
        if len(axes) != 1:
            raise ValueError(
                f"TotalVariation takes differences along one axis, but got {len(axes)} axes of "
                f"{leaf_name}. Select one with axis=."
            )
        return axes

    def _compute_jumps(self, x: Vectors) -> Array:
        (axis,) = self.get_vector_axes(x.leaves[0].ndim, "")
        return jnp.diff(x.leaves[0], axis=axis)

    def compute_norms(self, x: Vectors) -> Array:
        jumps = self._compute_jumps(x)
        norms = (jumps * jnp.sign(jumps)).sum(x.axes, keepdims=True)
        if self.l1_weight is None:
            return norms
        return norms + self.l1_weight * (x * x.map(jnp.sign)).sum()

    def shrink_vectors(self, x: Vectors, threshold: Array) -> Shrinkage:
        thresholds = jnp.broadcast_to(threshold, x.reduced_shape).reshape(-1)
        z, subgradient = map(
            x.replace_rows, jax.vmap(shrink_total_variation)(x.to_rows(), thresholds)
        )
        if self.l1_weight is not None:
            # Soft thresholding keeps the order of the entries, so the two operators compose.
            limit = threshold * self.l1_weight
            slopes = z.map(lambda v: jnp.where(v == 0, 0, v / jnp.maximum(abs(v), limit)))
            z, subgradient = z.map(soft_threshold, limit), subgradient + slopes * self.l1_weight
        zero_count = (self._compute_jumps(z) == 0).sum(x.axes, x.dtype, keepdims=True)
        return Shrinkage(z, subgradient, zero_count / max(x.length - 1, 1))
