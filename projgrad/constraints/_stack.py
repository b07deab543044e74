"""Running a kernel once for many small leaves of the same type.

XLA compiles and launches every leaf's operations separately. For a small leaf, that costs more
than the arithmetic, and more than a copy.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from projgrad._core.pytrees import PyTree
from projgrad._kernels.batching import map_same_type
from projgrad.sets._binding import Group

_MAX_STACKED_SIZE = 2**14
"""The largest leaf that is stacked."""

_MAX_BATCH_SIZE = 2**26
"""The most entries that `run_batched` projects at once, which bounds its scratch memory."""


@jax.jit
def _index_rows(stacked: PyTree, row: Array) -> PyTree:
    options: Any = {"keepdims": False, "allow_negative_indices": False}
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, row, **options), stacked)


class Stack(NamedTuple):
    """Groups of the same types. With several, their arrays have a leading axis for the groups."""

    groups: Sequence[Group]
    operands: PyTree = None
    """Their sets and their leaves."""

    def gather(self, get_part: Callable[[Group], PyTree]) -> PyTree:
        if len(self.groups) == 1:
            return get_part(self.groups[0])
        parts = map(get_part, self.groups)
        return jax.tree.map(lambda *leaves: jnp.stack(lax.optimization_barrier(leaves)), *parts)

    def scatter(self, stacked: PyTree) -> list[tuple[Group, PyTree]]:
        if len(self.groups) == 1:
            return [(self.groups[0], stacked)]
        # With its row as a variable, each leaf's loop is the same code, which XLA compiles once.
        rows = lax.optimization_barrier([np.int32(row) for row in range(len(self.groups))])
        return [(g, _index_rows(stacked, row)) for g, row in zip(self.groups, rows, strict=True)]

    def index_leaves(self, leaves: Sequence[Array]) -> dict[int, Array]:
        """Return the leaves of each group, by their indices in the tree."""
        parts = (group.index_leaves(part) for group, part in self.scatter(leaves))
        return {index: leaf for part in parts for index, leaf in part.items()}

    def run(self, kernel: Callable[..., Any], *args: PyTree) -> Any:
        def run_group(bound_set: Any, arrays: tuple[Array, ...], *args: PyTree) -> Any:
            group = dataclasses.replace(self.groups[0], set=bound_set, arrays=arrays)
            return group.run(kernel, *args)

        return (jax.vmap(run_group) if len(self.groups) > 1 else run_group)(*self.operands, *args)


def _get_signature(group: Group, inputs: PyTree) -> tuple[Hashable, int]:
    """Return what two groups must share to run as one batch, and their largest array's size."""
    leaves, structure = jax.tree.flatten((group.set, group.arrays, inputs))
    types = tuple(map(jax.typeof, leaves))
    return (structure, types, group.axes, group.is_per_shard), max(kind.size for kind in types)


def stack_groups(
    groups: Sequence[Group], get_inputs: Callable[[Group], PyTree], *, include_boxes: bool = False
) -> list[Stack]:
    """Partition `groups` by the types of their sets, their leaves and their other inputs.

    A box with no statistics fuses into the optimizer's own loop over each leaf, so by default it is
    not stacked.
    """
    partition = defaultdict(list)
    for group in groups:
        key: Hashable = group.indices
        if group.set.is_jittable and (include_boxes or not group.set.is_separable):
            signature, size = _get_signature(group, get_inputs(group))
            key = signature if size <= _MAX_STACKED_SIZE else key
        partition[key].append(group)
    stacks = map(Stack, partition.values())
    return [s._replace(operands=s.gather(lambda group: (group.set, group.arrays))) for s in stacks]


def run_batched(kernel: Callable[..., Any], stacks: Sequence[Stack], inputs: Sequence[Any]) -> list:
    """Return `stack.run(kernel, input)` for each pair. Leaves of one type share their loops."""
    partition, sizes = defaultdict(list), {}
    for index, (stack, value) in enumerate(zip(stacks, inputs, strict=True)):
        group, *others = stack.groups
        key: Hashable = index
        if not others and group.set.is_jittable and group.set.has_control_flow:
            key, size = _get_signature(group, value)
            sizes[key] = size
        partition[key].append(index)
    results: dict[int, Any] = {}
    for key, indices in partition.items():
        count = max(_MAX_BATCH_SIZE // sizes.get(key, 1), 1)
        for batch in (indices[i : i + count] for i in range(0, len(indices), count)):

            def run(operands: PyTree, value: Any, stack: Stack = stacks[batch[0]]) -> Any:
                return stack._replace(operands=operands).run(kernel, value)

            outputs = map_same_type(run, [(stacks[i].operands, inputs[i]) for i in batch])
            results |= zip(batch, outputs, strict=True)
    return [results[index] for index in range(len(stacks))]
