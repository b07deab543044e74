"""Dynamic programs along a sequence. A row of scores that is all `-inf` is skipped."""

import functools
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from projgrad._core.control_flow import scan
from projgrad._core.pytrees import as_arrays
from projgrad._kernels.argmax import find_argmax
from projgrad._kernels.search import follow_backpointers
from projgrad.solvers._base import Solver, is_selectable, scale_for_sum
from projgrad.solvers._batch import set_nan


def _multiply_max_plus(values: Array, transitions: Array) -> Array:
    if len(values) > 24:
        return (values[:, None] + transitions).max(0)
    # On a CPU, one fused loop is four times as fast as a reduction this short.
    return functools.reduce(jnp.maximum, [values[i] + transitions[i] for i in range(len(values))])


@dataclass(frozen=True, eq=False, repr=False)
class Chain(Solver):
    """The tag sequence `y` that maximizes `sum(unary[t, y[t]] + transitions[y[t], y[t + 1]])`.

    The scores are `(unary [..., T, K], transitions [..., K, K])`. A batch may share one
    transition matrix `[K, K]`. `where` masks the positions, `[..., T]`. The result is the one-hot
    tags and the count of each transition. Time is `T * K**2`.

    Transitions with one more axis than `unary`, `[..., T - 1, K, K]`, hold a matrix for each
    position but the last. Matrix `t` links position `t` to the next valid position.

    Args:
        per_position: Whether the transitions are `[..., T - 1, K, K]`. Set it if a batch shares
            them, since `[T - 1, K, K]` would otherwise be read as a matrix for each example.

    Examples:
        >>> tags, _ = Chain()(([[1.0, 0.0], [0.0, 0.5]], [[1.0, 0.0], [0.0, 0.0]]))
        >>> tags.argmax(-1)
        Array([0, 0], dtype=int32)

    References:
        Viterbi, Error bounds for convolutional codes and an asymptotically optimum decoding
        algorithm, 1967.
    """

    per_position: bool = field(default=False, kw_only=True)
    one_per_row = True

    @property
    def score_ndim(self) -> tuple[int, int]:  # type: ignore[override]
        return 2, 3 if self.per_position else 2

    def _specialize(self, scores: Any) -> Self:
        if not isinstance(scores, tuple | list) or len(scores) != 2:
            return self
        unary, transitions = (jnp.ndim(jax.tree.leaves(as_arrays(part))[0]) for part in scores)
        return self._replace(per_position=True) if transitions > unary else self

    def share_mask(self, where: Array, batch_ndim: int) -> tuple[Array, Array]:
        if self.per_position and where.ndim > batch_ndim and where.shape[batch_ndim] > 1:
            is_valid = where.any(tuple(range(batch_ndim + 1, where.ndim)))
            has_successor = lax.cummax(is_valid.astype(jnp.int32), batch_ndim, reverse=True) > 0
            return where, is_valid[..., :-1] & has_successor[..., 1:]
        return where, where.any(tuple(range(batch_ndim, where.ndim)))

    def check(self, scores: tuple[Array, Array]) -> None:
        unary, transitions = scores
        length, tag_count = unary.shape[-2:]
        actual = transitions.shape[-self.score_ndim[1] :]
        if 0 in (length, tag_count) or actual != (length - 1, tag_count, tag_count)[-len(actual) :]:
            raise ValueError(
                "Chain needs scores (unary [T, K], transitions [K, K] or [T - 1, K, K]) with T and "
                f"K above 0, got {unary.shape[-2:]} and {actual}."
            )

    @jax.jit
    def best(self, scores: tuple[Array, Array]) -> tuple[Array, Array]:
        unary, transitions = (scale_for_sum(part, 2 * len(scores[0])) for part in scores)
        tag_count, is_valid = unary.shape[1], is_selectable(unary.max(1))
        positions = jnp.arange(len(unary), dtype=jnp.int32)
        if self.per_position:
            transitions = jnp.pad(transitions, ((0, 1), (0, 0), (0, 0)))

        def get_index(t: Array) -> tuple:
            return (t,) if self.per_position else ()

        def advance(incoming: Array, position: tuple) -> tuple[Array, Array]:
            row, is_valid, t = position
            values = incoming + jnp.where(is_valid, row, 0)
            values -= values.max()  # A long sum would absorb small differences. NaN if infeasible.
            updated = _multiply_max_plus(values, transitions[get_index(t)])
            return jnp.where(is_valid, updated, incoming), values

        def backtrack(next_tag: Array, position: tuple) -> Array:
            # Recomputing one backpointer costs K, and storing all of them would cost K * K.
            values, is_valid, t = position
            totals = values + outgoing[*get_index(t), next_tag]
            return jnp.where(is_valid, find_argmax(totals), next_tag)

        # The added row ends the sequence.
        outgoing = jnp.pad(transitions.mT, [(0, 0)] * self.per_position + [(0, 1), (0, 0)])
        _, values = scan(advance, jnp.zeros(tag_count, unary.dtype), (unary, is_valid, positions))
        steps = values, is_valid, positions
        path = follow_backpointers(backtrack, jnp.int32(tag_count), steps, tag_count + 1)
        bigrams = jnp.where(is_valid, path[:-1], tag_count), path[1:]
        counts = jnp.zeros_like(scores[1]).at[*get_index(positions), *bigrams].add(1, mode="drop")
        is_infeasible = (is_valid & jnp.isnan(values.sum(1))).any()
        tags = jax.nn.one_hot(bigrams[0], tag_count, dtype=unary.dtype)
        return set_nan(tags, is_infeasible), set_nan(counts, is_infeasible)


class Alignment(Solver):
    """The forced alignment of `T` frames to `S` symbols with the highest total score.

    The scores are `[..., T, S]`, and the result is each frame's one-hot symbol. The symbols are
    in order, and each has at least one frame. A row or a column that is all `-inf` is padding.

    Raises:
        ValueError: If `T < S`.

    Examples:
        >>> Alignment()([[0.0, 9.0], [1.0, 0.0], [0.0, 0.0]]).argmax(-1)
        Array([0, 0, 1], dtype=int32)
    """

    one_per_row = True
    score_ndim = 2

    def check(self, scores: Array) -> None:
        super().check(scores)
        if scores.shape[-2] < scores.shape[-1]:
            raise ValueError(f"Alignment needs frames >= symbols, got {scores.shape=}.")

    @jax.jit
    def best(self, scores: Array) -> Array:
        frame_mask, symbol_mask = is_selectable(scores.max(1)), is_selectable(scores.max(0))
        order, symbol_count = jnp.argsort(~symbol_mask), symbol_mask.sum(dtype=jnp.int32)

        def advance(values: Array, frame: tuple[Array, Array]) -> tuple[Array, Array]:
            # values[s] is the highest total of an alignment that has used s symbols.
            row, is_valid = frame
            totals = jnp.maximum(values[:-1], values[1:]) + row
            updated = jnp.pad(totals, (1, 0), constant_values=-jnp.inf)
            return jnp.where(is_valid, updated, values), is_valid & (values[:-1] > values[1:])

        def backtrack(symbol: Array, is_boundary: Array) -> Array:
            return symbol - is_boundary[symbol].astype(jnp.int32)

        values = jnp.full(order.size + 1, -jnp.inf, scores.dtype).at[0].set(0)
        rows = scale_for_sum(scores[:, order], len(scores))
        values, is_boundary = scan(advance, values, (rows, frame_mask))
        path = follow_backpointers(backtrack, symbol_count - 1, is_boundary, order.size)[1:]
        symbols = jnp.where(frame_mask, order[path], -1)
        indicator = jax.nn.one_hot(symbols, order.size, dtype=scores.dtype)
        return set_nan(indicator, values[symbol_count] == -jnp.inf)
