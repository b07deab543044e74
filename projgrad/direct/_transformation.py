"""The direct gradient as the first transformation of an Optax chain."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from projgrad._core.pytrees import PyTree, as_arrays
from projgrad._core.sharding import get_varying_axes
from projgrad.direct._eps import AdaptiveEps, check_eps, is_auto
from projgrad.direct._estimator import estimate_gradient, select_noise
from projgrad.direct._task import Task
from projgrad.noise import Noise, Off
from projgrad.oracles import Oracle
from projgrad.protocols import SupportsIsDefined


class DirectLossState(NamedTuple):
    """The state of `direct_loss_grad`. All fields are scalars."""

    step: Array
    """The number of updates so far."""
    task_loss: Array
    """The mean task loss of the latest batch."""
    changed_fraction: Array
    """The fraction of its examples whose gradient is above rounding level."""
    eps: Array
    """The mean eps of the latest batch, in the units of its scores."""


def direct_loss_grad(
    eps: Literal["auto"] | ArrayLike | optax.Schedule | AdaptiveEps,
    oracle: Oracle,
    *,
    central: bool = False,
    noise: Noise | Off | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Compute the gradient of the mean of `direct_loss`, as the first transformation of a chain.

    Call `update(None, state, params, scores=, pullback=, targets=, where=None, key=None,
    context=None)`, with `scores` and `pullback` from `jax.vjp`. The mean excludes examples that
    are all padding, and rankings with no positive.

    Args:
        eps: As in `direct_loss`, or a schedule.
        oracle: From `pg.oracles`, or your own.
        central: As in `direct_loss`.
        noise: As in `direct_loss`.

    Returns:
        A transformation whose state is a `DirectLossState`.

    Raises:
        ValueError: If `update` receives incoming updates, `mask=` instead of `where=`, or no
            `scores` or `pullback`.

    Examples:
        >>> tx = optax.chain(pg.direct_loss_grad("auto", pg.oracles.Multiclass()), optax.sgd(1.0))
        >>> x, labels, params = jnp.eye(2), jnp.array([0, 1]), jnp.zeros((2, 2))
        >>> scores, pullback = jax.vjp(lambda w: x @ w, params)
        >>> updates, _ = tx.update(
        ...     None, tx.init(params), params, scores=scores, pullback=pullback, targets=labels
        ... )
        >>> (x @ optax.apply_updates(params, updates)).argmax(-1)
        Array([0, 1], dtype=int32)
    """
    if not (callable(eps) or is_auto(eps) or isinstance(eps, AdaptiveEps)):
        check_eps(eps, np.shape(eps))
    noise = select_noise(oracle, noise)

    def init(params: PyTree) -> DirectLossState:
        return DirectLossState(*(jnp.zeros((), dtype) for dtype in ["int32"] + ["float32"] * 3))

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        scores: PyTree = None,
        pullback: Callable[[PyTree], tuple[PyTree]] | None = None,
        targets: PyTree = None,
        where: PyTree = None,
        key: Array | None = None,
        context: PyTree = None,
        **extra_args: Any,
    ) -> tuple[PyTree, DirectLossState]:
        if jax.tree.leaves(updates):
            raise ValueError(
                "direct_loss_grad creates the gradient, so its incoming updates must be None. Put "
                "it first in the chain, and wrappers like MultiSteps or apply_if_finite after it."
            )
        if scores is None or pullback is None:
            raise ValueError(
                "direct_loss_grad needs scores= and pullback= from jax.vjp, and targets=. Where "
                "extra arguments cannot be passed, as with Linen's TrainState, use direct_loss."
            )
        if "mask" in extra_args and where is None:
            raise ValueError(
                "direct_loss_grad takes the mask of valid entries as where=, not mask=."
            )
        step_eps = eps(state.step) if callable(eps) else eps
        # Inside `shard_map`, the pullback sums over the devices that share the parameters.
        axes = tuple(a for a in get_varying_axes(scores) if a not in get_varying_axes(params))

        def loss_fn(scores: PyTree) -> tuple[Array, tuple[Array, Array]]:
            task = Task.from_inputs(scores, targets, oracle, where, context)
            estimate = estimate_gradient(task, step_eps, central, noise, key, state.eps)
            is_counted, dtype = task.batch.is_valid, task.batch.dtype
            if isinstance(oracle, SupportsIsDefined):
                is_counted &= task.vmap_examples(lambda oracle, *x: oracle.is_defined(*x))
            count = jax.lax.psum(is_counted.sum(dtype=dtype), axes).clip(1)

            def average(x: Array) -> Array:
                return jax.lax.psum(x.sum(dtype=dtype), axes) / count

            eps = estimate.eps
            eps = average(jnp.where(is_counted, eps, 0)) if jnp.ndim(eps) else eps
            return average(estimate.loss), (average(estimate.is_changed & is_counted), eps)

        (loss, aux), cotangent = jax.value_and_grad(loss_fn, has_aux=True)(as_arrays(scores))
        gradients = pullback(cotangent)
        if type(gradients) is not tuple or len(gradients) != 1:
            raise ValueError(
                "pullback must return a tuple of one gradient, as it does when it comes from "
                "jax.vjp of a function of the parameters alone."
            )
        statistics = (jnp.asarray(x).astype(jnp.float32) for x in (loss, *aux))
        return gradients[0], DirectLossState(optax.safe_increment(state.step), *statistics)

    return optax.GradientTransformationExtraArgs(init, update)
