"""`eps="auto"`: scores divided by their spread, and an eps relative to the scale of the loss."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from projgrad._core.derivatives import attach_jvp
from projgrad._core.pytrees import PyTree
from projgrad._core.sharding import get_varying_axes
from projgrad.direct._task import Task, solve_example
from projgrad.oracles._candidates import compute_mean_excess_loss
from projgrad.oracles._spread import Spread, compute_spread
from projgrad.protocols import (
    AutoEpsRule,
    HasAutoEpsRule,
    SupportsCandidateLosses,
    SupportsLossScale,
)
from projgrad.solvers._base import is_selectable
from projgrad.solvers._batch import Batch, expand_like, sum_examples


def get_auto_eps_rule(oracle: Any) -> AutoEpsRule:
    return oracle.auto_eps_rule if isinstance(oracle, HasAutoEpsRule) else AutoEpsRule()


def _measure_loss_scale(oracle: Any, scores: PyTree, target: PyTree) -> Array:
    """Return the typical change in the loss from replacing one selected entry with another."""
    if isinstance(oracle, SupportsLossScale):
        return jnp.asarray(oracle.loss_scale(scores, target))
    if isinstance(oracle, SupportsCandidateLosses):
        return compute_mean_excess_loss(scores, oracle.candidate_losses(scores, target))
    zeros = jax.tree.map(lambda s: jnp.where(is_selectable(s), 0, s), scores)
    one = jax.tree.leaves(scores)[0].dtype.type(1)
    best, worst = (solve_example(oracle, zeros, target, eps) for eps in (-one, one))
    distance = sum_examples(jax.tree.map(lambda a, b: abs(a - b), best.features, worst.features))
    return 2 * (worst.loss - best.loss) / jnp.where(distance > 0, distance, 1)


def compute_auto_eps(task: Task, rule: AutoEpsRule) -> Any:
    """Return eps for the normalized scores: one number, or one for each example."""
    if isinstance(task.oracle, HasAutoEpsRule) and not isinstance(task.oracle, SupportsLossScale):
        return task.batch.dtype.type(rule.eps)
    scale = task.vmap_examples(_measure_loss_scale).astype(task.batch.dtype)
    return rule.eps / jnp.where(scale > 0, scale, 1)


def _sum_batch(x: Array) -> Array:
    return lax.psum(x.sum(), get_varying_axes(x))


def _pool_spreads(spread: Spread) -> tuple[Array, Array, Array]:
    """Return each example's divisor, and the weights of the tangent of its logarithm.

    With one degree of freedom, as in binary classification, an example's own spread would reduce
    its scores to a sign. Those examples use the root mean square of the batch's spreads instead.
    """
    count = spread.degrees_of_freedom
    values = jnp.where(count > 0, spread.value, 0)
    maximum = lax.pmax(values.max(initial=0), get_varying_axes(values))
    weights = count * (values / jnp.where(maximum > 0, maximum, 1)) ** 2
    total, total_count = _sum_batch(weights), _sum_batch(count)
    divisor = jnp.where(count == 1, maximum * jnp.sqrt(total / total_count.clip(1)), spread.value)
    # If the batch has one degree of freedom in all, the divisor is treated as a constant.
    return divisor, count == 1, weights / jnp.where(total_count > 1, total, jnp.inf)


def _compute_normalized_tangent(batch_ndim: int, z: PyTree, inputs: tuple, tangents: tuple) -> Any:
    _, factor, spread, is_pooled, pool_weights = inputs
    weights = 1 / spread.value / spread.degrees_of_freedom.clip(1)
    products = jax.tree.map(jnp.multiply, spread.deviations, tangents[0])
    log_tangent = sum_examples(products, batch_ndim) * weights
    log_tangent = jnp.where(is_pooled, _sum_batch(pool_weights * log_tangent), log_tangent)

    def compute_part(z: Array, tangent: Array) -> Array:
        radial = jnp.where(jnp.isfinite(z), z, 0) * expand_like(log_tangent, z)
        return tangent * expand_like(factor, z) - radial

    return jax.tree.map(compute_part, z, tangents[0])


_get_tangent_fn = functools.cache(lambda n: functools.partial(_compute_normalized_tangent, n))


@functools.partial(jax.jit, static_argnums=(1, 3), inline=True)
def _normalize(scores: PyTree, batch_ndim: int, scale: float, is_centered: bool) -> tuple:
    spread = compute_spread(constant := lax.stop_gradient(scores), batch_ndim, is_centered)
    divisor, is_pooled, pool_weights = _pool_spreads(spread)
    factor = scale / divisor
    z = jax.tree.map(lambda s: s * expand_like(factor, s), constant)
    inputs = scores, factor, spread, is_pooled, pool_weights
    return attach_jvp(_get_tangent_fn(batch_ndim), z, *inputs), factor


def normalize_scores(batch: Batch, rule: AutoEpsRule) -> tuple[Batch, Array]:
    """Scale each example to the spread `rule.score_scale`. Also returns the factors.

    The derivative includes that of the spread, so it does not change the scale of the scores.
    """
    scores, factor = _normalize(batch.scores, len(batch.shape), rule.score_scale, rule.is_centered)
    return Batch(scores, batch.shape), factor
