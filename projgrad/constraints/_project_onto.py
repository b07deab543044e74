"""The Euclidean projection as the last transformation of an Optax chain."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from projgrad._core.pytrees import PyTree
from projgrad._kernels.vectors import Vectors
from projgrad.constraints import _diagnostics
from projgrad.constraints._rounding import (
    Projected,
    Proposal,
    StepResult,
    apply_update,
    as_vectors,
    compute_feasible_update,
    project_proposal,
)
from projgrad.constraints._rules import Constraints, check_constraints, resolve_constraints
from projgrad.constraints._stack import run_batched, stack_groups
from projgrad.constraints._state import GroupState, ProjectOntoState
from projgrad.constraints._step import check_state, get_group_updates, read_params, read_updates
from projgrad.sets._binding import check_not_empty


def _init_group(bound_set: Any, x: Vectors) -> GroupState:
    if bound_set.is_penalty:
        raise ValueError(
            f"project_onto cannot minimize the penalty {bound_set.name}, which needs the gradient. "
            "Use pg.constrain(optimizer, rules)."
        )
    return GroupState(set_state=bound_set.init_state(x))


def _propose_step(
    bound_set: Any, x: Vectors, update: Sequence[Array], state: GroupState
) -> Proposal:
    return Proposal(apply_update(x, as_vectors(update, x)).leaves, state.set_state)


def _finish_step(
    bound_set: Any, x: Vectors, proposal: Proposal, projected: Projected
) -> StepResult:
    return compute_feasible_update(bound_set, x, proposal, projected)[0]


def project_onto(
    constraints: Constraints, *, diagnostics_interval: int | None = 100
) -> optax.GradientTransformationExtraArgs:
    """Replace updates by `P(params + updates) - params`. It goes last in a chain.

    Parameters that start feasible stay so after `optax.apply_updates`, in their own dtype.
    After SGD or momentum, and for boxes after any elementwise optimizer, the limit is the
    constrained optimum. After an adaptive optimizer on other sets it is not: use `constrain`.

    Args:
        constraints: As in `project`. A function of the step gets 0 at the first update.
        diagnostics_interval: As in `constrain`.

    Returns:
        A transformation whose `update` needs `params`.

    Raises:
        ValueError: If a rule is invalid or is a penalty, or this follows a line search.

    Examples:
        >>> tx = optax.chain(optax.sgd(1.0), pg.project_onto(pg.sets.NonNegative()))
        >>> params = jnp.array([1.0, 1.0])
        >>> updates, _ = tx.update(jnp.array([3.0, 0.5]), tx.init(params), params)
        >>> optax.apply_updates(params, updates)
        Array([0. , 0.5], dtype=float32)
    """
    check_constraints(constraints)
    _diagnostics.check_interval(diagnostics_interval)

    def init(params: PyTree) -> Any:
        tree, step = read_params(params, "project_onto"), jnp.zeros((), jnp.int32)
        if not tree.leaves:  # `optax.tree_map_params` needs a prefix of every state.
            return ProjectOntoState(step, step, step)  # type: ignore[arg-type]
        groups = resolve_constraints(constraints, tree, 0)
        check_not_empty(groups)
        states = {g.key: g.run(_init_group) for g in groups}
        return ProjectOntoState(step, states, _diagnostics.init_diagnostics(len(states)))

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        if "value_fn" in extra_args:
            raise ValueError(
                "project_onto cannot follow optax.lbfgs or a line search, which value_fn= is for: "
                "they evaluate and store a step that the projection then changes. Use "
                "pg.constrain with a first-order optimizer."
            )
        tree = read_params(params, "project_onto")
        if not tree.leaves:
            return updates, state
        steps = read_updates(updates, tree, "project_onto")
        groups = resolve_constraints(constraints, tree, state.step)
        check_state(state, ProjectOntoState, groups, _init_group)
        diagnostics = _diagnostics.measure_inputs(
            state.diagnostics, groups, state.step, diagnostics_interval
        )

        def get_inputs(group: Any) -> tuple:
            return get_group_updates(group, steps), state.groups[group.key]

        results = []
        leaves: dict[int, Array] = {}
        states: dict[str, GroupState] = {}
        stacks = stack_groups(groups, get_inputs)
        proposals = [stack.run(_propose_step, *stack.gather(get_inputs)) for stack in stacks]
        projected = run_batched(project_proposal, stacks, proposals)
        for stack, *step in zip(stacks, proposals, projected, strict=True):
            result = stack.run(_finish_step, *step)
            results.append((stack, result))
            leaves |= stack.index_leaves(result.update)
            states |= {g.key: s for g, s in stack.scatter(GroupState(None, result.set_state))}
        leaves = _diagnostics.order_after(leaves, diagnostics)
        diagnostics = _diagnostics.record_results(diagnostics, results)
        new_state = ProjectOntoState(optax.safe_increment(state.step), states, diagnostics)
        return steps.replace_leaves(leaves), new_state

    return optax.GradientTransformationExtraArgs(init, update)
