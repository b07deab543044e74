"""The step of the finite difference: a number, or one that adapts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from projgrad._core.dataclass import PyTreeDataclass, dynamic_field
from projgrad._core.pytrees import PyTree
from projgrad._core.sharding import get_varying_axes
from projgrad._core.validation import is_concrete
from projgrad.solvers._batch import Batch

_MAX_GROWTH = 2.0**20
_DECAY = 0.8


def is_auto(eps: Any) -> bool:
    return isinstance(eps, str) and eps == "auto"


def check_eps(eps: Any, batch_shape: tuple[int, ...] = ()) -> None:
    """Require a non-zero number, or an array of them in `batch_shape`."""
    if isinstance(eps, list | tuple):
        eps = np.asarray(eps)
    is_number = np.dtype(getattr(eps, "dtype", type(eps))).kind not in "OUc"
    if not is_number or np.shape(eps) not in ((), batch_shape):
        alternatives = f', "auto" or an array of the batch shape {batch_shape}' * bool(batch_shape)
        raise ValueError(f"eps must be one number{alternatives}, got {eps!r}.")
    if is_concrete(eps) and not np.all((abs(np.asarray(eps)) > 0) & np.isfinite(np.asarray(eps))):
        raise ValueError(
            f"eps must be finite and not zero, got {eps}: the gradient is a difference divided "
            "by eps. A negative eps moves toward better outputs, a positive one away from worse."
        )


def read_eps(eps: Any, dtype: DTypeLike, batch_shape: tuple[int, ...] = ()) -> Any:
    """Validate and cast `eps`. A concrete one stays concrete, so an oracle can read its sign."""
    check_eps(eps, batch_shape)
    return (np.asarray(eps) if is_concrete(eps) else lax.stop_gradient(eps)).astype(dtype)[()]


def has_gradient(batch: Batch, gradient: PyTree) -> Array:
    """Return whether each example is valid and has a non-zero gradient."""
    return batch.is_valid & batch.reduce_any(jax.tree.map(lambda g: g != 0, gradient))


@dataclass(frozen=True, eq=False, repr=False)
class AdaptiveEps(PyTreeDataclass):
    """An eps that doubles until a fraction of the batch has a non-zero gradient.

    It stops earlier if no larger eps would change another example, as when nearly all are
    correct, and at `2**20 * start`. Each doubling costs a solve, and that test costs one more.
    `direct_loss_grad` starts from 0.8 times its previous eps, and other functions from `start`.

    Args:
        start: The sign of eps, and its minimum magnitude.
        share: The target fraction of the valid examples.

    Raises:
        ValueError: If `start` is 0 or not finite, or `share` is not in `(0, 1]`.

    Examples:
        >>> def loss_fn(scores):
        ...     eps, oracle = pg.AdaptiveEps(-1.0), pg.oracles.Multiclass()
        ...     return pg.direct_loss(scores, 1, oracle, eps, noise=pg.noise.Off())
        >>> jax.grad(loss_fn)(jnp.array([3.0, 0.0]))  # The label is the argmax at eps = -4.
        Array([ 0.25, -0.25], dtype=float32)
    """

    start: ArrayLike = dynamic_field()
    share: ArrayLike = dynamic_field(0.5)

    def __post_init__(self) -> None:
        check_eps(self.start)
        if np.ndim(self.share) or (is_concrete(self.share) and not 0 < np.asarray(self.share) <= 1):
            raise ValueError(f"AdaptiveEps's share must be in (0, 1], got {self.share}.")


def adapt_eps(
    eps: AdaptiveEps, batch: Batch, evaluate: Callable[[Any], tuple], previous: ArrayLike = 0.0
) -> tuple:
    """Select the eps for `batch`, given the `previous` step's. Returns `(*evaluate(eps), eps)`.

    `evaluate` returns the gradient, and whether eps changes each example.
    """
    start = read_eps(eps.start, batch.dtype)

    def count_examples(flags: Array) -> Array:
        return lax.psum((flags & batch.is_valid).sum(dtype=jnp.float32), get_varying_axes(flags))

    target_count = jnp.ceil(count_examples(batch.is_valid) * jnp.asarray(eps.share, jnp.float32))
    target_count = jnp.minimum(target_count, count_examples(evaluate(start * _MAX_GROWTH)[1]))

    def double_eps(state: tuple) -> tuple:
        gradient, is_changed = evaluate(eps := 2 * state[2])
        is_below_target = count_examples(is_changed) < target_count
        return gradient, is_changed, eps, is_below_target & (abs(eps) < abs(start) * _MAX_GROWTH)

    magnitude = jnp.maximum(abs(start), _DECAY * abs(jnp.asarray(previous, batch.dtype)))
    zeros = jax.tree.map(jnp.zeros_like, (batch.solver_scores, batch.is_valid))
    state = *zeros, jnp.sign(start) * magnitude / 2, jnp.asarray(True)
    while is_concrete(state) and state[3]:  # An eager `while_loop` would compile in every call.
        state = double_eps(state)
    # All devices share eps, so this loop must not cast it to varying.
    return (state if is_concrete(state) else lax.while_loop(lambda s: s[3], double_eps, state))[:3]
