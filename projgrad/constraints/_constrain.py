"""Any first-order optimizer, converging to the constrained optimum."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from projgrad._core.pytrees import PyTree
from projgrad._kernels.vectors import Vectors
from projgrad.constraints import _diagnostics, _multiplier, _proximal
from projgrad.constraints._optimizers import check_optimizer, has_diagonal_preconditioner
from projgrad.constraints._rounding import project_proposal
from projgrad.constraints._rules import Constraints, check_constraints, resolve_constraints
from projgrad.constraints._stack import run_batched, stack_groups
from projgrad.constraints._state import ConstrainState, GroupState
from projgrad.constraints._step import (
    MIGRATION_ADVICE,
    check_state,
    get_group_updates,
    read_params,
    read_updates,
)
from projgrad.sets._binding import Group, check_not_empty


def _get_method(bound_set: Any) -> Any:
    """Return the module with the step's functions."""
    return _proximal if bound_set.is_penalty else _multiplier


def _init_group(bound_set: Any, x: Vectors) -> GroupState:
    return GroupState(_get_method(bound_set).init_statistics(bound_set, x), bound_set.init_state(x))


def _init_multiplier(group: Group) -> dict[int, Array]:
    """Return zeros in the working dtype, with the sharding of the parameters."""
    return group.index_leaves(Vectors.from_arrays(group.arrays, None).map(jnp.zeros_like).leaves)


def _get_multiplier_indices(groups: list[Group], states: dict[str, GroupState]) -> list[int]:
    """Return the sorted indices of the leaves that have a stored multiplier."""
    groups = [group for group in groups if states[group.key].statistics is not None]
    return sorted(
        i for g in groups if _multiplier.needs_stored_multiplier(g.set) for i in g.indices
    )


def constrain(
    optimizer: optax.GradientTransformation,
    constraints: Constraints,
    *,
    diagnostics_interval: int | None = 100,
) -> optax.GradientTransformationExtraArgs:
    """Run `optimizer` within the constraints, so that it reaches their optimum.

    An adaptive optimizer followed by a projection stops where its own direction, not the
    gradient, is normal to the set. This wrapper removes from the gradient the part that the
    constraint absorbs, so the optimizer sees zero exactly at the points that satisfy the KKT
    conditions. Until a constraint binds, it is the bare optimizer. It costs one projection per
    step, and at most one copy of the parameters in state.

    Args:
        optimizer: The whole optimizer, with its clipping and learning rate. Extra arguments
            reach it.
        constraints: As in `project`. A function of the step gets 0 at the first update. A rule
            from `pg.penalties` is minimized together with the loss.
        diagnostics_interval: `Diagnostics.input_violation` costs a pass over the parameters, so
            it is measured in the first 10 steps and then at this interval. None turns it off.

    Returns:
        A transformation whose `update` needs `params`. Nothing may change its updates afterwards.

    Raises:
        ValueError: If a rule is invalid, or `optimizer` is L-BFGS, a line search, schedule-free,
            DP-SGD or opaque SAM.

    Examples:
        >>> tx = pg.constrain(optax.adam(0.05), pg.sets.L2Ball(1.0))
        >>> def step(carry, _):
        ...     params, state = carry
        ...     updates, state = tx.update(params - jnp.array([3.0, 4.0]), state, params)
        ...     return (optax.apply_updates(params, updates), state), None
        >>> (params, _), _ = jax.lax.scan(step, (jnp.zeros(2), tx.init(jnp.zeros(2))), length=500)
        >>> print(params.round(3))
        [0.6 0.8]
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(
            f"constrain takes an optimizer first, such as optax.adam(1e-3), got {optimizer!r}."
        )
    check_constraints(constraints)
    _diagnostics.check_interval(diagnostics_interval)
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> Any:
        tree, step = read_params(params, "constrain"), jnp.zeros((), jnp.int32)
        inner_state = inner.init(params)
        if not tree.leaves:  # `optax.tree_map_params` needs a prefix of every state.
            return ConstrainState(step, step, step, params, inner_state)  # type: ignore[arg-type]
        check_optimizer(inner_state, {})
        groups = resolve_constraints(constraints, tree, 0)
        check_not_empty(groups)
        boxes = {g.key for g in groups if g.set.is_separable and not g.set.is_penalty}
        skips_boxes = boxes and has_diagonal_preconditioner(inner, inner_state, params)
        states = {
            g.key: GroupState() if skips_boxes and g.key in boxes else g.run(_init_group)
            for g in groups
        }
        multipliers: dict[int, Any] = dict.fromkeys(range(len(tree.leaves)), optax.MaskedNode())
        for group in groups:
            if _get_multiplier_indices([group], states):
                multipliers |= _init_multiplier(group)
        diagnostics = _diagnostics.init_diagnostics(len(groups))
        return ConstrainState(
            step, states, diagnostics, tree.replace_leaves(multipliers), inner_state
        )

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        tree = read_params(params, "constrain")
        if not tree.leaves:
            return updates, state
        gradients = read_updates(updates, tree, "constrain")
        groups = resolve_constraints(constraints, tree, getattr(state, "step", 0))
        check_state(state, ConstrainState, groups, _init_group)
        check_optimizer(state.inner_state, extra_args)
        indices = _get_multiplier_indices(groups, state.groups)
        stored, structure = jax.tree.flatten(state.multipliers)
        if len(stored) != len(indices):
            paths = ", ".join(tree.names[i] for i in indices)
            raise ValueError(
                f"The rules need multipliers for [{paths}], but the optimizer state has "
                f"{len(stored)}. {MIGRATION_ADVICE}"
            )
        multipliers = dict(zip(indices, stored, strict=True))
        diagnostics = _diagnostics.measure_inputs(
            state.diagnostics, groups, state.step, diagnostics_interval
        )

        def get_inputs(group: Group) -> tuple:
            multiplier = tuple(multipliers[i] for i in group.indices if i in multipliers)
            return get_group_updates(group, gradients), multiplier, state.groups[group.key]

        pending: list[tuple] = []
        penalized: list[tuple] = []
        results = []
        leaves: dict[int, Array] = {}
        states: dict[str, GroupState] = {}
        for stack in stack_groups(groups, get_inputs):
            gradient, multiplier, old = stack.gather(get_inputs)
            correction, method = None, _get_method(stack.groups[0].set)
            if old.statistics is not None or not stack.groups[0].set.is_separable:
                correction = stack.run(
                    method.correct_gradient, gradient, multiplier, old.statistics
                )
                leaves |= stack.index_leaves(correction.gradient)
            (penalized if method is _proximal else pending).append(
                (stack, correction, multiplier, old)
            )

        updates, inner_state = inner.update(
            gradients.replace_leaves(leaves), state.inner_state, params, **extra_args
        )
        steps = read_updates(updates, tree, "constrain")
        get_updates = functools.partial(get_group_updates, updates=steps)
        proposed = [s.run(_multiplier.propose_step, s.gather(get_updates), *i) for s, *i in pending]
        stacks = [stack for stack, *_ in pending]
        projected = run_batched(project_proposal, stacks, [step.proposal for step in proposed])
        finished = [
            (stack, stack.run(_multiplier.finish_step, *step, *inputs))
            for (stack, *inputs), *step in zip(pending, proposed, projected, strict=True)
        ] + [(s, s.run(_proximal.take_step, s.gather(get_updates), *i)) for s, *i in penalized]
        for stack, (result, statistics, multiplier) in finished:
            results.append((stack, result))
            leaves |= stack.index_leaves(result.update)
            multipliers |= stack.index_leaves(multiplier) if multiplier else {}
            states |= {g.key: s for g, s in stack.scatter(GroupState(statistics, result.set_state))}
        return steps.replace_leaves(_diagnostics.order_after(leaves, diagnostics)), ConstrainState(
            optax.safe_increment(state.step),
            states,
            _diagnostics.record_results(diagnostics, results),
            jax.tree.unflatten(structure, [multipliers[i] for i in indices]),
            inner_state,
        )

    return optax.GradientTransformationExtraArgs(init, update)
