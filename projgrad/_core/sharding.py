"""Reading the shardings of arrays, and running code that has no sharding rules."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from projgrad._core.pytrees import PyTree


def _get_types(tree: PyTree) -> list[Any]:
    leaves = jax.tree.leaves(tree)
    return [jax.typeof(x) for x in leaves if isinstance(x, Array | jax.ShapeDtypeStruct)]


def get_varying_axes(tree: PyTree) -> tuple[Hashable, ...]:
    """Return the enclosing `shard_map`'s axes along which some leaf is typed as varying."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return tuple(a for a in axes if any(a in t.manual_axis_type.varying for t in _get_types(tree)))


def get_possibly_varying_axes(tree: PyTree) -> list[Hashable]:
    """Return the axes along which devices may hold different parts of these arrays.

    Under `pmap` and `check_vma=False` nothing is typed as varying, not even the device's own index.
    """
    mesh = jax.sharding.get_abstract_mesh()
    axes = [axis for axis in mesh.manual_axes if mesh.shape[axis] > 1]
    return [
        a for a in axes if a in get_varying_axes(tree) or not get_varying_axes(lax.axis_index(a))
    ]


def cast_to_varying(tree: PyTree, axes: Sequence[Hashable]) -> PyTree:
    """Type every leaf as varying along these axes."""

    def cast(x: Any) -> Any:
        missing = tuple(axis for axis in axes if axis not in get_varying_axes(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)


def get_explicit_mesh(tree: PyTree) -> Any:
    """Return the current mesh, or else that of the leaves, if it has explicit axes."""
    current = jax.sharding.get_abstract_mesh()
    meshes = [t.sharding.mesh for t in _get_types(tree)] if current.empty else [current]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def get_partition(x: Array) -> tuple[Any, ...]:
    """Return the explicit mesh axes that partition each axis of `x`."""
    parts = tuple(jax.typeof(x).sharding.spec)
    return parts + (None,) * (x.ndim - len(parts))


def _enter_mesh(mesh: Any) -> contextlib.AbstractContextManager:
    has_no_mesh = jax.sharding.get_abstract_mesh().empty
    return jax.sharding.use_abstract_mesh(mesh) if has_no_mesh else contextlib.nullcontext()


def run_with_auto_axes(
    fn: Callable[..., Any], get_specs: Callable[[PyTree], PyTree], *args: Any
) -> Any:
    """Call `fn` with explicit mesh axes made automatic. It must close over no array.

    `get_specs` gives the partition of each output, from their shapes.
    """
    mesh = get_explicit_mesh(args)
    if mesh is None:
        return fn(*args)

    def call(out_sharding: PyTree) -> Any:
        return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=out_sharding)

    with _enter_mesh(mesh):
        return call(get_specs(jax.eval_shape(call(PartitionSpec()), *args)))(*args)


def run_replicated(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that indexes replicated arrays, which fails under an explicit `vmap`."""
    return functools.partial(run_with_auto_axes, fn, lambda _: PartitionSpec())


def run_per_shard(
    fn: Callable[..., Any], leading: Sequence[Any], replicated: PyTree, *args: Any
) -> Any:
    """Call `fn(replicated, *args)` on each shard of the leading axes, with other axes gathered.

    `leading` is their explicit partition, in `args` and in the results. Each device runs its own
    loops, and `fn` needs no sharding rules. It must close over no array, and has no derivative.
    """
    mesh = get_explicit_mesh(args)
    if mesh is None or not any(part for x in jax.tree.leaves(args) for part in get_partition(x)):
        return fn(replicated, *args)
    parts, (leaves, structure) = PartitionSpec(*leading), jax.tree.flatten(replicated)

    def run_local(arrays: dict[int, Array], args: tuple) -> Any:
        return fn(
            jax.tree.unflatten(structure, [arrays.get(*pair) for pair in enumerate(leaves)]), *args
        )

    @jax.jit
    def call(arrays: dict[int, Array], args: tuple) -> Any:
        with _enter_mesh(mesh):
            mapped = jax.shard_map(
                run_local, out_specs=parts, axis_names=set(mesh.explicit_axes), check_vma=False
            )
            return mapped(
                jax.sharding.reshard(arrays, NamedSharding(mesh, PartitionSpec())),
                jax.sharding.reshard(args, NamedSharding(mesh, parts)),
            )

    return call({i: x for i, x in enumerate(leaves) if isinstance(x, Array)}, args)
