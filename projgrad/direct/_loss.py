"""The task loss as a differentiable function."""

from typing import Any, Literal

from jax import Array
from jax.typing import ArrayLike

from projgrad._core.pytrees import PyTree
from projgrad.direct._eps import AdaptiveEps
from projgrad.direct._estimator import estimate_gradient, select_noise
from projgrad.direct._task import Task
from projgrad.noise import Noise, Off
from projgrad.oracles import Oracle


def direct_loss(
    scores: PyTree,
    targets: PyTree,
    oracle: Oracle,
    eps: Literal["auto"] | ArrayLike | AdaptiveEps = "auto",
    *,
    where: PyTree = None,
    central: bool = False,
    noise: Noise | Off | None = None,
    key: Array | None = None,
    context: PyTree = None,
    return_solution: bool = False,
) -> Any:
    """Compute the task loss of each example, with the direct gradient as its derivative.

    With `y(e)` the features of the output that maximizes `score + noise + e * loss`, the
    derivative with respect to `scores` is the mean over the noise of `(y(eps) - y(0)) / eps`.
    No other argument has a derivative, and there is no second derivative.

    With `eps="auto"`, each example's scores are first divided by their spread, inside the
    differentiated function, and the oracle selects the sign and the size of eps relative to the
    scale of its loss. Multiplying the scores or the loss by a constant then changes nothing else.

    Args:
        scores: `[..., *example_shape]`. Higher is better, and `-inf` is never selected.
        targets: The oracle's data for each example, such as its label, with the batch axes first.
        oracle: From `pg.oracles`, or your own.
        eps: `"auto"`, a number, an array of the batch shape, or `AdaptiveEps`. Negative moves
            toward a better output, and positive away from a worse one.
        where: True for valid entries. It has the shape of `scores` or of their leading axes.
        central: Use `(y(eps) - y(-eps)) / (2 eps)`, which has less bias and variance.
        noise: From `pg.noise`. None selects the oracle's default. With `eps="auto"`, its scale
            applies to the normalized scores.
        key: A random key, for sampled noise.
        context: Per-example data for the solver: a pytree of arrays with the batch axes first.
        return_solution: Also return the prediction, which costs no further solve.

    Returns:
        The loss of the noise-free prediction, in the batch shape, as float32 or wider. With
        `return_solution`, the pair `(loss, prediction)`. The prediction is `y(0)` without noise,
        in the shape of `scores`, and has no derivative.

    Raises:
        ValueError: If shapes do not match, a concrete target or `eps` is out of range, or the
            noise is sampled and `key` is None.

    Examples:
        >>> jax.value_and_grad(pg.direct_loss)(
        ...     jnp.array([1.0, 0.0]), [1, 0], pg.oracles.Enumerated(), -2.0, noise=pg.noise.Off()
        ... )
        (Array(1., dtype=float32), Array([ 0.5, -0.5], dtype=float32))

    References:
        McAllester, Hazan and Keshet, Direct loss minimization for structured prediction, 2010.
    """
    noise = select_noise(oracle, noise)
    task = Task.from_inputs(scores, targets, oracle, where, context)
    estimate = estimate_gradient(task, eps, central, noise, key)
    if return_solution:
        return estimate.loss, task.format_prediction(estimate.features)
    return estimate.loss
