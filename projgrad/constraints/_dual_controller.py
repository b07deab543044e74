"""The multiplier of one output constraint: a PI controller that adapts its own gain.

With `e` the value minus its bound, and `rho = gain / scale**2`:

    slope       = multiplier + rho * e      the derivative of the penalty, clipped to its sign
    multiplier += rho * e / integral_steps

This is the augmented Lagrangian with a damped dual step. `scale` is the largest `|e|` so far, so
the units of the value cancel. `gain` is in the units of the loss. It rises while `e` keeps its sign
and converges slowly, and falls while `e` is noise or oscillates. Everything is elementwise.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_INTEGRAL_STEP_RANGE = 30, 300
"""`integral_steps` must exceed the lag of momentum, or the multiplier oscillates."""

_RATE = 0.05
"""The weight of one step in the running means."""

_MAX_GROWTH = 3.0
"""An error counts as at most this multiple of `scale`, which limits a spike's effect."""

_INITIAL_GAIN, _MIN_GAIN = 1e-2, 1e-8
_FAST_INCREASE, _SLOW_INCREASE, _DECREASE = 0.2, 0.03, 0.9
"""The relative increases of `gain` in one step, and its factor of decrease."""

_MIN_RELATIVE_ERROR = 1e-5
"""An error below this fraction of `scale` may be rounding, and does not change `gain`."""

_MIN_PERSISTENCE = 0.6
"""The ratio `|mean(e)| / mean|e|` above which `e` is not noise: three standard deviations."""

_NOISE_FRACTION = 0.3
"""Noise may move the slope by this fraction of the multiplier."""


class ControllerState(NamedTuple):
    """Each array has the shape of the constrained value."""

    gain: Array
    integral_steps: Array
    scale: Array
    mean_error: Array
    lagged_error: Array
    """The running mean of `mean_error`."""
    mean_abs_error: Array
    mean_abs_change: Array
    last_error: Array
    rate: Array
    """The weight of the next sample. It is `1 / count` at first, so the means have no bias."""


def init_controller(zeros: Array) -> ControllerState:
    values = {"gain": _INITIAL_GAIN, "integral_steps": _INTEGRAL_STEP_RANGE[0], "rate": 1}
    return ControllerState(*(zeros + values.get(field, 0) for field in ControllerState._fields))


def _divide(numerator: Array, denominator: Array) -> Array:
    return numerator / jnp.where(denominator == 0, jnp.inf, denominator)


def _select_bound(multiplier: Array, value: Array, lower: Array, upper: Array) -> tuple[Array, ...]:
    """Return the error from the active or else the nearest bound, and the multiplier's range."""
    is_upper = jnp.where(multiplier == 0, upper - value <= value - lower, multiplier > 0)
    is_upper = (is_upper & (upper < jnp.inf)) | (lower == -jnp.inf)
    bound, is_target = jnp.where(is_upper, upper, lower), lower == upper
    low = jnp.where(is_upper & ~is_target, 0, -jnp.inf)
    high = jnp.where(is_upper | is_target, jnp.inf, 0)
    return value - jnp.where(jnp.isinf(bound), value, bound), low, high


def _limit_error(error: Array, scale: Array) -> Array:
    return jnp.clip(error, -_MAX_GROWTH * scale, _MAX_GROWTH * scale)


def _clip_slope(slope: Array, low: Array, high: Array, limit: Array) -> Array:
    return jnp.clip(slope, jnp.maximum(low, -limit), jnp.minimum(high, limit))


@jax.jit
def compute_penalty(
    multiplier: Array,
    state: ControllerState,
    value: Array,
    lower: Array,
    upper: Array,
    limit: float,
) -> Array:
    """Return `sum(slope * e)`, in which only `e` has a derivative."""
    error, low, high = _select_bound(multiplier, value, lower, upper)
    scale = jnp.maximum(state.scale, abs(_limit_error(error, state.scale)))
    slope = multiplier + _divide(state.gain * _divide(_limit_error(error, scale), scale), scale)
    # Bounding the penalty bounds the gradient too, if the parameters start to diverge.
    slope = _clip_slope(slope, low, high, limit / abs(error))
    return jnp.where(slope == 0, 0, lax.stop_gradient(slope) * error).sum()


def _update_statistics(state: ControllerState, error: Array) -> ControllerState:
    def update_mean(mean: Array, sample: Array) -> Array:
        return mean + state.rate * (sample - mean)

    mean_error = update_mean(state.mean_error, error)
    return state._replace(
        scale=jnp.maximum(state.scale, abs(error)),
        mean_error=mean_error,
        lagged_error=update_mean(state.lagged_error, mean_error),
        mean_abs_error=update_mean(state.mean_abs_error, abs(error)),
        mean_abs_change=update_mean(state.mean_abs_change, abs(error - state.last_error)),
        last_error=error,
        rate=jnp.maximum(state.rate / (1 + state.rate), _RATE),
    )


def _compute_increase(state: ControllerState, relative_error: Array, noise_limit: Array) -> Array:
    """Return the relative increase of the gain, for an error that keeps its sign."""
    # A mean lags by about 20 steps, so this is about how much the error fell in that time.
    progress = 1 - _divide(abs(state.mean_error), abs(state.lagged_error))
    is_falling = state.last_error * jnp.sign(state.mean_error) < 0.8 * state.mean_abs_error
    # A gain that is large for a loss of order 1 rises quickly only if that barely changes the
    # slope, or if the error does not fall at all. Otherwise a slow optimizer would wind it up.
    is_small = (state.gain < 1) & (relative_error > 0.05)
    is_negligible = (state.gain < noise_limit) & (state.gain * relative_error < 1)
    conditions = [is_falling, is_small, is_negligible | (progress < 0.01), progress < 0.1]
    increases = [0.0, _FAST_INCREASE, _SLOW_INCREASE, _SLOW_INCREASE / 6]
    return jnp.select(conditions, increases, 0.0)


def _adapt_gains(
    old: ControllerState, state: ControllerState, multiplier: Array, is_active: Array
) -> ControllerState:
    """Adapt `gain` and `integral_steps`, from the statistics before and after this step."""
    gain, error = state.gain, state.last_error
    relative_error = _divide(state.mean_abs_error, state.scale)
    noise_limit = _divide(_NOISE_FRACTION * abs(multiplier) * state.scale, relative_error)
    persistence = _divide(abs(state.mean_error), state.mean_abs_error)
    confidence = (persistence - _MIN_PERSISTENCE) / (1 - _MIN_PERSISTENCE)
    increase = confidence * _compute_increase(state, relative_error, noise_limit)
    # This is near 0 for a smooth error, 1.4 for white noise, and 2 for an unstable optimizer.
    roughness = _divide(state.mean_abs_change, state.mean_abs_error)
    # A small rough error may be the ringing of momentum, which a higher gain would sustain.
    max_gain = jnp.where(
        (roughness > 1) & (relative_error > 0.02), gain * (1 + _SLOW_INCREASE), gain
    )
    noisy_gain = jnp.clip(jnp.where(roughness > 1.7, 0, noise_limit), gain * _DECREASE, max_gain)
    is_noise = (confidence < 0) | (~is_active & (error * jnp.sign(state.mean_error) < 0))
    is_diverging = (error * jnp.sign(old.last_error) < 0) & (abs(error) > 3 * old.mean_abs_error)
    gain = jnp.select(
        [relative_error <= _MIN_RELATIVE_ERROR, is_diverging, is_noise, is_active],
        [gain, gain / 2, noisy_gain, gain * (1 + increase)],
        gain,
    )
    # A smooth error that changes its sign is an overshoot of the multiplier.
    is_overshoot = (confidence < 0) & (roughness < 0.5) & is_active
    steps = state.integral_steps
    steps = jnp.where(is_overshoot, steps * (1 + _SLOW_INCREASE), steps * (1 - _SLOW_INCREASE / 10))
    return state._replace(gain=gain, integral_steps=jnp.clip(steps, *_INTEGRAL_STEP_RANGE))


@jax.jit
def update_controller(
    multiplier: Array, old: ControllerState, value: Array, lower: Array, upper: Array, limit: float
) -> tuple[Array, ControllerState]:
    """Return the next multiplier and state. An entry whose value is not finite is unchanged."""
    error, low, high = _select_bound(multiplier, value, lower, upper)
    error = jnp.where(old.scale > 0, _limit_error(error, old.scale), error)
    state = _update_statistics(old, error)
    increment = _divide(old.gain * _divide(error, state.scale), state.scale) / old.integral_steps
    new_multiplier = _clip_slope(multiplier + increment, low, high, limit / state.mean_abs_error)
    is_violated = jnp.clip(state.mean_error, low, high) != 0
    state = _adapt_gains(
        old, state, new_multiplier, (new_multiplier * jnp.sign(multiplier) > 0) | is_violated
    )
    max_gain = limit * jnp.clip(
        _divide(state.scale, state.mean_abs_error), 1, 1 / _MIN_RELATIVE_ERROR
    )
    state = state._replace(gain=jnp.clip(state.gain, _MIN_GAIN, max_gain))
    return jax.tree.map(
        functools.partial(jnp.where, jnp.isfinite(value)),
        (new_multiplier, state),
        (multiplier, old),
    )
