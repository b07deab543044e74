"""The interleaving of sorted positives and negatives that maximizes `score + eps * loss`.

An interleaving is the number of negatives above each positive, a non-decreasing sequence. Each
search takes the scores of the positives, padded to any width, and:

- `marginal_loss(i, rank, negative_count)`: the added loss as positive `i` moves from `rank - 1`
  to `rank`;
- `swap_cost`: the cost of a pair in the wrong order in those units, per unit of score difference.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from projgrad._core.batching import vmap_as_one_batch
from projgrad._core.control_flow import fori_loop, max_over_vmap, scan, switch, while_loop
from projgrad._kernels.search import search_sorted
from projgrad.oracles._lists import SortedList

type LossFn = Callable[[Array, Array, Array], Array]

_WORD_BITS = 32
_MAX_TABLE_BYTES = 2**27
_MIN_GAIN = 1e-30
"""Moves a negative above the positives that it outscores, also where the loss is unchanged."""


def run_on_positives(items: SortedList, search: Callable[[Array], Array]) -> Array:
    """Run `search` on the smallest of a few widths that holds every positive, and pad its result.

    The number of positives is dynamic, and is often a small fraction of the list.
    """
    size = items.scores.size
    widths = [size] + [width for k in (4, 32) if (width := -(-size // k)) >= 16]

    def run_at_width(width: int) -> Array:
        result = search(items.scores[:width])
        return jnp.pad(result, [(0, 0)] * (result.ndim - 1) + [(0, size - width)])

    index = (max_over_vmap(items.positive_count) <= jnp.array(widths, jnp.int32)).sum() - 1
    return switch(index, [functools.partial(run_at_width, width) for width in widths])


def interleave_by_score(items: SortedList, positives: Array, side: str = "right") -> Array:
    """Count the negatives above each positive. Ties are included unless `side` is "left"."""
    keys = jnp.where(items.is_positive, -jnp.inf, -items.scores)
    return search_sorted(keys, -positives, side) - items.positive_count


def _compute_swap_cost(swap_cost: Array, higher: Array, lower: Array) -> Array:
    limits = jnp.finfo(swap_cost.dtype)
    return swap_cost * jnp.clip(higher - jnp.maximum(lower, limits.min), 0, limits.max)


def interleave_by_bisection(
    items: SortedList, marginal_loss: LossFn, swap_cost: Array, positives: Array
) -> Array:
    """Solve for positive eps (after Mohapatra et al. 2018).

    Each negative then has its own optimal rank, and those ranks are sorted. So a segment of
    positives between the same two negatives is split by the middle negative, which moves above
    the suffix with the highest gain. That determines one bit of every count.
    """
    indices = jnp.arange(positives.size, dtype=jnp.int32)
    ordinals, bit_count = (indices + 1).astype(swap_cost.dtype), items.scores.size.bit_length()
    negative_count = items.negative_count.astype(ordinals.dtype)

    def bisect(level: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        counts, segments = state
        middle = counts + jnp.left_shift(1, bit_count - 1 - level)
        gains = marginal_loss(ordinals, ordinals + middle.astype(ordinals.dtype), negative_count)
        gains = gains.clip(_MIN_GAIN)
        gains -= _compute_swap_cost(swap_cost, positives, items.get_negative_scores(middle - 1))
        gains = jnp.where(middle <= items.negative_count, gains, -jnp.inf)
        gains = jnp.where(indices < items.positive_count, gains, 0)
        in_suffix = indices >= (split := _find_best_suffixes(gains, segments)[segments])
        return jnp.where(in_suffix, middle, counts), jnp.where(in_suffix, split, segments)

    return fori_loop(jnp.int32(0), jnp.int32(bit_count), bisect, (jnp.zeros_like(indices),) * 2)[0]


def _find_best_suffixes(gains: Array, segments: Array) -> Array:
    """At each segment's first index, return the start of its best suffix, or `gains.size` if none.

    The window doubles in each iteration. In differences of one cumulative sum, the large costs
    of one segment would absorb the small gains of another.
    """
    size = gains.size

    def shift_left(x: Array, offset: Array) -> Array:
        return lax.dynamic_slice_in_dim(jnp.pad(x, (0, size), constant_values=-1), offset, size)

    def double_window(state: tuple) -> tuple:
        window, total, best, start = state
        in_segment = shift_left(segments, window) == segments
        next_total, next_best, next_start = (shift_left(x, window) for x in (total, best, start))
        added = jnp.where(in_segment, next_total, 0)
        use_next = in_segment & (next_best > best + added)
        best = jnp.where(use_next, next_best, best + added)
        return 2 * window, total + added, best, jnp.where(use_next, next_start, start)

    indices = jnp.arange(size, dtype=jnp.int32)
    max_length, state = max_over_vmap(indices - segments) + 1, (jnp.int32(1), gains, gains, indices)
    _, _, best, start = while_loop(lambda state: state[0] < max_length, double_window, state)
    return jnp.where(best > 0, start, size)


def interleave_by_dynamic_program(
    items: SortedList, marginal_loss: LossFn, swap_cost: Array, positives: Array
) -> Array:
    """Solve for negative eps, for as many lists at a time as fit in `_MAX_TABLE_BYTES`."""
    table_bytes = items.scores.size * positives.size // 8 + 1

    def solve_list(inputs: tuple) -> Array:
        return _run_dynamic_program(marginal_loss, *inputs)

    def solve_lists(*inputs: Array) -> Array:
        if len(inputs[-1]) * table_bytes <= _MAX_TABLE_BYTES:
            return jax.vmap(solve_list)(inputs)
        return lax.map(solve_list, inputs, batch_size=max(_MAX_TABLE_BYTES // table_bytes, 1))

    return vmap_as_one_batch(solve_lists)(items, swap_cost, positives)


def _run_dynamic_program(
    marginal_loss: LossFn, items: SortedList, swap_cost: Array, positives: Array
) -> Array:
    """Run the dynamic program of Song et al. (2016).

    It iterates from the last rank to the first, so each step is elementwise. Gains are relative
    to the ranking by score, which keeps them small. Each backpointer is one bit.
    """
    size, width = items.scores.size, positives.size
    indices = jnp.arange(width, dtype=jnp.int32)
    ordinals, word_count = (indices + 1).astype(swap_cost.dtype), -(-size // _WORD_BITS)
    steps = jnp.arange(word_count * _WORD_BITS, dtype=jnp.int32)
    negative_count = items.negative_count.astype(ordinals.dtype)
    # A window of this array holds the negative that each positive is compared with at one rank.
    reversed_indices = jnp.arange(steps.size - 1, -width, -1, dtype=jnp.int32).clip(0)
    reversed_negatives = items.get_negative_scores(reversed_indices)

    def process_rank(state: tuple, step: Array) -> tuple[tuple, None]:
        # values[i] is the highest gain of the positives after i, with i positives above this rank.
        values, total_gains, word = state
        negatives = lax.dynamic_slice_in_dim(reversed_negatives, step, width)
        gains = marginal_loss(
            ordinals, (steps.size - step).astype(ordinals.dtype) + 1, negative_count
        )
        gains -= _compute_swap_cost(swap_cost, negatives, positives)
        total_gains += jnp.where(negatives >= positives, gains, 0)
        candidates = values[1:] + total_gains
        is_positive = (candidates >= values[:-1]) & (indices < items.positive_count)
        values = jnp.append(jnp.where(is_positive, candidates, values[:-1]), values[-1])
        return (values, total_gains, 2 * word + is_positive.astype(jnp.uint32)), None

    def process_word(state: tuple, steps: Array) -> tuple[tuple, Array]:
        state, _ = scan(process_rank, state, steps)
        return state, state[2]

    def backtrack(i: Array, rank: Array) -> tuple[Array, Array]:
        word = table.at[word_count - 1 - rank // _WORD_BITS, i].get(mode="fill", fill_value=0)
        return i + (word >> (rank % _WORD_BITS).astype(jnp.uint32) & 1).astype(jnp.int32), i

    values = jnp.where(jnp.arange(width + 1, dtype=jnp.int32) == items.positive_count, 0, -jnp.inf)
    state = values.astype(ordinals.dtype), jnp.zeros_like(positives), jnp.zeros(width, jnp.uint32)
    _, table = scan(process_word, state, steps.reshape(word_count, _WORD_BITS))
    _, positives_above = scan(backtrack, jnp.int32(0), steps[:size])
    ranks = search_sorted(positives_above, indices, "right")
    return jnp.minimum(ranks - 1 - indices, interleave_by_score(items, positives))
