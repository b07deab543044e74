"""The fields of a set: how they are declared, validated and aligned with the input."""

import operator
from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from projgrad._core.dataclass import dynamic_field
from projgrad._core.dtypes import cast_to_working, is_complex
from projgrad._core.pytrees import FlatTree, PyTree, is_number_list
from projgrad._core.rounding import NEAREST, round_concrete, round_toward
from projgrad._core.validation import check_finite, check_non_negative, is_concrete, nan_if_negative

type Axes = int | Sequence[int] | None


@dataclass(frozen=True)
class NumericField:
    """The description of a field that holds numbers, and so is a child of the set's pytree."""

    is_per_entry: bool
    rounding: int = NEAREST
    non_negative: bool = False
    finite: bool = False
    keep_dtype: bool = False
    optional: bool = False

    def read(self, value: Any, label: str) -> PyTree:
        """Convert lists to arrays, and validate the values that are concrete."""

        def read_leaf(leaf: Any) -> Any:
            leaf = np.asarray(leaf) if is_number_list(leaf) else leaf
            if not isinstance(leaf, int | float | complex | np.number | np.ndarray | Array):
                raise ValueError(
                    f"{label} must be a number or an array, got {leaf!r}. For a schedule, pass "
                    "a function of the step that returns the set."
                )
            if np.iscomplexobj(leaf) and not (self.is_per_entry and self.rounding == NEAREST):
                raise ValueError(f"{label} must be real, got {leaf!r}.")
            if is_concrete(leaf) and np.isnan(np.asarray(leaf)).any():
                raise ValueError(f"{label} must not be NaN.")
            if self.non_negative:
                check_non_negative(leaf, label)
            if self.finite:
                check_finite(leaf, label)
            return leaf

        if self.is_per_entry and jax.tree.leaves(value):
            return jax.tree.map(read_leaf, value, is_leaf=is_number_list)
        return None if value is None and self.optional else read_leaf(value)

    def export(self, value: PyTree) -> PyTree:
        """Round float64 values inward, before JAX rounds them to the nearest float32."""
        if self.rounding == NEAREST or jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            return value

        def export_leaf(leaf: Any) -> Any:
            is_float64 = isinstance(leaf, float | np.ndarray) and np.asarray(leaf).dtype == "f8"
            return round_concrete(leaf, np.float32, self.rounding) if is_float64 else leaf

        return jax.tree.map(export_leaf, value)

    def cast(self, value: Any, working: np.dtype) -> Array:
        array = jnp.asarray(value)
        if self.keep_dtype:
            return array
        if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize > working.itemsize:
            array = jnp.where(jnp.isinf(array), array, round_toward(array, working, self.rounding))
        array = cast_to_working(array, working)
        return nan_if_negative(array) if self.non_negative and not is_concrete(value) else array


def per_vector(default: Any = MISSING, **options: Any) -> Any:
    """Declare a field of an `AbstractSet` with one value for each vector, such as a radius.

    The value may be traced. Inside `project_vectors` it is an array in the working dtype that
    broadcasts against a reduction such as `x.sum()`.

    Args:
        default: The default value. Without one, the argument is required.
        **options: `non_negative=True` and `finite=True` reject other concrete values, and the
            first turns a traced negative value into NaN. `rounding=1` or `-1` rounds a value
            with too many bits up or down. `keep_dtype=True` keeps integers exact.
            `optional=True` allows None.

    Returns:
        A dataclass field.
    """
    numeric = NumericField(False, **options)
    return dynamic_field(default, numeric.export, numeric=numeric)


def per_entry(default: Any = MISSING, **options: Any) -> Any:
    """Declare a field of an `AbstractSet` with one value for each entry, such as a bound.

    The value is a number, an array that broadcasts to each leaf, or a tree of those with the
    paths of the input. Inside `project_vectors` it is a `Vectors`.

    Args:
        default: The default value. Without one, the argument is required.
        **options: As in `per_vector`.

    Returns:
        A dataclass field.
    """
    numeric = NumericField(True, **options)
    return dynamic_field(default, numeric.export, numeric=numeric)


def read_axes(value: Any, label: str) -> Axes:
    """Return `value` in a hashable form."""
    try:
        if np.ndim(value) > 0:
            return tuple(map(operator.index, value))
        return None if value is None else operator.index(value)
    except TypeError:
        message = f"{label} must be an integer or a sequence of integers, got {value!r}."
        raise ValueError(message) from None


def is_inexact_in_float32(value: PyTree) -> bool:
    concrete = [np.asarray(leaf) for leaf in jax.tree.leaves(value) if is_concrete(leaf)]
    return any((leaf != leaf.astype("c8")).any() for leaf in concrete)


def _can_broadcast(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, expected) for size, expected in pairs)


def align_per_vector(
    value: Array, shape: Sequence[int], axes: Sequence[int] | None, label: str, leaf_name: str
) -> Array:
    """Reshape `value` like a reduction over `axes`. It may omit those axes or keep them."""
    axes = range(len(shape)) if axes is None else axes
    batch_shape = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    reduced_shape = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    if value.size == 1:
        return value.reshape(())
    if value.ndim == len(shape) and _can_broadcast(value.shape, reduced_shape):
        return value
    if _can_broadcast(value.shape, batch_shape):
        return jnp.broadcast_to(value, batch_shape).reshape(reduced_shape)
    raise ValueError(
        f"{label} has shape {value.shape}, which does not broadcast to {batch_shape}, one value "
        f"for each vector of {leaf_name}. `axis=` or `per=` selects the vectors."
    )


def get_leaf_values(value: PyTree, tree: FlatTree, indices: Sequence[int], label: str) -> list[Any]:
    """Return the part of a per-entry field that belongs to each leaf in `indices`."""
    field = FlatTree.from_tree(value, lists_are_arrays=False)
    by_path = dict(zip(field.names, field.leaves, strict=True))
    if "" in by_path:
        return [by_path[""]] * len(indices)
    if missing := [i for i in indices if tree.names[i] not in by_path]:
        raise ValueError(
            f"{label} is a tree with no value for {tree.describe_leaf(missing[0])}. "
            f"Its paths: {', '.join(field.names)}."
        )
    return [by_path[tree.names[i]] for i in indices]


def align_per_entry(value: Array, leaf: Array, label: str, leaf_name: str) -> Array:
    """Give `value` the rank of `leaf`, without broadcasting it to the full shape."""
    if not _can_broadcast(value.shape, leaf.shape):
        raise ValueError(
            f"{label} has shape {value.shape}, which does not broadcast to {leaf_name} "
            f"of shape {leaf.shape}."
        )
    if is_complex(value.dtype) and not is_complex(leaf.dtype):
        raise ValueError(f"{label} is complex, but {leaf_name} is real.")
    if is_complex(leaf.dtype):
        value = value.astype(np.result_type(value.dtype, np.complex64))
    return value.reshape((1,) * (leaf.ndim - value.ndim) + value.shape)
