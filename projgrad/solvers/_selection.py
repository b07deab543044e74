"""Selecting items from a list."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from projgrad._core.control_flow import cond, max_over_vmap, scan
from projgrad._core.dataclass import dynamic_field
from projgrad._core.dtypes import get_epsilon, to_ordered_bits
from projgrad._core.validation import is_concrete
from projgrad._kernels.argmax import find_argmax
from projgrad._kernels.reductions import count_true
from projgrad._kernels.top_k import find_cutoff
from projgrad.solvers._base import Solver, is_selectable, read_count, scale_for_sum
from projgrad.solvers._batch import set_nan

_MAX_TABLE_SIZE = 2**26

_MAX_HEAP_SIZE = 32
"""Above this `k`, counting is faster than `lax.top_k`."""


class Argmax(Solver):
    """The highest of the scores `[..., n]`, as a one-hot vector. The first index wins a tie.

    Examples:
        >>> Argmax()([0.1, 0.7, 0.2])
        Array([0., 1., 0.], dtype=float32)
    """

    one_per_row = True

    def best(self, scores: Array) -> Array:
        return jax.nn.one_hot(find_argmax(scores), scores.size, dtype=scores.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class TopK(Solver):
    """The indicator of the `k` highest of the scores `[..., n]`. The first index wins a tie.

    Args:
        k: The number of items. If fewer are valid, all valid items are selected.

    Raises:
        ValueError: If `k` is not a concrete integer from 0 to `n`.

    Examples:
        >>> TopK(2)([0.1, 0.7, 0.2])
        Array([0., 1., 1.], dtype=float32)
    """

    k: int

    def __post_init__(self) -> None:
        self._set_field("k", read_count(self.k, "TopK's k", 0))

    def check(self, scores: Array) -> None:
        super().check(scores)
        if self.k > (count := scores.shape[-1]):
            raise ValueError(f"TopK's k is {self.k}, above the number of scores, {count}.")

    @jax.jit
    def best(self, scores: Array) -> Array:
        if self.k <= _MAX_HEAP_SIZE:
            selected = jnp.zeros(scores.size, bool).at[lax.top_k(scores, self.k)[1]].set(True)
            return (selected & is_selectable(scores)).astype(scores.dtype)
        keys, k = to_ordered_bits(scores), jnp.int32(self.k)
        low, high, guess = map(to_ordered_bits, (scores.min(), scores.max(), scores.mean()))
        cutoff, count_above = find_cutoff(
            lambda threshold: count_true(keys > threshold), k, keys.size, low - 1, high, guess
        )

        def select_with_ties() -> Array:
            tie_ranks = (keys == cutoff).cumsum(dtype=jnp.int32)
            return keys > jnp.where(tie_ranks <= k - count_above, cutoff - 1, cutoff)

        selected = cond(max_over_vmap(count_above < k), select_with_ties, lambda: keys > cutoff)
        return (selected & is_selectable(scores)).astype(scores.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Knapsack(Solver):
    """The 0-1 knapsack: maximize `sum(scores * y)` subject to `sum(weights * y) <= capacity`.

    The scores are `[..., n]`. Weights are read as exact decimals, and measured in units of their
    greatest common divisor. The dynamic program stores a byte for each item and unit of capacity.

    For a problem that varies by example, set `weights=None` and pass
    `context=(weights, capacity)`: integers of shapes `[..., n]` and `[...]`. An example whose
    capacity exceeds the constructor's gives NaN.

    Args:
        weights: `[n]`, non-negative, or None. Traced weights must be integers.
        capacity: A concrete, non-negative number.

    Raises:
        ValueError: If an argument is out of range, or the table has more than 2**26 cells.

    Examples:
        >>> Knapsack(weights=[0.5, 1.0, 1.5], capacity=2.5)([6.0, 10.0, 12.0])
        Array([0., 1., 1.], dtype=float32)
    """

    weights: Any = dynamic_field()
    capacity: Any  # type: ignore[misc]  # mypy reads dynamic_field() as a default.
    _example_capacity: Any = dynamic_field(None, hidden=True)

    def __post_init__(self) -> None:
        weights, capacity = self.weights, self.capacity
        if not is_concrete(capacity) or np.ndim(capacity) or not capacity >= 0:
            raise ValueError(f"Knapsack's capacity must be a concrete number >= 0, got {capacity}.")
        if weights is None:
            if capacity > _MAX_TABLE_SIZE:
                raise ValueError(f"Knapsack's capacity must be at most 2**26, got {capacity}.")
            return self._set_field("capacity", int(capacity))
        weights = np.asarray(weights) if is_concrete(weights) else jnp.asarray(weights)
        if weights.ndim != 1:
            raise ValueError(f"Knapsack's weights must have one axis, got shape {weights.shape}.")
        if is_concrete(weights):
            weights, capacity = _convert_to_integers(np.asarray(weights), capacity)
        elif not jnp.issubdtype(weights.dtype, jnp.integer):
            raise ValueError(f"Knapsack's traced weights must be integers, got {weights.dtype}.")
        _check_table_size(len(weights), capacity)
        self._set_field("weights", weights.astype(np.int32))
        self._set_field("capacity", int(capacity))

    def with_context(self, context: Any) -> Self:
        if self.weights is not None or not isinstance(context, tuple) or len(context) != 2:
            raise ValueError(
                "Per-example data needs Knapsack(weights=None, capacity=the largest capacity) and "
                "a tuple context=(weights, capacity)."
            )
        weights, capacity = map(jnp.asarray, context)
        if {weights.dtype.kind, capacity.dtype.kind} - set("iu") or capacity.ndim:
            raise ValueError(
                "Knapsack's context must be integer weights [..., n] and an integer capacity [...]"
                f", got {jax.typeof(weights)} and {jax.typeof(capacity)} for one example."
            )
        weights, capacity = weights.astype(jnp.int32), capacity.astype(jnp.int32)
        return self._replace(weights=weights, _example_capacity=capacity)

    def check(self, scores: Array) -> None:
        super().check(scores)
        if self.weights is not None:
            self._check_length(scores, len(self.weights), "weights")
        _check_table_size(scores.shape[-1], self.capacity)

    @jax.jit
    def best(self, scores: Array) -> Array:
        if self.weights is None or self.weights.shape != scores.shape:
            raise ValueError(
                "Knapsack(weights=None) needs context=(weights, capacity), with a weight for each "
                f"of the {scores.size} scores."
            )
        size, capacity = self.capacity + 1, self._example_capacity
        capacity = jnp.int32(self.capacity) if capacity is None else capacity
        weights = jnp.minimum(self.weights, size)

        def add_item(values: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
            weight, score = item
            buffer = jnp.full(2 * size, -jnp.inf, values.dtype)
            with_item = lax.dynamic_update_slice_in_dim(buffer, values, weight, 0)[:size] + score
            return jnp.maximum(values, with_item), with_item > values

        def backtrack(capacity: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
            weight, selected = item
            return jnp.where(selected[capacity], capacity - weight, capacity), selected[capacity]

        items = weights, scale_for_sum(scores, scores.size)
        _, table = scan(add_item, jnp.zeros(size, scores.dtype), items)
        _, selected = scan(backtrack, capacity, (weights, table), reverse=True)
        is_invalid = (weights < 0).any() | (capacity < 0) | (capacity >= size)
        return set_nan(selected.astype(scores.dtype), is_invalid)


def _check_table_size(item_count: int, capacity: int) -> None:
    if item_count * capacity > _MAX_TABLE_SIZE:
        raise ValueError(
            f"Knapsack's table of {item_count} items by {capacity} units of capacity exceeds the "
            "limit of 2**26 cells. Round the weights to fewer digits, or use External."
        )


def _read_decimal(x: Any) -> Fraction:
    """Return `x` without the rounding error of arithmetic such as `3 * 0.1` or `round(x, 2)`."""
    if x == int(x):
        return Fraction(int(x))
    short, is_float32 = f"{float(x):.6g}", float(x) == float(np.float32(x))
    if is_float32 and math.isclose(float(short), x, rel_tol=2 * get_epsilon(np.float32)):
        return Fraction(short)
    return Fraction(f"{float(str(x)):.12g}")


def _convert_to_integers(weights: np.ndarray, capacity: Any) -> tuple[np.ndarray, int]:
    """Return `weights` and `capacity` in units of the weights' greatest common divisor."""
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"Knapsack's weights must be finite and not negative, got {weights}.")

    exact = [_read_decimal(weight) for weight in weights]
    limit = sum(exact) if np.isinf(capacity) else min(_read_decimal(capacity), sum(exact))
    feasible = [weight for weight in exact if weight <= limit]
    divisor = math.gcd(*(weight.numerator for weight in feasible)) or max(limit, 1)
    unit = Fraction(divisor, math.lcm(*(weight.denominator for weight in feasible)))
    unit_count = min(limit, sum(feasible)) // unit
    return np.array([w // unit if w <= limit else unit_count + 1 for w in exact]), unit_count
