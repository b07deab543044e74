"""Binding a set to the leaves and axes that it constrains, and running kernels on them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from projgrad._core.dtypes import get_working_dtype, is_complex
from projgrad._core.pytrees import FlatTree, PyTree, is_number_list
from projgrad._core.sharding import get_partition, get_possibly_varying_axes, run_with_auto_axes
from projgrad._core.tracing import call_with_cache
from projgrad._core.validation import is_concrete
from projgrad._kernels.solution import EMPTY
from projgrad._kernels.vectors import Vectors
from projgrad.sets._fields import align_per_entry, align_per_vector, get_leaf_values


@dataclasses.dataclass(frozen=True)
class Group:
    """The leaves of `tree` that one constraint couples."""

    set: Any
    """An `AbstractSet`. After `bind_group`, its numeric fields are aligned with `arrays`."""
    tree: FlatTree
    indices: tuple[int, ...]
    arrays: tuple[Array, ...]
    axes: tuple[int, ...] | None = None
    is_per_shard: bool = False
    """Whether the user declared that, inside `shard_map`, each device holds whole vectors."""
    pattern: str = "*"
    rule: Any = None
    """The set as the user gave it."""

    @property
    def key(self) -> str:
        """The key of the group's optimizer state: its leaf's path, or its joint pattern."""
        return (len(self.indices) == 1 and self.tree.names[self.indices[0]]) or self.pattern

    @property
    def name(self) -> str:
        """The name of the leaves in an error message."""
        is_single = len(self.indices) == 1
        return self.tree.describe_leaf(self.indices[0]) if is_single else "the joint leaves"

    @property
    def vector_length(self) -> int:
        return Vectors(self.arrays, self.axes, ()).length

    def run[T](self, kernel: Callable[..., T], *args: Any) -> T:
        """Call `kernel(set, vectors, *args)`, compiled once for all groups of the same types.

        In its result, a non-empty plain list or tuple has an array or a scalar for each leaf. On a
        mesh, an array whose shape ends in `vectors.reduced_shape` is partitioned like the vectors.
        """
        is_local = self.is_per_shard or self.set.is_separable
        if not is_local and (axes := get_possibly_varying_axes(self.arrays)):
            raise ValueError(
                f"{self.set.name} would see only one shard of its input, which may vary along "
                f"the axes {axes} of shard_map or pmap. Call it outside them, where sharded arrays "
                "work as they are. If each device holds whole vectors, use pg.sets.PerShard(set)."
            )
        if self.set.is_jittable:
            return _call_jitted(kernel, self.axes, self.set, self.arrays, *args)
        call, operands = functools.partial(_call, kernel, self.axes, self.set), (self.arrays, *args)
        if not (self.set.has_control_flow and is_concrete(operands)):
            return call(*operands)
        # A loop around a user's `project` method is a new closure in each eager call.
        return call_with_cache(_apply, [(call, *operands)], *operands)

    def get_field_values(self, name: str, value: PyTree) -> list[Any]:
        """Return the part of `value`, the per-entry field `name`, that belongs to each leaf."""
        root = self.tree.structure
        if (name, root.node_data() and root.node_data()[0]) in self.set._sequence_fields and len(
            value
        ) == len(root.children()):
            # As in Optax, a sequence of numbers that matches the input has a value for each item.
            return [value[int(self.tree.names[i].split("/")[0])] for i in self.indices]
        return get_leaf_values(value, self.tree, self.indices, f"{self.set.name}'s {name}")

    def infer_shapes(self, kernel: Callable[..., Any]) -> Any:
        """Return the shapes of `run(kernel)`, without running it."""
        if self.set.is_jittable:
            return _call_jitted.eval_shape(kernel, self.axes, self.set, self.arrays)
        return jax.eval_shape(functools.partial(self.run, kernel))

    def index_leaves(self, leaves: Sequence[Array]) -> dict[int, Array]:
        return dict(zip(self.indices, leaves, strict=True))


def _apply[T](fn: Callable[..., T], *args: Any) -> T:
    return fn(*args)


def _call[T](kernel: Callable[..., T], axes: Any, bound_set: Any, arrays: Any, *args: Any) -> T:
    # Kernels select NaN for invalid input, so the unselected constant must not raise.
    with jax.debug_nans(False):
        return kernel(bound_set, Vectors.from_arrays(arrays, axes), *args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _call_jitted(
    kernel: Callable[..., Any], axes: Any, bound_set: Any, arrays: Any, *args: Any
) -> Any:
    def get_spec(result: Any) -> Any:
        if type(result) in (list, tuple):
            pairs = zip(result, arrays, strict=False)
            return type(result)(PartitionSpec(*get_partition(x)[: y.ndim]) for y, x in pairs)
        if (
            axes is None
            or result.shape[-arrays[0].ndim :] != Vectors(arrays, axes, ()).reduced_shape
        ):
            return PartitionSpec()
        kept = [None if i in axes else part for i, part in enumerate(get_partition(arrays[0]))]
        return PartitionSpec(*[None] * (result.ndim - len(kept)), *kept)

    def get_specs(results: Any) -> Any:
        return jax.tree.map(get_spec, results, is_leaf=lambda node: type(node) in (list, tuple))

    call = functools.partial(_call, kernel, axes)
    return run_with_auto_axes(call, get_specs, bound_set, arrays, *args)


def _read_leaf(tree: FlatTree, index: int, constraint: Any) -> Array:
    """Return a leaf as an inexact array. Python numbers have no dtype, so 2 means 2.0."""
    leaf, leaf_name = tree.leaves[index], tree.describe_leaf(index)
    if isinstance(leaf, int) or is_number_list(leaf):
        leaf = np.asarray(leaf) * 1.0
    dtype = type(leaf) if isinstance(leaf, float | complex) else getattr(leaf, "dtype", None)
    if dtype is None or not jnp.issubdtype(dtype, jnp.inexact):
        raise ValueError(
            f"{constraint.name} needs floating-point numbers, but {leaf_name} is "
            f"{dtype or type(leaf).__name__}. Cast it, or exempt it with a None rule."
        )
    if is_complex(dtype) and not constraint.supports_complex:
        raise ValueError(f"{constraint.name} needs real numbers, but {leaf_name} is complex.")
    return jnp.asarray(leaf)


def _align_fields(group: Group) -> Any:
    """Return the set with its numeric fields in the working dtype, shaped for the leaves."""
    working, fields = get_working_dtype(x.dtype for x in group.arrays), {}
    for field in dataclasses.fields(group.set):
        numeric, value = field.metadata.get("numeric"), getattr(group.set, field.name)
        if numeric is None or value is None:
            continue
        value, label = numeric.export(value), f"{group.set.name}'s {field.name}"
        if numeric.is_per_entry:
            parts = group.get_field_values(field.name, value)
            leaves = (
                align_per_entry(numeric.cast(part, working), x, label, group.tree.describe_leaf(i))
                for part, x, i in zip(parts, group.arrays, group.indices, strict=True)
            )
            value = Vectors(tuple(leaves), group.axes, ())
        else:
            value = numeric.cast(value, working)
            value = align_per_vector(value, group.arrays[0].shape, group.axes, label, group.name)
        fields[field.name] = value
    return group.set._replace(**fields)


def bind_group(constraint: Any, tree: FlatTree, indices: Sequence[int]) -> list[Group]:
    """Validate the leaves at `indices` as one input of `constraint`. Empty input has no group."""
    if not indices:
        return []
    arrays = tuple(_read_leaf(tree, i, constraint) for i in indices)
    group = Group(constraint, tree, tuple(indices), arrays)
    axes = constraint.get_vector_axes(arrays[0].ndim, group.name)
    if len(indices) > 1 and (constraint.requires_single_array or axes is not None):
        raise ValueError(
            f"{constraint!r} applies to one array, but got {len(indices)} leaves as one vector. "
            f'To constrain each leaf on its own, pass {{"*": {constraint.name}(...)}}.'
        )
    group = dataclasses.replace(group, axes=axes)
    aligned = _align_fields(group)
    constraint.check_input(group)
    return [dataclasses.replace(group, set=aligned)] if any(x.size for x in arrays) else []


def _project(bound_set: Any, x: Vectors) -> dict[str, Any]:
    z, status = bound_set.project_with_status(x)
    if jax.device_count() > 1:
        # On automatic axes, the compiler gives the result the sharding of its last operands.
        z = x.where(x.map(jnp.isnan), z)
    leaves = z.round_to_stored_between(*bound_set.get_rounding_bounds(z)).cast_to_stored()
    return {"leaves": leaves, "status": status}


def compute_group_violation(bound_set: Any, x: Vectors) -> Array:
    return jnp.max(bound_set.compute_violation(x), initial=0)


def project_groups(tree: FlatTree, groups: Sequence[Group]) -> PyTree:
    projected: dict[int, Array] = {}
    for group in groups:
        result = group.run(_project)
        if result["status"] is not None and is_concrete(result["status"]):
            group.set.check_status(np.asarray(result["status"]), group)
        projected |= group.index_leaves(result["leaves"])
    return tree.replace_leaves(projected)


def check_not_empty(groups: Sequence[Group]) -> None:
    """Raise if the projection of a group's concrete arrays finds its set empty."""
    for group in groups:
        if group.set.may_be_empty and is_concrete((group.set, group.arrays)):
            status = group.run(_project)["status"]
            if is_concrete(status) and np.any(np.asarray(status) == EMPTY):
                group.set.check_status(np.asarray(status), group)


def compute_max_violation(groups: Sequence[Group]) -> Array:
    values = [group.run(compute_group_violation) for group in groups] or [
        jnp.zeros((), jnp.float32)
    ]
    dtype = get_working_dtype(value.dtype for value in values)
    return functools.reduce(jnp.maximum, (value.astype(dtype) for value in values))
