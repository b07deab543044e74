"""The nearest point `z` with `K z` in a convex set, for sets that have no closed form.

The method is Peaceman-Rachford splitting with Halpern's anchor, restarts and an adaptive penalty
(as in HPR-LP, Chen et al. 2024). Dykstra's method needs iterations in proportion to the input's
distance, and to the inverse square of the angle between the sets. Here the penalty absorbs the
distance, and the anchor takes the root of the rest.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from projgrad._core.control_flow import max_over_vmap, while_loop
from projgrad._core.derivatives import attach_jvp
from projgrad._core.dtypes import get_epsilon
from projgrad._kernels.solution import Limits, Solution, encode_status
from projgrad._kernels.vectors import Vectors

_MAX_ITERATIONS = 20_000
_RELAXED_ITERATIONS, _RELAXATION = 16, 1.6

_TOLERANCE, _NOISE = 4, 256
"""In eps: the residual to reach, and the most to accept once rounding has stalled it."""


class Splitting(NamedTuple):
    """A problem. Its vectors are independent, and each has a penalty of its own."""

    x: Vectors
    lift: Callable[[Vectors], Vectors]
    """`K z`."""
    solve: Callable[[Vectors, Array], Vectors]
    """From `v` and a penalty, the `z` that minimizes `|z - x|^2 + penalty * |K z - v|^2`."""
    project: Callable[[Vectors], Vectors]
    """Onto the set that holds `K z`."""
    accept: Callable[[Vectors, Vectors, Vectors, Array], Array]
    """From `z`, `w`, the multiplier and whether the KKT residuals are small, whether to stop."""
    base_penalty: float = 1.0
    """The penalty that suits an input near the set."""

    def step(self, s: Vectors, penalty: Array) -> tuple[Vectors, Vectors, Vectors]:
        """`z`, the projected `w`, and the residual `K z - w`. `s - w` is the scaled multiplier."""
        w = self.project(s)
        z = self.solve(w * 2 - s, penalty)
        return z, w, self.lift(z) - w


class _Run(NamedTuple):
    z: Vectors
    duals: Vectors
    s: Vectors
    anchor: Vectors
    anchor_w: Vectors
    anchor_error: Array
    age: Array
    penalty: Array
    is_solved: Array
    is_empty: Array
    is_done: Array
    iteration: Array


def _get_tolerances(limits: Limits, dtype: Any) -> tuple[float, float]:
    """Return the relative residual to reach, and the most to accept."""
    tolerance = limits.tolerance or _TOLERANCE * get_epsilon(dtype)
    return tolerance, max(tolerance, _NOISE * get_epsilon(dtype))


def _max_abs(x: Vectors) -> Array:
    return abs(x).max()


def _compute_norm(x: Vectors, unit: Array) -> Array:
    return jnp.sqrt((abs(x) * (1 / unit)).map(jnp.square).sum())


def _iterate(problem: Splitting, limits: Limits, is_warm: bool, run: _Run) -> _Run:
    s, tiny = run.s, jnp.finfo(run.penalty.dtype).tiny
    tolerance, noise = _get_tolerances(limits, s.dtype)
    z, w, residual = lax.stop_gradient(problem.step(s, run.penalty))
    unit, worst = jnp.maximum(_max_abs(s), tiny), _max_abs(residual)
    error = _compute_norm(residual, unit) * unit
    anchor_error = jnp.where(run.age == 0, error, run.anchor_error)
    overdue = run.age >= jnp.maximum(0.25 * run.iteration.astype(s.dtype), 10)
    stalled = overdue & (error > 0.9 * anchor_error) & (worst <= noise * unit)
    # A multiplier that dwarfs the point would hide the point's own error.
    far = _max_abs(s - w) / jnp.maximum(_max_abs(w), tiny)
    resolved = (far <= 16) | (run.penalty >= 1 / tiny**0.9)
    # The residual times the penalty is that of stationarity.
    x_size = lax.stop_gradient(problem.x.where(problem.x.map(jnp.isfinite), 0).max_abs())
    size = jnp.maximum(x_size, unit)
    is_small = ((worst <= tolerance * unit) | stalled) & (run.penalty * worst <= 2 * noise * size)
    is_small = (worst == 0) | is_small & resolved
    multiplier = (s - w) * run.penalty
    is_solved = ~run.is_done & problem.accept(z, w, multiplier, is_small)
    # Between disjoint sets the multiplier diverges, and the residual does not fall.
    size = jnp.maximum(x_size, _max_abs(w))
    is_empty = ~run.is_done & (run.penalty * (_max_abs(s - w) / size) * (worst / size) > 1e4)
    done = run.is_done | is_solved | is_empty | jnp.isnan(worst)
    # From a warm start, plain relaxed steps often finish before the anchor would help.
    is_early = is_warm & (run.iteration < _RELAXED_ITERATIONS)
    restart = is_early | overdue | (error <= 0.2 * anchor_error)

    # Balance the penalty so that the point and the multiplier move alike.
    moved = (
        _compute_norm(w - run.anchor_w, unit),
        _compute_norm((s - w) - (run.anchor - run.anchor_w), unit),
    )
    balanced = run.penalty * jnp.nan_to_num(jnp.sqrt(moved[1] / moved[0]), nan=1.0)
    natural = jnp.maximum(run.penalty * far, problem.base_penalty)
    factor = jnp.clip(jnp.clip(balanced, natural / 8, 16 * natural) / run.penalty, 0.1, 100)
    factor = jnp.minimum(factor, 2 / tiny**0.9 / run.penalty)
    factor = jnp.where(is_early, 1, factor)
    fresh = w + (s + residual * jnp.where(is_early, _RELAXATION, 1) - w) * (1 / factor)

    pulled = s + residual * 2
    ahead = fresh.where(restart, pulled + (run.anchor - pulled) * (1 / (run.age + 2)))
    return _Run(
        run.z.where(run.is_done, z),
        run.duals.where(run.is_done, multiplier),
        s.where(done, ahead),
        fresh.where(restart, run.anchor),
        w.where(restart, run.anchor_w),
        anchor_error,
        jnp.where(restart, 0, run.age + 1),
        jnp.where(restart & ~done, run.penalty * factor, run.penalty),
        run.is_solved | is_solved,
        run.is_empty | is_empty,
        done,
        run.iteration + 1,
    )


def _solve_linear(matvec: Callable[[Any], Any], target: Vectors) -> Vectors:
    """Solve for the tangent by running the linearized iteration."""
    goal = _NOISE * get_epsilon(target.dtype) * _max_abs(target)

    def body_fn(state: tuple) -> tuple:
        residual = matvec(state[0]) - target
        return state[0] + residual, _max_abs(residual) > goal, state[2] + 1

    initial_state = target * 0, jnp.ones(goal.shape, bool), jnp.int32(0)
    result, open_, _ = while_loop(
        lambda s: max_over_vmap(s[1]) & (s[2] < _MAX_ITERATIONS), body_fn, initial_state
    )
    return result.where(~open_, jnp.nan)


def init_splitting_state(lifted: Vectors) -> dict[str, Array]:
    duals = {f"duals_{i}": jnp.zeros_like(leaf) for i, leaf in enumerate(lifted.leaves)}
    return {"penalty": jnp.zeros(lifted.reduced_shape, lifted.dtype), **duals}


def solve_splitting(
    problem: Splitting,
    previous: Vectors | None,
    state: dict[str, Array],
    limits: Limits,
    is_skipped: Array | bool = False,
) -> Solution:
    """Solve from `previous` and the multipliers in `state`. A skipped vector counts as solved."""
    x, guess = lax.stop_gradient((problem.x, previous or problem.x))
    s = problem.lift(guess)
    # A multiplier that suited a far larger input would take long to come down.
    duals = s.replace_leaves([state[f"duals_{i}"] for i in range(len(s.leaves))])
    duals = duals.where(_max_abs(duals) <= 64 * (_max_abs(x) + _max_abs(guess)), 0)
    max_penalty = 2 * jnp.fmax(_max_abs(duals) / _max_abs(guess), problem.base_penalty)
    penalty = jnp.clip(state["penalty"], problem.base_penalty, max_penalty)
    zero = jnp.zeros_like(penalty)
    if previous is not None:
        # With `previous` as `w`, the first step needs no projection.
        s = duals / penalty + problem.lift(problem.solve(s - duals / penalty, penalty))
        s = lax.stop_gradient(s)
    is_done = (zero != 0) | is_skipped
    run = while_loop(
        lambda run: (
            max_over_vmap(~run.is_done)
            & (run.iteration < (limits.max_iterations or _MAX_ITERATIONS))
        ),
        functools.partial(_iterate, problem, limits, previous is not None),
        _Run(x, duals, s, s, s, zero, zero, penalty, is_done, zero != 0, is_done, jnp.int32(0)),
    )
    s = lax.custom_root(
        lambda s: problem.step(s, run.penalty)[2],
        run.s,
        lambda _, s: s,
        lambda matvec, target: lax.custom_linear_solve(
            matvec, target, _solve_linear, _solve_linear
        ),
    )
    # The value is that of the loop, so that only a derivative evaluates the step again.
    z = attach_jvp(_get_first_tangent, run.z, problem.step(s, run.penalty)[0])
    state = {f"duals_{i}": leaf for i, leaf in enumerate(run.duals.leaves)}
    state["penalty"] = run.penalty
    return Solution(z, state, run.iteration, encode_status(run.is_solved, run.is_empty))


def _get_first_tangent(value: Vectors, inputs: tuple, tangents: tuple) -> Vectors:
    return tangents[0]


def project_intersection(
    x: Vectors,
    previous: Vectors | None,
    state: dict[str, Array],
    projections: Sequence[Callable[[Vectors], Vectors]],
    is_feasible: Callable[[Vectors, float], Array],
    limits: Limits,
) -> Solution:
    """Find the nearest point that all the projections keep. It comes from the first of them.

    A point is accepted only if `is_feasible(point, relative_tolerance)` holds too.
    """
    (first, *others), count = projections, len(x.leaves)

    def split_copies(v: Vectors) -> list[Vectors]:
        return [x.replace_leaves(v.leaves[i : i + count]) for i in range(0, len(v.leaves), count)]

    def join_copies(parts: list[Vectors]) -> Vectors:
        return Vectors(
            sum((part.leaves for part in parts), ()), x.axes, x.stored_dtypes * len(parts)
        )

    def solve(v: Vectors, penalty: Array) -> Vectors:
        weight, total = (
            1 / (1 + penalty * len(others)),
            functools.reduce(operator.add, split_copies(v)),
        )
        return first(x * weight + total * (penalty * weight))

    def project(v: Vectors) -> Vectors:
        return join_copies([fn(part) for fn, part in zip(others, split_copies(v), strict=True)])

    def accept(z: Vectors, w: Vectors, multiplier: Vectors, is_converged: Array) -> Array:
        return is_converged & is_feasible(z, _get_tolerances(limits, x.dtype)[1])

    problem = Splitting(x, lambda z: join_copies([z] * len(others)), solve, project, accept)
    return solve_splitting(problem, previous, state, limits)
