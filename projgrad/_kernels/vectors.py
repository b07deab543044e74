"""`Vectors`, the view of one or several arrays on which every set computes."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from projgrad._core import dtypes
from projgrad._core.rounding import round_between, round_nearest
from projgrad._kernels.linalg import Layout, merge_axes, unmerge_axes
from projgrad._kernels.reductions import MAX, SUM, Reduction, reduce_fused


def _stack_partials(parts: Sequence[Array]) -> Array:
    return jnp.stack(lax.optimization_barrier(parts) if len(parts) > 1 else parts)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Vectors:
    """A batch of vectors along some axes of one array, or one vector that spans several arrays.

    `+`, `-`, `*`, `/` and `abs` are elementwise. Their right operand is another `Vectors`, a
    scalar or the result of a reduction, which has one value for each vector and broadcasts back.
    Only `map_vectors` concatenates or reshapes the leaves, so they keep their sharding.

    Attributes:
        leaves: The arrays, in float32 or wider.
        axes: The axes of one vector, or None for all axes of all leaves.
        stored_dtypes: The dtype of each leaf in the input and in the result.
    """

    leaves: tuple[Array, ...]
    axes: tuple[int, ...] | None = field(metadata={"static": True})
    stored_dtypes: tuple[np.dtype, ...] = field(metadata={"static": True})

    @classmethod
    def from_arrays(cls, arrays: Sequence[Array], axes: tuple[int, ...] | None) -> Vectors:
        stored_dtypes = tuple(np.dtype(array.dtype) for array in arrays)
        working = dtypes.get_working_dtype(stored_dtypes)
        return cls(tuple(dtypes.cast_to_working(x, working) for x in arrays), axes, stored_dtypes)

    @property
    def dtype(self) -> np.dtype:
        """The real dtype of the arithmetic."""
        return dtypes.get_working_dtype(self.stored_dtypes)

    @property
    def eps(self) -> float:
        """The machine epsilon of `dtype`."""
        return dtypes.get_epsilon(self.dtype)

    @property
    def tolerance(self) -> float:
        # The relative error that projecting and storing may leave in an equality constraint.
        return max(8 * self.eps, *(2 * dtypes.get_epsilon(t) for t in self.stored_dtypes))

    @property
    def length(self) -> int:
        """The number of entries in one vector."""
        if self.axes is None:
            return sum(leaf.size for leaf in self.leaves)
        return math.prod(self.leaves[0].shape[axis] for axis in self.axes)

    @property
    def reduced_shape(self) -> tuple[int, ...]:
        """The shape of a reduction's result."""
        if self.axes is None:
            return ()
        return tuple(1 if axis in self.axes else n for axis, n in enumerate(self.leaves[0].shape))

    def replace_leaves(self, leaves: Sequence[Array]) -> Vectors:
        return replace(self, leaves=tuple(leaves))

    def unstack_leaves(self, values: Array) -> Vectors:
        # The inverse of the stacking in `reduce_leaves`.
        return self.replace_leaves(lax.optimization_barrier(jnp.unstack(values)))

    def _zip_operands(self, others: Sequence[Any]) -> zip:
        count = len(self.leaves)
        operands = (y.leaves if isinstance(y, Vectors) else [y] * count for y in others)
        return zip(self.leaves, *operands, strict=True)

    def map(self, fn: Callable[..., Array], *others: Any) -> Vectors:
        """Apply the elementwise `fn(leaf, *others)` to each leaf."""
        return self.replace_leaves([fn(*operands) for operands in self._zip_operands(others)])

    def map_components(self, fn: Callable[..., Array], *others: Any) -> Vectors:
        # Applies `fn(x, *others, stored_dtype)` to real leaves, and to real and imaginary parts.
        def apply(x: Array, stored_dtype: np.dtype, *rest: Any) -> Array:
            dtype = jnp.finfo(stored_dtype).dtype
            if not dtypes.is_complex(x.dtype):
                return fn(x, *rest, dtype)
            # A real operand is a bound, which holds for both components.
            real, imag = map(jnp.real, rest), [y.imag if jnp.iscomplexobj(y) else y for y in rest]
            return lax.complex(fn(x.real, *real, dtype), fn(x.imag, *imag, dtype))

        return self.map(apply, Vectors(self.stored_dtypes, None, ()), *others)  # type: ignore[arg-type]

    def _get_row_layout(self) -> Layout:
        all_axes = tuple(range(self.leaves[0].ndim))
        axes = all_axes if self.axes is None else self.axes
        return tuple(axis for axis in all_axes if axis not in axes), axes

    def to_rows(self) -> Array:
        # Returns the vectors as `[batch, length]`.
        if len(self.leaves) > 1:
            return jnp.hstack([leaf.reshape(1, -1) for leaf in self.leaves])
        return merge_axes(self.leaves[0], self._get_row_layout())

    def replace_rows(self, rows: Array) -> Vectors:
        if len(self.leaves) > 1:
            parts = jnp.hsplit(rows, np.cumsum([leaf.size for leaf in self.leaves[:-1]]))
            return self.map(lambda x, part: part.reshape(x.shape), self.replace_leaves(parts))
        return self.map(lambda x: unmerge_axes(rows, self._get_row_layout(), x.shape))

    def map_vectors(self, fn: Callable[[Array], Array]) -> Vectors:
        """Apply `fn`, from an array `[length]` to another, to each flattened vector."""
        return self.replace_rows(jax.vmap(fn)(self.to_rows()))

    def round_to_stored(self) -> Vectors:
        return self.map_components(round_nearest)

    def round_to_stored_between(self, bound: Any, other_bound: Any) -> Vectors:
        if all(x.dtype == t for x, t in zip(self.leaves, self.stored_dtypes, strict=True)):
            return self
        return self.map_components(round_between, bound, other_bound)

    def cast_to_stored(self) -> list[Array]:
        return [x.astype(t) for x, t in zip(self.leaves, self.stored_dtypes, strict=True)]

    def where(self, condition: Array | Vectors, otherwise: Any) -> Vectors:
        """Return these entries where `condition` holds, and `otherwise` elsewhere."""
        return self.map(lambda x, keep, y: jnp.where(keep, x, y), condition, otherwise)

    def sum(self) -> Array:
        """Return the sum of each vector."""
        keepdims = self.axes is not None
        return _stack_partials([x.sum(self.axes, keepdims=keepdims) for x in self.leaves]).sum(0)

    def max(self) -> Array:
        """Return the maximum of each vector."""
        options: Any = {"keepdims": self.axes is not None, "initial": -jnp.inf}
        return _stack_partials([x.max(self.axes, **options) for x in self.leaves]).max(0)

    # The fused reductions also sum each of `others`, in one pass. They have no derivative.

    def sum_fused(self, *others: Vectors) -> list[Array]:
        return [SUM.reduce(parts, axis=0) for parts in self.reduce_leaves(SUM, *others)]

    def max_fused(self, *others: Vectors) -> list[Array]:
        keys, *sums = self.map(dtypes.to_ordered_bits).reduce_leaves(MAX, *others)
        maximum = dtypes.from_ordered_bits(keys.max(0), self.dtype)
        return [maximum, *(SUM.reduce(parts, axis=0) for parts in sums)]

    def max_abs(self) -> Array:
        return abs(self).max_fused()[0]

    def reduce_leaves(self, op: Reduction, *others: Vectors) -> list[Array]:
        # Each result has a leading axis for the leaves.
        ops = op, *[SUM] * len(others)
        results = [
            reduce_fused(ops, [y.astype("int32") if y.dtype == bool else y for y in ys], self.axes)
            for ys in self._zip_operands(others)
        ]
        return [_stack_partials(column) for column in zip(*results, strict=True)]

    def __abs__(self) -> Vectors:
        return self.map(jnp.abs)

    def __add__(self, other: Any) -> Vectors:
        return self.map(operator.add, other)

    def __sub__(self, other: Any) -> Vectors:
        return self.map(operator.sub, other)

    def __mul__(self, other: Any) -> Vectors:
        return self.map(lambda x, factor: x * jnp.asarray(factor).astype(x.dtype), other)

    def __truediv__(self, other: Any) -> Vectors:
        return self.map(lambda x, divisor: x / jnp.asarray(divisor).astype(x.dtype), other)
