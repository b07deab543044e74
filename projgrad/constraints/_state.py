"""The optimizer state of `constrain` and `project_onto`, in format 2."""

from typing import Any, NamedTuple

import jax
import optax
from jax import Array

from projgrad._core.pytrees import PyTree
from projgrad.sets._base import SetState


class Diagnostics(NamedTuple):
    """What one constraint did. In `get_diagnostics`, each field is a scalar.

    Attributes:
        active_fraction: The fraction of vectors that the last projection changed. For a box, the
            fraction of entries on a bound, measured with `input_violation`. For a penalty, the
            fraction of entries, groups, singular values or differences that are zero.
        iteration_count: The iterations of the last projection onto an iterative set, or 0.
        skipped_step_count: How often a vector kept its value because its projection failed.
        input_violation: The violation of the parameters that came into the last measured step.
            If it is not 0 up to rounding, they were changed after the constraint.
    """

    active_fraction: Array
    iteration_count: Array
    skipped_step_count: Array
    input_violation: Array


class Statistics(NamedTuple):
    """The running means of `constrain`, with one value for each constrained vector."""

    update_norm: Array
    """The L1 norm of the inner optimizer's update."""
    gradient_norm: Array
    """The L1 norm of the corrected gradient."""
    normal_gradient: Array
    """The component of the negative gradient along the outward normal."""
    multiplier: Array | None = None
    """The Lagrange multiplier of an L2 ball."""
    is_frozen: Array | None = None
    """For a joint L2 ball or sphere, which leaves had no update in the last step."""


class PenaltyStatistics(NamedTuple):
    """What `constrain` keeps for a penalty. An elementwise penalty needs no norms."""

    step_count: Array
    """The steps since the penalty's state was created, which set its averaging window."""
    update_norm: Array | None = None
    gradient_norm: Array | None = None


class GroupState(NamedTuple):
    """The state of one constraint. A field that it does not need is None."""

    statistics: Any = None
    """`Statistics`, `PenaltyStatistics` or None."""
    set_state: SetState | None = None


class ProjectOntoState(NamedTuple):
    """The state of `project_onto`.

    Attributes:
        step: The number of updates so far.
        groups: The state of each constraint, by the path of its leaf or by its joint pattern.
        diagnostics: Arrays with an entry for each key of `groups`, in sorted order. Read them
            with `get_diagnostics`.
    """

    step: Array
    groups: dict[str, GroupState]
    diagnostics: Diagnostics | None


class ConstrainState(NamedTuple):
    """The state of `constrain`.

    Attributes:
        step: The number of updates so far.
        groups: As in `ProjectOntoState`.
        diagnostics: As in `ProjectOntoState`.
        multipliers: A tree like the parameters, so that frameworks shard it as they do those. It
            has `optax.MaskedNode()` for each leaf that needs no multiplier of its own size.
        inner_state: The state of the wrapped optimizer.
    """

    step: Array
    groups: dict[str, GroupState]
    diagnostics: Diagnostics | None
    multipliers: PyTree
    inner_state: optax.OptState


def find_nodes(tree: PyTree, types: tuple[type, ...]) -> list[Any]:
    """Return the outermost nodes of `tree` that are instances of `types`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, types))
    return [node for node in nodes if isinstance(node, types)]
