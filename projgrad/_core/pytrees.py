"""Reading a user's pytree as named leaves."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type PyTree = Any


def is_number_list(node: Any) -> bool:
    """Return whether `node` is a nested list of numbers, such as `[[1, 0], [0, 1]]`."""
    return (
        type(node) in (list, tuple)
        and len(node) > 0
        and all(isinstance(x, int | float | complex | np.number) or is_number_list(x) for x in node)
    )


def as_arrays(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.asarray, tree, is_leaf=is_number_list)


def _is_flax_wrapper(node: Any) -> bool:
    """Return whether `node` is an `nnx.Variable` or a Linen box, without importing Flax."""
    names = (c.__name__ for c in type(node).__mro__ if c.__module__.startswith("flax."))
    return not {"Variable", "AxisMetadata"}.isdisjoint(names)


def flatten_with_names(
    tree: PyTree, is_leaf: Callable[[Any], bool] = lambda _: False
) -> tuple[list[str], list[Any], Any]:
    """Return the path of each leaf, such as `dense/kernel`, the leaves and the structure."""
    wrapper_paths = set()

    def visit(path: tuple, node: Any) -> bool:
        if _is_flax_wrapper(node):
            wrapper_paths.add(path)
        return is_leaf(node)

    pairs, structure = jax.tree.flatten_with_path(tree, visit, is_leaf_takes_path=True)
    # Flax wraps a parameter in some of its APIs only, so the wrapper's field is not in the name.
    paths = (path[:-1] if path[:-1] in wrapper_paths else path for path, _ in pairs)
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]
    return names, [leaf for _, leaf in pairs], structure


@dataclass(frozen=True)
class FlatTree:
    """The leaves of a pytree with their paths, such as `dense/kernel`."""

    names: Sequence[str]
    leaves: Sequence[Any]
    structure: Any

    @classmethod
    def from_tree(cls, tree: PyTree, *, lists_are_arrays: bool = True) -> FlatTree:
        # A tuple is always a tree, as it is for a function under `jax.jit`.
        def is_array(node: Any) -> bool:
            return lists_are_arrays and type(node) is list and is_number_list(node)

        return cls(*flatten_with_names(tree, is_array))

    def replace_leaves(self, replacements: Mapping[int, Any]) -> PyTree:
        """Return the tree with the leaves at the indices of `replacements` replaced."""
        leaves = [replacements.get(i, leaf) for i, leaf in enumerate(self.leaves)]
        return self.structure.unflatten(leaves)

    def describe_leaf(self, index: int) -> str:
        """Return the name of a leaf for an error message."""
        return f'"{self.names[index]}"' if self.names[index] else "the input"
