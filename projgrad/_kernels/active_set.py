"""The nearest point with `lower <= rows @ z <= upper`, by active-set methods in float64.

Block pivoting (Hintermüller, Ito and Kunisch 2002) changes many rows in one iteration, and takes
one iteration if the active set is known. It need not converge, so the dual method of Goldfarb and
Idnani (1983), which changes one row in each iteration and is finite, continues from its last set.

The error of a point is its residual times the condition number of the active rows, which is 3e5
for third differences on 200 points. So a residual at float32's precision would certify nothing.
The functions here take one vector.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular

from projgrad._core.control_flow import cond, max_over_vmap, while_loop
from projgrad._kernels.linalg import matmul
from projgrad._kernels.solution import Solution, encode_status

_NOISE = 2.0**-44
"""The relative residual that float64 rounding may leave."""
_MAX_BLOCK_ITERATIONS = 16
_MIN_PIVOT = 1e-6
"""A row nearer than this to the span of the others is left to the dual method."""


class Constraints(NamedTuple):
    """The constraints in float64, with rows of norm 1 or 0."""

    rows: Array
    lower: Array
    upper: Array
    row_error: Array
    """For each entry of `rows`, a bound on the error from storing it."""
    gram: Array | None
    """`rows @ rows.T`, if there are no more rows than columns."""
    tolerance: float
    """The relative residual up to which rows that contradict each other count as consistent."""

    @property
    def is_equation(self) -> Array:
        return self.lower == self.upper

    def get_targets(self, signs: Array) -> Array:
        return jnp.where(signs > 0, self.upper, jnp.where(signs < 0, self.lower, 0))

    def compute_scale(self, x: Array, z: Array) -> Array:
        """Return the magnitude to which residuals are relative. It is positive unless `x` is 0."""
        bounds = abs(jnp.stack([self.lower, self.upper]))
        max_bound = jnp.where(bounds < jnp.inf, bounds, 0).max()
        return abs(z).max() + jnp.minimum(abs(x).max(), jnp.where(max_bound > 0, max_bound, 1))

    def compute_sizes(self, z: Array) -> Array:
        """Return for each row the magnitude of its terms at `z`."""
        return matmul(abs(self.rows), abs(z))

    def widen(self, offsets: Array) -> Constraints:
        return self._replace(lower=self.lower - offsets, upper=self.upper + offsets)

    def compute_excess(self, products: Array) -> Array:
        return jnp.maximum(products - self.upper, self.lower - products)


class Iterate(NamedTuple):
    """A candidate for `z` and the multipliers, with `z + multipliers @ rows == x`."""

    z: Array
    multipliers: Array
    signs: Array
    """For each row, 1 if it is held at `upper`, -1 if at `lower`, and 0 if it is free."""
    slack: Array
    """For each row, the relative residual that is accepted."""
    iteration: Array


def _select_slots(constraints: Constraints, signs: Array) -> Array:
    """Return the indices of `min(rows.shape)` rows: active equations first, and free rows last."""
    priority = jnp.where(signs == 0, 0, jnp.where(constraints.is_equation, 2, 1))
    return lax.top_k(priority.astype(jnp.float32), min(constraints.rows.shape))[1]


def _update_signs(constraints: Constraints, x: Array, point: Iterate) -> tuple[Array, Array]:
    """Free the rows that pull, and hold the violated ones. Also return whether none was either."""
    products, scale = matmul(constraints.rows, point.z), constraints.compute_scale(x, point.z)
    is_violated = ~(constraints.compute_excess(products) <= point.slack * scale)
    is_pulling = ~constraints.is_equation & (
        point.signs * point.multipliers < -_NOISE * (scale + abs(x).max())
    )
    residuals = jnp.where(point.signs == 0, 0, products - constraints.get_targets(point.signs))
    is_optimal = ~(is_violated | is_pulling | ~(abs(residuals) <= _NOISE * scale)).any()
    new_signs = jnp.where(is_violated, jnp.sign(products - constraints.upper), 0)
    return jnp.where(is_pulling, 0, jnp.where(point.signs == 0, new_signs, point.signs)), is_optimal


def _is_stationary(constraints: Constraints, x: Array, point: Iterate) -> Array:
    """Return whether `z` is the projection of a point that differs from `x` by rounding."""
    error = abs(x - point.z - matmul(point.multipliers, constraints.rows)).max()
    return error <= max(constraints.tolerance / 16, 1e-9) * (abs(x).max() + abs(point.z).max())


def _solve_on_face(constraints: Constraints, point: Iterate) -> tuple[Iterate, Array]:
    """Take a Newton step to the active rows. Also return whether they have full rank."""
    is_active = point.signs != 0
    z = point.z + matmul(jnp.where(is_active, 0, point.multipliers), constraints.rows)
    residuals = matmul(constraints.rows, z) - constraints.get_targets(point.signs)
    slots: Array | slice = slice(None)
    if (gram := constraints.gram) is None:
        slots = _select_slots(constraints, point.signs)
        gram = matmul(constraints.rows[slots], constraints.rows[slots].T)
    mask = is_active[slots]
    gram = jnp.where(mask[:, None] & mask[None], gram, jnp.eye(len(gram)))
    factor = jnp.linalg.cholesky(gram, symmetrize_input=False)
    step = cho_solve((factor, True), jnp.where(mask, residuals[slots], 0))
    step = jnp.zeros_like(residuals).at[slots].set(step)
    multipliers = jnp.where(is_active, point.multipliers + step, 0)
    point = point._replace(z=z - matmul(step, constraints.rows), multipliers=multipliers)
    return point, factor.diagonal().min() > _MIN_PIVOT


def _pivot_blocks(
    constraints: Constraints, x: Array, point: Iterate, max_iterations: int
) -> tuple[Iterate, Array]:
    """Iterate while fewer and fewer rows change. Also return whether the result is optimal."""

    def body_fn(state: tuple) -> tuple:
        is_running, was_optimal, last_change_count, signs, last = state
        point, has_full_rank = _solve_on_face(constraints, last._replace(signs=signs))
        new_signs, is_optimal = _update_signs(constraints, x, point)
        change_count = (new_signs != signs).sum(dtype=jnp.int32)
        is_accepted = is_running & has_full_rank
        is_progress = (change_count < last_change_count) | (change_count <= 2)
        is_progress &= (new_signs != 0).sum() <= len(x)
        point = jax.tree.map(functools.partial(jnp.where, is_accepted), point, last)
        point = point._replace(iteration=last.iteration + 1)
        is_optimal = jnp.where(is_accepted, is_optimal, was_optimal)
        return is_accepted & ~is_optimal & is_progress, is_optimal, change_count, new_signs, point

    limit = min(max_iterations, _MAX_BLOCK_ITERATIONS)
    fits = (point.signs != 0).sum() <= len(x)
    free = point._replace(signs=jnp.zeros_like(point.signs))
    state = fits, jnp.array(False), jnp.int32(len(point.signs) + 1), point.signs, free
    _, is_optimal, _, _, point = while_loop(
        lambda state: max_over_vmap(state[0]) & (state[4].iteration < limit), body_fn, state
    )
    return point, is_optimal & _is_stationary(constraints, x, point)


class _Basis(NamedTuple):
    """Independent active rows, each in a slot. An unused slot has zeros."""

    indices: Array
    signs: Array
    rows: Array
    """The rows times their signs, so that those of inequalities have non-negative multipliers."""
    inverse: Array
    """The transposed pseudoinverse of `rows`. Adding or removing a row is a rank-1 update."""


def factor_basis(constraints: Constraints, signs: Array, min_pivot: float) -> _Basis:
    """Factor the active rows, up to the first that is within `min_pivot` of the earlier ones."""
    indices = _select_slots(constraints, signs)
    rows = constraints.rows[indices] * signs[indices][:, None]
    q, r = jnp.linalg.qr(rows.T)
    first_dependent = jnp.where(abs(r.diagonal()) > min_pivot, len(r), jnp.arange(len(r))).min()
    is_kept = jnp.arange(len(r)) < first_dependent
    r = jnp.where(is_kept[None], r, jnp.eye(len(r)))
    inverse = solve_triangular(r, jnp.where(is_kept[:, None], q.T, 0))
    is_kept &= abs(inverse).max() * min_pivot**1.5 < 1
    rows, inverse = (jnp.where(is_kept[:, None], part, 0) for part in (rows, inverse))
    return _Basis(indices, jnp.where(is_kept, signs[indices], 0), rows, inverse)


class _DualState(NamedTuple):
    basis: _Basis
    z: Array
    multipliers: Array
    """One for each slot."""
    entering: Array
    """The violated row that is being added, while `entering_multiplier` is not 0."""
    entering_multiplier: Array
    slack: Array
    offsets: Array
    """By how much each inequality was widened, because rounding had made the set empty."""
    is_optimal: Array
    is_empty: Array
    iteration: Array


def _scatter_slots(basis: _Basis, values: Array, row_count: int) -> Array:
    return jnp.zeros(row_count).at[basis.indices].add(basis.signs * values)


def _step_dual(constraints: Constraints, x: Array, state: _DualState) -> _DualState:
    """Refine `z` on its face, or else free a row that pulls, or else step toward a violated row."""
    constraints, (basis, z, multipliers) = constraints.widen(state.offsets), state[:3]
    products, scale = matmul(constraints.rows, z), constraints.compute_scale(x, z)
    is_running, is_used = ~state.is_optimal & ~state.is_empty, basis.signs != 0
    targets = jnp.where(
        basis.signs > 0, constraints.upper[basis.indices], constraints.lower[basis.indices]
    )
    residuals = jnp.where(is_used, basis.signs * (products[basis.indices] - targets), 0)
    refines = is_running & (abs(residuals).max() > _NOISE / 2 * scale)
    is_removable = is_used & ~constraints.is_equation[basis.indices]
    pulls = jnp.where(is_removable, multipliers, 0)
    releases = is_running & ~refines & (pulls.min() < -_NOISE * (scale + abs(x).max()))

    # Every independent equation enters, violated or not, since the derivative depends on it.
    excess = constraints.compute_excess(products)
    is_free = _scatter_slots(basis, jnp.ones_like(multipliers), len(excess)) == 0
    priority = jnp.where(is_free & (excess > state.slack * scale), excess, 0)
    is_unseen = is_free & constraints.is_equation & (state.slack == _NOISE)
    priority = jnp.where(is_unseen, jnp.inf, priority)
    is_pending = state.entering_multiplier != 0
    entering = jnp.where(is_pending, state.entering, lax.argmax(priority, 0, jnp.int32))
    is_ready = is_running & ~refines & ~releases
    advances = is_ready & (is_pending | (priority[entering] > 0))
    sign = jnp.where(products[entering] > constraints.lower[entering], 1.0, -1.0)
    sign = jnp.where(is_pending, jnp.sign(state.entering_multiplier), sign)
    row, violation = sign * constraints.rows[entering], jnp.maximum(excess[entering], 0)

    # Split the row into a combination of the active ones and an orthogonal direction.
    weights, direction = jnp.zeros_like(multipliers), row
    for _ in range(2):
        correction = matmul(basis.inverse, direction)
        weights, direction = weights + correction, direction - matmul(correction, basis.rows)
    square, amplification = matmul(direction, direction), 1 + abs(weights).sum()
    is_dependent = is_used.all() | (square <= (_NOISE / 16 * amplification) ** 2)
    is_blocking = is_removable & (weights > _NOISE / 16 * amplification)
    ratios = jnp.where(is_blocking, jnp.maximum(multipliers, 0) / weights, jnp.inf)

    def test_rounding() -> tuple[Array, Array, Array, Array]:
        """Return whether the row is dependent, is satisfied and can be, up to stored errors."""
        errors = matmul(constraints.row_error, abs(direction))
        bound = errors[entering] + matmul(abs(weights), errors[basis.indices])
        sizes = constraints.compute_sizes(z)
        widths = jnp.where(constraints.is_equation, 0, sizes)
        fraction = violation / (widths[entering] + matmul(abs(weights), widths[basis.indices]))
        return (
            ~is_dependent & (square <= bound),
            violation <= constraints.tolerance * sizes[entering],
            fraction <= constraints.tolerance / 4,
            1.01 * fraction * widths,
        )

    is_small = advances & (square <= (constraints.tolerance * amplification) ** 2)
    needs_test = is_small & (~is_dependent | ~is_blocking.any())
    is_nearly_dependent, is_nearly_satisfied, can_widen, offsets = cond(
        max_over_vmap(needs_test), test_rounding, lambda: (*jnp.zeros(3, bool), state.offsets)
    )
    is_dependent |= is_nearly_dependent
    is_contradiction = advances & is_dependent & ~is_blocking.any()
    is_noise = is_dependent & (violation <= _NOISE * scale * jnp.minimum(amplification, 1e4))
    is_tolerated = is_noise | is_nearly_satisfied & (is_nearly_dependent | is_contradiction)
    widens = is_contradiction & ~is_tolerated & can_widen
    skips = advances & is_tolerated | widens
    is_empty = is_contradiction & ~skips
    advances &= ~skips & ~is_empty
    full_step = violation / square
    adds = advances & ~is_dependent & (full_step <= ratios.min())
    step = jnp.where(adds, full_step, jnp.where(advances, ratios.min(), 0))
    step = jnp.where(skips, -abs(state.entering_multiplier), step)
    z, multipliers = z - step * direction, multipliers - step * weights

    # The slot that changes is an unused one, or else that of the row that pulls or blocks.
    keys = jnp.where(adds, is_used.astype(float), jnp.where(releases, pulls, ratios))
    slot, removes = lax.argmin(keys, 0, jnp.int32), releases | advances & ~adds
    is_slot = (jnp.arange(len(keys)) == slot) & (adds | removes)
    vector = jnp.where(adds, direction, basis.inverse[slot])
    dual = jnp.where(adds | removes, vector / matmul(vector, vector), 0)

    def correct() -> tuple[Array, Array]:
        shift = jnp.where(refines, matmul(residuals, basis.inverse), 0)
        return shift, matmul(basis.inverse, jnp.where(removes, vector, shift))

    shift, overlaps = cond(
        max_over_vmap(refines | removes),
        correct,
        lambda: (jnp.zeros_like(z), jnp.zeros_like(weights)),
    )
    released = jnp.where(removes, multipliers[slot], 0)
    z += released * dual - shift
    multipliers += overlaps * jnp.where(removes, -released * matmul(dual, dual), 1)
    total = abs(state.entering_multiplier) + step
    updated = basis.inverse - jnp.where(adds, weights, overlaps)[:, None] * dual[None]
    basis = _Basis(
        jnp.where(is_slot, entering, basis.indices),
        jnp.where(is_slot, jnp.where(adds, sign, 0), basis.signs),
        basis.rows.at[slot].set(jnp.where(adds, row, basis.rows[slot])),
        jnp.where(is_slot[:, None], jnp.where(adds, dual, 0)[None], updated),
    )
    new_slack = 2 * jnp.fmax(violation / scale, _NOISE)
    return _DualState(
        basis,
        z,
        jnp.where(is_slot, jnp.where(adds, total, 0), multipliers),
        entering,
        jnp.where(adds, 0, sign * total),
        jnp.where(skips & ~widens & (jnp.arange(len(excess)) == entering), new_slack, state.slack),
        state.offsets + jnp.where(widens, offsets, 0),
        state.is_optimal | is_ready & ~advances & ~skips & ~is_empty,
        state.is_empty | is_empty,
        state.iteration + 1,
    )


def _solve_dual(
    constraints: Constraints, x: Array, point: Iterate, is_done: Array, max_iterations: int
) -> tuple[Iterate, Array]:
    """Start from the active set of `point`. Return the result and its status."""
    basis = factor_basis(constraints, point.signs, _MIN_PIVOT)
    state = _DualState(
        basis=basis,
        z=x,
        multipliers=jnp.zeros_like(basis.signs),
        entering=jnp.int32(0),
        entering_multiplier=jnp.zeros(()),
        slack=point.slack,
        offsets=jnp.zeros_like(point.slack),
        is_optimal=is_done,
        is_empty=jnp.array(False),
        iteration=point.iteration,
    )
    state = while_loop(
        lambda s: max_over_vmap(~s.is_optimal & ~s.is_empty) & (s.iteration < max_iterations),
        lambda s: _step_dual(constraints, x, s),
        state,
    )
    multipliers, signs = (
        _scatter_slots(state.basis, values, len(point.signs))
        for values in (state.multipliers, jnp.ones_like(basis.signs))
    )
    result = Iterate(state.z, multipliers, signs, state.slack, state.iteration)
    widened = constraints.widen(state.offsets)
    is_solved = _update_signs(widened, x, result._replace(slack=2 * state.slack))[1]
    is_solved &= (state.offsets <= constraints.tolerance * constraints.compute_sizes(state.z)).all()
    is_solved &= state.is_optimal & _is_stationary(constraints, x, result)
    result = jax.tree.map(functools.partial(jnp.where, is_done), point, result)
    return result, encode_status(is_done | is_solved, state.is_empty)


def solve_active_set(
    constraints: Constraints, x: Array, signs: Array, max_iterations: int
) -> Solution:
    """Project `x`, from a guess at `Iterate.signs`. The state is the final `Iterate`."""
    is_warm, zeros = signs.any(), jnp.zeros_like(signs)
    # An equation that the previous solution left free is redundant.
    is_redundant = is_warm & constraints.is_equation & (signs == 0)
    slack = jnp.where(is_redundant, max(constraints.tolerance / 64, 2 * _NOISE), _NOISE)
    cold = Iterate(x, zeros, jnp.where(constraints.is_equation, 1, zeros), slack, jnp.int32(0))
    is_warm &= jnp.isfinite(constraints.get_targets(signs)).all()
    signs = jnp.where(is_warm, signs, _update_signs(constraints, x, cold)[0])
    point, is_done = _pivot_blocks(constraints, x, cold._replace(signs=signs), max_iterations)
    point, status = cond(
        max_over_vmap(~is_done),
        lambda: _solve_dual(constraints, x, point, is_done, max_iterations),
        lambda: (point, encode_status(is_done)),
    )
    return Solution(point.z, point, point.iteration, status)
