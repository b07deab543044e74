"""The method of `constrain` for a penalty: the optimizer sees the gradient plus a subgradient.

With `s` a subgradient of the penalty at `x`, and `n` a window of steps:

    h = g + s                       what the optimizer sees
    u = optimizer(h)
    z = prox(x + u + t * s, t)      t = n * mean|u| / mean|h|
    s = (x + u + t * s - z) / t     a subgradient at z

This runs the optimizer on Robinson's normal map. At a fixed point `h = 0`, which is optimality,
for any `t`. Where the penalty is smooth, the optimizer's step is taken. At a kink, `x` is unchanged
and `s` averages `-g` over about `n` steps, so gradient noise does not destroy the zeros.

An elementwise penalty needs no `t`: each entry averages its own gradient, whatever its scale.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from projgrad._kernels.vectors import Vectors
from projgrad.constraints._multiplier import Correction, Leaves, Step
from projgrad.constraints._rounding import (
    Proposal,
    StepResult,
    as_vectors,
    compute_feasible_update,
    project_proposal,
)
from projgrad.constraints._state import GroupState, PenaltyStatistics

_MIN_WINDOW, _MAX_WINDOW, _WINDOW_FRACTION = 10, 1000, 0.05
"""The window is a fraction of the steps so far: short at first, and long once noise dominates."""

_MAX_ROUNDING = 128
"""The update is at least this many eps of the offset `t * s`, whose rounding must not hide it."""


def init_statistics(penalty: Any, x: Vectors) -> PenaltyStatistics:
    norms = [] if penalty.is_separable else [jnp.zeros(x.reduced_shape, x.dtype) for _ in range(2)]
    return PenaltyStatistics(jnp.zeros((), jnp.int32), *norms)


def _get_window(statistics: PenaltyStatistics, x: Vectors) -> Array:
    window = _MIN_WINDOW + _WINDOW_FRACTION * statistics.step_count.astype(x.dtype)
    return jnp.minimum(window, _MAX_WINDOW)


def _read_stored(x: Vectors, stored: Leaves, statistics: PenaltyStatistics) -> Vectors:
    """Return the stored subgradient. Before the first step it may be that of a migrated rule."""
    return x.replace_leaves(stored).where(statistics.step_count > 0, 0)


def _compute_subdifferential(penalty: Any, x: Vectors) -> tuple[Vectors, Vectors]:
    """Return the least and the greatest subgradient of each entry's L1 term and box."""
    l1, _ = penalty.get_weights()
    low = x.map(lambda v, weight: jnp.where(v > 0, weight, -weight), l1)
    high = x.map(lambda v, weight: jnp.where(v < 0, -weight, weight), l1)
    if penalty.box is None:
        return low, high
    lower, upper = penalty.get_rounding_bounds(x)
    return (
        low.where(x.map(jnp.greater, lower), -jnp.inf),
        high.where(x.map(jnp.less, upper), jnp.inf),
    )


def correct_gradient(
    penalty: Any, x: Vectors, gradient: Leaves, stored: Leaves, old: PenaltyStatistics
) -> Correction:
    """Compute the gradient that the inner optimizer sees."""
    h, s = as_vectors(gradient, x), _read_stored(x, stored, old)
    if penalty.is_separable:
        _, l2 = penalty.get_weights()
        h += s.map(jnp.clip, *_compute_subdifferential(penalty, x))
        h = h if l2 is None else h + x * l2
    else:
        h += s * penalty.strength  # The stored subgradient is that of the norm.
    return Correction(h.map(lambda v, g: v.astype(g.dtype), x.replace_leaves(gradient)).leaves)


def _step_entries(
    penalty: Any, x: Vectors, u: Vectors, h: Vectors, s: Vectors, window: Array
) -> tuple[StepResult, Vectors]:
    """Take the optimizer's step, but stop at a kink until the mean gradient exceeds it."""
    operands = x, u, h, s, penalty.get_weights()[0], *_compute_subdifferential(penalty, x)
    (value,), (update,), (gradient,), (old,), (l1,), (low,), (high,) = (v.leaves for v in operands)
    old, increment = jnp.clip(old, low, high), gradient / window
    new = old - increment
    is_held = (low < high) & jnp.where(update > 0, new <= high, new >= low) & jnp.isfinite(update)
    # A kink that one increment would cross does not stop the entry, so a strength of 0 is inert.
    stops = (jnp.sign(value) * (value + update) < 0) & (abs(increment) < 2 * l1)
    u = x.replace_leaves([jnp.where(is_held, 0, jnp.where(stops, -value, update))])
    # On a bound the subgradient has no limit of its own, which a spike needs.
    limit = 2 * (abs(old) + l1)
    s = x.replace_leaves([jnp.where(jnp.isfinite(new), jnp.clip(new, -limit, limit), old)])
    if penalty.box is None:
        return StepResult(u.cast_to_stored(), None, None, None, None), s
    proposal = Proposal((x + u).leaves, None)
    projected = project_proposal(penalty.box, x, proposal)
    return compute_feasible_update(penalty.box, x, proposal, projected)[0], s


def _step_vectors(
    penalty: Any, x: Vectors, u: Vectors, h: Vectors, s: Vectors, window: Array, old: Any
) -> tuple[StepResult, Vectors, PenaltyStatistics]:
    """Apply the proximal operator at the step size `t`."""
    u_norm, h_norm = abs(u).sum_fused(abs(h))
    is_finite = jnp.isfinite(u_norm)
    # A zero update is a frozen leaf, or a step that the optimizer skipped.
    has_sample = (u_norm != 0) & is_finite & jnp.isfinite(h_norm)

    def update_mean(mean: Array, sample: Array) -> Array:
        sample = jnp.where(mean > 0, jnp.minimum(sample, window * mean), sample)
        return jnp.where(has_sample, mean + (sample - mean) / window, mean)

    update_norm = update_mean(old.update_norm, u_norm)
    gradient_norm = update_mean(old.gradient_norm, h_norm)
    rounding = _MAX_ROUNDING * x.eps * x.length**0.5 * penalty.strength
    divisor = gradient_norm / window + rounding
    threshold = update_norm * (penalty.strength / jnp.where(divisor == 0, jnp.inf, divisor))
    z, subgradient, zero_fraction = penalty.shrink_vectors(x + u + s * threshold, threshold)
    update = (z - x).where((u_norm != 0) & (threshold != 0), u)
    return (
        StepResult(update.cast_to_stored(), None, None, None, zero_fraction),
        subgradient.where(is_finite, s),
        PenaltyStatistics(old.step_count, update_norm, gradient_norm),
    )


def take_step(
    penalty: Any, x: Vectors, update: Leaves, c: Correction, stored: Leaves, state: GroupState
) -> Step:
    """Apply the penalty to the inner optimizer's update, and update the subgradient."""
    statistics: Any = state.statistics
    u, h, s = as_vectors(update, x), as_vectors(c.gradient, x), _read_stored(x, stored, statistics)
    window = _get_window(statistics, x)
    if penalty.is_separable:
        result, s = _step_entries(penalty, x, u, h, s, window)
    else:
        result, s, statistics = _step_vectors(penalty, x, u, h, s, window, statistics)
    step_count = jnp.minimum(statistics.step_count + 1, int(_MAX_WINDOW / _WINDOW_FRACTION))
    return Step(result, statistics._replace(step_count=step_count), s.leaves)
