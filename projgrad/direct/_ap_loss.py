"""AP-Loss: an error-driven update for a smoothed average precision."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from projgrad._core.pytrees import PyTree
from projgrad._kernels.search import search_sorted
from projgrad.direct._task import Task
from projgrad.noise import check_positive_scalar
from projgrad.oracles import AveragePrecision
from projgrad.oracles._lists import argsort_descending, scatter_permutation
from projgrad.oracles._targets import read_binary_labels
from projgrad.solvers._base import is_selectable
from projgrad.solvers._batch import set_nan


def _find_windows(x: Array) -> tuple[Array, Array]:
    """For the sorted `x`, find the items within 1 of each item, split at the integers.

    Returns the bounds `[4, n]`, which are the starts of the previous, the same and the next unit
    interval and the window's end, and the fractional parts of `x`.
    """
    floors, indices = jnp.floor(x), jnp.arange(x.size, dtype=jnp.int32)
    start = lax.cummax(jnp.where(floors != jnp.roll(floors, 1), indices, 0))
    stop = lax.cummin(jnp.where(floors != jnp.roll(floors, -1), indices + 1, x.size), reverse=True)
    low, high = search_sorted(x, x - 1, "right"), search_sorted(x, x + 1, "left")
    return jnp.stack([jnp.minimum(low, start), start, stop, jnp.maximum(high, stop)]), x - floors


def _sum_ramps(bounds: Array, fractions: Array, weights: Array) -> Array:
    """For each `i`, return the sum over `j` of `weights[j] * clip((x[i] - x[j] + 1) / 2, 0, 1)`.

    The cumulative sums hold only fractional parts, so no outlier or offset can dominate them.
    """
    low, start, stop, high = jnp.pad(weights.cumsum(), (1, 0))[bounds]
    moments = jnp.pad((weights * fractions).cumsum(), (1, 0))
    window_moments = moments[bounds[3]] - moments[bounds[0]]
    differences = fractions * (high - low) - window_moments + (start - low) - (high - stop)
    return jnp.maximum(low + (high - low + differences) / 2, 0)


@jax.jit
def _compute_loss_and_update(
    _: AveragePrecision, scores: Array, labels: Array, delta: Array
) -> tuple:
    is_positive, has_valid_labels = read_binary_labels(labels, is_selectable(scores))
    order, limit = argsort_descending(scores), jnp.finfo(scores.dtype).max
    scores, is_positive = scores[order], is_positive[order]
    positives = is_positive.astype(scores.dtype)
    negatives = (is_selectable(scores) & ~is_positive).astype(scores.dtype)
    bounds, fractions = _find_windows(jnp.clip(-scores / delta, -limit, limit))

    negatives_above = _sum_ramps(bounds, fractions, negatives)
    ranks = _sum_ramps(bounds, fractions, positives) + negatives_above + 0.5  # The item adds 0.5.
    errors = jnp.where(is_positive, negatives_above / ranks, 1)
    interpolated = lax.cummin(errors, reverse=True)  # Interpolated precision is non-increasing.
    mean_weights = positives / positives.sum().clip(1)
    is_reduced = errors > interpolated
    ratios = jnp.where(is_reduced, interpolated / jnp.where(is_reduced, errors, 1), 1)
    reversed_windows = scores.size - bounds[::-1, ::-1], 1 - fractions[::-1]
    negative_update = _sum_ramps(*reversed_windows, (mean_weights * ratios / ranks)[::-1])[::-1]
    update = scatter_permutation(negatives * negative_update - mean_weights * interpolated, order)
    return set_nan((mean_weights * interpolated).sum(), ~(has_valid_labels & (delta > 0))), update


def ap_loss(
    scores: ArrayLike, targets: ArrayLike, *, where: PyTree = None, delta: ArrayLike = 1.0
) -> Array:
    """Compute the AP-Loss of each list, with its error-driven update as the derivative.

    The value is one minus the interpolated average precision, with each comparison `a > b`
    replaced by `clip((a - b) / (2 * delta) + 0.5, 0, 1)`. It costs about one sort, and builds no
    matrix of pairs.

    Args:
        scores: `[..., n]`. Higher is better, and `-inf` is padding.
        targets: Binary labels `[..., n]`. A list with only one class has loss 0.
        where: True for valid entries.
        delta: The score difference at which a comparison saturates.

    Returns:
        The loss of each list, `[...]`.

    Raises:
        ValueError: If `delta` is not positive, or a concrete label is not binary.

    Examples:
        >>> pg.ap_loss([3.0, 0.0], [0, 1])
        Array(0.5, dtype=float32)

    References:
        Chen et al., Towards accurate one-stage object detection with AP-Loss, 2019.
    """
    check_positive_scalar(delta, "delta")
    task = Task.from_inputs(scores, targets, AveragePrecision(), where)
    delta = lax.stop_gradient(jnp.asarray(delta).astype(task.batch.dtype))
    return task.attach_gradient(*task.vmap_examples(_compute_loss_and_update, shared=(delta,)))
