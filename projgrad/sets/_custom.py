"""Objects with only a `project` method, and binding any set to leaves."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array

from projgrad._core.dataclass import dynamic_field
from projgrad._core.dtypes import cast_to_working
from projgrad._core.pytrees import FlatTree
from projgrad._kernels.vectors import Vectors
from projgrad.sets._base import AbstractSet, AxisFreeSet
from projgrad.sets._binding import Group


@runtime_checkable
class Set(Protocol):
    """Any object with a `project` method is a set. Subclass `AbstractSet` to get axes too.

    Under a rule it gets one array. As the constraint of a whole tree or inside `Jointly`,
    it gets the tree, with None for the leaves that it does not cover. It may also have a
    `violation(x)` method; without one, the violation is `max(abs(x - project(x)))`.

    Examples:
        >>> class ZeroMean:
        ...     def project(self, x):
        ...         return x - x.mean()
        >>> pg.project({"w": jnp.array([1.0, 3.0])}, {"w": ZeroMean()})
        {'w': Array([-1.,  1.], dtype=float32)}
    """

    def project(self, x: Any) -> Any:
        """Return the point of the set nearest to `x`, in the same shape."""


def is_set(value: Any) -> bool:
    return isinstance(value, Set) and not isinstance(value, type)


class _SetAdapter(AxisFreeSet):
    """Gives an object with a `project` method the interface of `AbstractSet`."""

    supports_complex, is_jittable, has_control_flow = True, False, False

    inner: Any = dynamic_field()
    tree: FlatTree = dynamic_field()
    indices: Sequence[int] = dynamic_field()

    @property
    def name(self) -> str:
        return type(self.inner).__name__

    def _to_argument(self, x: Vectors) -> Any:
        arrays = x.cast_to_stored()
        if len(arrays) == 1:
            return arrays[0]
        masked = dict.fromkeys(range(len(self.tree.leaves)))
        return self.tree.replace_leaves(masked | dict(zip(self.indices, arrays, strict=True)))

    def project_vectors(self, x: Vectors) -> Vectors:
        try:
            leaves = jax.tree.leaves(self.inner.project(self._to_argument(x)))
        except (TypeError, AttributeError) as error:
            if len(x.leaves) > 1:
                error.add_note(
                    f"{self.name}.project got a whole tree. For each array on its own, pass a "
                    f'rule such as {{"*": {self.name}(...)}}.'
                )
            raise
        actual, expected = [jnp.shape(z) for z in leaves], [leaf.shape for leaf in x.leaves]
        if actual != expected:
            raise ValueError(
                f"{self.name}.project must keep the shapes {expected} of "
                f"{self.tree.describe_leaf(self.indices[0])}, but returned {actual}."
            )
        z = x.replace_leaves([cast_to_working(jnp.asarray(leaf), x.dtype) for leaf in leaves])
        return z.map(lambda leaf, v: leaf.astype(v.dtype), x)

    def get_rounding_bounds(self, z: Vectors, previous: Vectors | None = None) -> tuple[Any, Any]:
        # Only the two endpoints of the step are known to be feasible.
        return super().get_rounding_bounds(z) if previous is None else (previous, z)

    def compute_violation(self, x: Vectors) -> Array:
        if hasattr(self.inner, "violation"):
            return jnp.asarray(self.inner.violation(self._to_argument(x))).astype(x.dtype)
        return super().compute_violation(x)


class PerShard(AxisFreeSet):
    """Declares that, inside `shard_map` or `pmap`, each device holds whole vectors of `set`.

    Use it where only the `per` axes are partitioned, as in a batch of examples, or where every
    device has its own copy. Without it, a set that couples entries raises there.

    Args:
        set: The set to apply to each device's shard.

    Raises:
        ValueError: If `set` has no `project` method.

    Examples:
        >>> sparsemax = PerShard(pg.sets.Simplex(axis=-1)).project
        >>> mesh = jax.make_mesh((1,), ("batch",))
        >>> sharding = jax.NamedSharding(mesh, jax.P("batch"))
        >>> scores = jax.device_put(jnp.array([[1.0, 0.5]]), sharding)
        >>> print(jax.jit(jax.shard_map(sparsemax, mesh=mesh, out_specs=jax.P("batch")))(scores))
        [[0.75 0.25]]
    """

    set: Set = dynamic_field()

    def __post_init__(self) -> None:
        if not is_set(self.set):
            raise ValueError(f"PerShard takes a set, got {self.set!r}.")

    def bind(self, tree: FlatTree, indices: Sequence[int]) -> list[Group]:
        return [replace(group, is_per_shard=True) for group in bind_set(self.set, tree, indices)]

    def project_vectors(self, x: Vectors) -> Vectors:
        raise NotImplementedError("`bind` replaces PerShard by its set.")


def as_abstract_set(value: Set, tree: FlatTree, indices: Sequence[int]) -> AbstractSet:
    if isinstance(value, AbstractSet) and type(value).project is AbstractSet.project:
        return value
    return _SetAdapter(value, tree, indices)


def bind_set(value: Set, tree: FlatTree, indices: Sequence[int]) -> list[Group]:
    """Bind any set to the leaves at `indices`, as one input."""
    constraint = as_abstract_set(value, tree, indices)
    parts = [[index] for index in indices] if constraint.is_separable else [indices]
    return [replace(group, rule=value) for part in parts for group in constraint.bind(tree, part)]
