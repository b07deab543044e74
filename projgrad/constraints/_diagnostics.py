"""Recording and reading what the constraints do."""

import itertools
import operator
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from projgrad._core.control_flow import cond, max_over_vmap
from projgrad._core.pytrees import PyTree
from projgrad._core.rounding import DOWN, UP, round_next
from projgrad._core.sharding import get_varying_axes, run_replicated
from projgrad._core.validation import is_concrete
from projgrad._kernels.vectors import Vectors
from projgrad.constraints._rounding import StepResult
from projgrad.constraints._stack import Stack, run_batched, stack_groups
from projgrad.constraints._state import ConstrainState, Diagnostics, ProjectOntoState, find_nodes
from projgrad.sets._binding import Group, compute_group_violation

_INITIAL_STEP_COUNT = 10
"""The parameters are measured in each of these first steps, whatever the interval."""


def check_interval(interval: Any) -> None:
    if interval is not None and not (isinstance(interval, Integral) and int(interval) > 0):
        raise ValueError(
            f"diagnostics_interval must be a positive integer or None, got {interval!r}."
        )


def init_diagnostics(group_count: int) -> Diagnostics | None:
    dtypes = jnp.float32, jnp.int32, jnp.int32, jnp.float32
    return Diagnostics(*(jnp.zeros(group_count, t) for t in dtypes)) if group_count else None


def _measure_input(bound_set: Any, x: Vectors, _: None) -> dict[str, Array]:
    x = lax.stop_gradient(x)
    if not bound_set.is_separable:
        return {"input_violation": lax.stop_gradient(compute_group_violation(bound_set, x))}
    # One fused pass, because a plain reduction would need a scratch copy on a CPU.
    lower, upper = bound_set.get_rounding_bounds(x)
    distances = x.map(lambda v, z: jnp.where(v == z, 0, v - z), bound_set.project_vectors(x))
    is_active = x.map_components(_is_on_bound, lower, upper)
    violation, count = abs(distances).max_fused(
        x.map(jnp.equal, 0) if bound_set.is_penalty else is_active
    )
    return {"input_violation": violation, "active_fraction": count.astype(x.dtype) / x.length}


def _is_on_bound(x: Array, lower: Array, upper: Array, dtype: Any) -> Array:
    """Return whether the next value of `dtype` is beyond a bound."""
    return (round_next(x, dtype, DOWN) < lower) | (round_next(x, dtype, UP) > upper)


def _write_field(
    old: Array, keys: Sequence[str], values: Sequence[tuple[Stack, Array]], reduce: Callable
) -> Array:
    """Replace the entries of `old` for each stack's groups, reducing over devices that differ."""
    if not values:
        return old
    new = jnp.concatenate([value.reshape(-1).astype(old.dtype) for _, value in values])
    if axes := get_varying_axes(new):
        new = reduce(new, axes)
    indices = {key: index for index, key in enumerate(keys)}
    sources = np.arange(len(keys))
    written = [indices[group.key] for stack, _ in values for group in stack.groups]
    sources[written] = len(keys) + np.arange(len(written))
    return run_replicated(operator.getitem)(jnp.concatenate([old, new]), sources)


def measure_inputs(
    old: Diagnostics | None, groups: Sequence[Group], step: Array, interval: int | None
) -> Diagnostics | None:
    """Update the fields that need a pass over the parameters, in the steps that measure them."""
    if old is None or interval is None:
        return old
    keys = sorted(group.key for group in groups)

    def measure() -> Diagnostics:
        stacks = stack_groups(groups, lambda _: (), include_boxes=True)
        measurements = run_batched(_measure_input, stacks, [None] * len(stacks))
        results = list(zip(stacks, measurements, strict=True))
        fields = {}
        for name, reduce in ("input_violation", lax.pmax), ("active_fraction", lax.pmean):
            values = [(stack, result[name]) for stack, result in results if name in result]
            fields[name] = _write_field(getattr(old, name), keys, values, reduce)
        return old._replace(**fields)

    is_due = (step < _INITIAL_STEP_COUNT) | (step % interval == 0)
    if is_concrete(is_due):  # An eager `cond` would compile in every call.
        return measure() if is_due else old
    return cond(max_over_vmap(is_due), measure, lambda: old)


def order_after(leaves: dict[int, Array], diagnostics: Diagnostics | None) -> dict[int, Array]:
    """Make the updates depend on the measurement, so that XLA overwrites the parameters after it.

    Otherwise it would copy them in every step. No violation is negative, so no value changes.
    """
    if diagnostics is None or is_concrete(diagnostics):
        return leaves
    is_negative = diagnostics.input_violation.min() < 0
    return {index: jnp.where(is_negative, 0, leaf) for index, leaf in leaves.items()}


def record_results(
    old: Diagnostics | None, results: Sequence[tuple[Stack, StepResult]]
) -> Diagnostics | None:
    """Update the fields that the projections report."""
    if old is None:
        return None
    keys = sorted(group.key for stack, _ in results for group in stack.groups)

    def write(old: Array, name: str, summarize: Callable, reduce: Callable) -> Array:
        pairs = [(stack, getattr(result, name)) for stack, result in results]
        values = [
            (
                stack,
                summarize(v.astype(old.dtype), axis=tuple(range(len(stack.groups) > 1, v.ndim))),
            )
            for stack, v in pairs
            if v is not None
        ]
        return _write_field(old, keys, values, reduce)

    skipped_count = write(jnp.zeros_like(old.skipped_step_count), "has_failed", jnp.sum, lax.psum)
    return old._replace(
        active_fraction=write(old.active_fraction, "is_active", jnp.mean, lax.pmean),
        iteration_count=write(old.iteration_count, "iteration_count", jnp.max, lax.pmax),
        skipped_step_count=old.skipped_step_count + skipped_count.astype(jnp.int32),
    )


def get_diagnostics(opt_state: PyTree) -> dict[str, Diagnostics]:
    """Return what each constraint did in the last step. It works under `jit`.

    Args:
        opt_state: The state of `constrain` or `project_onto`, or of any chain or wrapper that
            contains one.

    Returns:
        The `Diagnostics` of each constraint, by the path of its leaf. The key of a joint constraint
        is its pattern, and that of a set on the whole tree is `"*"`. If several transformations
        have the same key, the later ones get the suffixes `#2`, `#3` and so on.

    Raises:
        ValueError: If `opt_state` has no constraint.

    Examples:
        >>> params = {"w": jnp.array([[3.0, 0.1], [4.0, 0.1]])}
        >>> tx = pg.constrain(optax.sgd(0.1), {"w": pg.sets.L2Ball(1.0, per=-1)})
        >>> _, state = tx.update(params, tx.init(params), params)
        >>> diagnostics = pg.get_diagnostics(state)["w"]
        >>> print(diagnostics.active_fraction, diagnostics.input_violation)
        0.5 4.0
    """
    states = _find_states(opt_state)
    if not states:
        raise ValueError("opt_state has no state of pg.constrain or pg.project_onto.")
    result: dict[str, Diagnostics] = {}
    for state in states:
        for index, key in enumerate(sorted(state.groups)):
            names = (f"{key}#{n}" if n > 1 else key for n in itertools.count(1))
            name = next(name for name in names if name not in result)
            result[name] = Diagnostics(*(field[..., index] for field in state.diagnostics))
    return result


def _find_states(tree: PyTree) -> list[Any]:
    states = []
    for state in find_nodes(tree, (ConstrainState, ProjectOntoState)):
        states += _find_states(state.inner_state) if isinstance(state, ConstrainState) else []
        states.append(state)
    return states
