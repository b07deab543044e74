"""Line plots: the history of a training run, and the error of the direct gradient."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from matplotlib.axes import Axes

from projgrad._core.pytrees import PyTree, as_arrays
from projgrad.direct import direct_loss
from projgrad.noise import Gumbel, Normal, Off
from projgrad.oracles import Oracle
from projgrad.plot._axes import get_or_create_axes


def _as_series(name: str, values: ArrayLike) -> np.ndarray:
    if np.ndim(values) != 1:
        raise ValueError(f'"{name}" must have shape [steps], got {np.shape(values)}.')
    return np.asarray(values, float)


def history(
    loss: ArrayLike | Mapping[str, ArrayLike],
    violation: ArrayLike | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot the task loss against the step, with the violation on a second y-axis.

    Args:
        loss: `[steps]`, or a mapping from labels to such series.
        violation: `[steps]`, from `pg.violation`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes of the loss.

    Raises:
        ValueError: If a series is not one-dimensional.

    Examples:
        >>> pg.plot.history([0.9, 0.4, 0.1], [0.0, 0.0, 0.0]).get_xlabel()
        'step'
    """
    ax, losses = get_or_create_axes(ax), loss if isinstance(loss, Mapping) else {"task loss": loss}
    lines = [ax.plot(_as_series(name, values), label=name)[0] for name, values in losses.items()]
    ax.set(xlabel="step", ylabel="task loss")
    if violation is not None:
        right_ax, violation = ax.twinx(), _as_series("violation", violation)
        lines += right_ax.plot(violation, ":", color="0.3", label="violation")
        maximum = violation[np.isfinite(violation)].max(initial=0) or 1e-6
        right_ax.set(ylabel="violation", ylim=(-0.05 * maximum, 1.5 * maximum))
    ax.legend(handles=lines, fontsize=8)
    return ax


def bias_variance(
    scores: PyTree,
    target: PyTree,
    oracle: Oracle,
    eps: Sequence[float],
    *,
    key: Array,
    noise: Gumbel | Normal | None = None,
    central: bool = False,
    draws: int = 20_000,
    ax: Axes | None = None,
) -> Axes:
    """Plot the squared bias and the variance of a one-sample direct gradient against `eps`.

    Both are relative to the squared norm of the gradient of the expected loss. That reference is
    the score-function estimate, which has no `eps`. A dotted line marks the smallest squared bias
    that `draws` samples can resolve.

    Args:
        scores: The scores of one example, with no batch axis.
        target: The target of that example.
        oracle: From `pg.oracles`, or your own.
        eps: `[values]`, all of one sign.
        key: A random key.
        noise: `Gumbel()` by default, or `Normal`. Only its type and scale are used.
        central: As in `direct_loss`.
        draws: The number of noise samples for each `eps`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `eps` has mixed signs, `scores` is a batch, `noise` has another type, or the
            loss is the same for every sample.

    Examples:
        >>> oracle, key = pg.oracles.Multiclass(), jax.random.key(0)
        >>> ax = pg.plot.bias_variance([0.0, 1.0], 0, oracle, [-0.1, -1, -10], key=key)
    """
    noise, eps_values = Gumbel() if noise is None else noise, np.asarray(eps, np.float32)
    if type(noise) not in (Gumbel, Normal):
        raise ValueError(f"noise must be Gumbel or Normal, got {noise!r}.")
    if eps_values.ndim != 1 or not ((eps_values > 0).all() or (eps_values < 0).all()):
        raise ValueError(f"eps must be a list of numbers of one sign, got {eps}.")
    scores = optax.tree.cast(as_arrays(scores), np.float32)

    def sample_gradient(key: Array, eps: ArrayLike) -> tuple[Array, Array, Array]:
        standard = jax.tree.map(noise.standard, optax.tree.split_key_like(key, scores), scores)
        loss, pullback = jax.vjp(
            lambda x: direct_loss(x, target, oracle, eps, central=central, noise=Off()),
            optax.tree.add_scale(scores, np.asarray(noise.scale, np.float32), standard),
        )
        if loss.ndim:
            raise ValueError(f"scores must be one example, got the batch shape {loss.shape}.")
        return loss, ravel_pytree(standard)[0], ravel_pytree(pullback(np.float32(1)))[0]

    sample, keys = jax.vmap(sample_gradient, (0, None)), jax.random.split(key, draws)
    losses, standard, _ = (np.asarray(x, np.float64) for x in sample(keys, eps_values[0]))
    score_function = standard if type(noise) is Normal else -np.expm1(-standard - np.euler_gamma)
    unbiased = (losses - losses.mean())[:, None] * score_function / np.asarray(noise.scale)
    expected = unbiased.mean(0)
    if not (squared_norm := expected @ expected):
        raise ValueError("The loss is the same for every sample. Increase the scale of noise.")
    gradients = (np.asarray(sample(keys, value)[2], np.float64) for value in eps_values)
    errors = [(((g.mean(0) - expected) ** 2).sum(), g.var(0).sum()) for g in gradients]
    bias, variance = np.transpose(errors) / squared_norm
    resolution = (variance + unbiased.var(0).sum() / squared_norm) / draws

    ax = get_or_create_axes(ax)
    ax.loglog(abs(eps_values), bias, "o-", label="squared bias")
    ax.loglog(abs(eps_values), variance, "s-", label="variance of one draw")
    ax.loglog(abs(eps_values), resolution, ":", color="0.4", label="smallest measurable bias")
    ax.set(xlabel="eps" if eps_values[0] > 0 else "-eps", ylabel="fraction of the squared gradient")
    ax.legend(fontsize=8)
    return ax
