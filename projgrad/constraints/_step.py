"""What `constrain` and `project_onto` share: reading arguments, and managing group state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from projgrad._core.dtypes import is_complex
from projgrad._core.pytrees import FlatTree, PyTree
from projgrad._kernels.vectors import Vectors
from projgrad.constraints._state import GroupState
from projgrad.sets._binding import Group

MIGRATION_ADVICE = "Convert the state with pg.migrate_state(state, tx, params)."


def read_params(params: PyTree, caller: str) -> FlatTree:
    if params is None:
        raise ValueError(f"{caller} needs the parameters: call update(updates, state, params).")
    if isinstance(params, optax.LookaheadParams):
        raise ValueError(
            f"{caller} cannot go around or after optax.lookahead, whose two copies of the "
            "parameters share one gradient. Put it inside: optax.lookahead(pg.constrain(...), ...)."
        )
    return FlatTree.from_tree(params, lists_are_arrays=False)


def read_updates(updates: PyTree, params: FlatTree, caller: str) -> FlatTree:
    """Return the updates, with one leaf for each leaf of `params`."""
    try:
        leaves = params.structure.flatten_up_to(updates)
    except ValueError as error:
        raise ValueError(
            f"{caller} needs updates with the structure of the parameters. "
            "If they come from direct_loss_grad, put that first in the chain."
        ) from error
    return FlatTree(params.names, leaves, params.structure)


def get_group_updates(group: Group, updates: FlatTree) -> tuple[Array, ...]:
    """Return the validated updates of the group's leaves."""
    arrays = []
    for i, x in zip(group.indices, group.arrays, strict=True):
        update: Any = None if updates.leaves[i] is None else jnp.asarray(updates.leaves[i])
        name, shape = updates.describe_leaf(i), getattr(update, "shape", None)
        if shape != x.shape:
            raise ValueError(f"{name} has shape {x.shape}, but its update {shape}.")
        if is_complex(update.dtype) and not is_complex(x.dtype):
            raise ValueError(f"{name} is real, but its update is complex.")
        arrays.append(update)
    return tuple(arrays)


def check_state(
    state: Any,
    state_type: type,
    groups: Sequence[Group],
    init_group: Callable[[Any, Vectors], GroupState],
) -> None:
    """Raise unless `state` has the entries and shapes that `init_group` gives for `groups`."""
    if not isinstance(state, state_type) or not isinstance(state.groups, Mapping):  # type: ignore[attr-defined]
        paths = ", ".join(group.key for group in groups)
        raise ValueError(
            f"The constraints on {paths} need a {state_type.__name__} of format 2, got "
            f"{type(state).__name__}. {MIGRATION_ADVICE}"
        )
    actual = state.groups  # type: ignore[attr-defined]
    if keys := {group.key for group in groups} ^ set(actual):
        missing = "rule" if min(keys) in actual else "optimizer state"
        raise ValueError(
            f'"{min(keys)}" has no {missing}. The rules must cover the same leaves as the state, '
            f"at every step. {MIGRATION_ADVICE}"
        )
    for group in groups:
        expected_state, actual_state = group.infer_shapes(init_group), actual[group.key]
        if group.set.is_separable and not group.set.is_penalty and actual_state.statistics is None:
            expected_state = expected_state._replace(statistics=None)
        shapes = [list(map(jnp.shape, jax.tree.leaves(s))) for s in (expected_state, actual_state)]
        if shapes[0] != shapes[1] or type(expected_state[0]) is not type(actual_state[0]):
            raise ValueError(
                f'The optimizer state of "{group.key}" has shapes {shapes[1]}, but its rule needs '
                f"{shapes[0]}. {MIGRATION_ADVICE}"
            )
