"""Validation of the arguments of a search, and of the outputs of the user's functions."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from projgrad._core.dtypes import get_working_dtype
from projgrad._core.pytrees import PyTree
from projgrad._core.validation import is_concrete

type StateFn = Callable[[Any], ArrayLike]
type StepFn = Callable[[Array, Any, Array], tuple[Any, ArrayLike, ArrayLike]]


def check_size(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or not 0 < int(value) < 2**30:
        raise ValueError(f"{name} must be a concrete integer from 1 to 2**30, got {value!r}.")
    return int(value)


def as_eps(eps: Any, dtype: DTypeLike) -> Array:
    if np.ndim(eps) or np.dtype(getattr(eps, "dtype", type(eps))).kind in "OUc":
        raise ValueError(f"eps must be a real scalar, got {eps!r}.")
    if is_concrete(eps) and not 0 < abs(np.asarray(eps)) < np.inf:
        raise ValueError(f"eps must be finite and non-zero, since it divides the gradient: {eps}.")
    eps = lax.stop_gradient(jnp.asarray(eps, dtype))
    return set_nan_if((eps == 0) | jnp.isinf(eps), eps)


def as_scalar(name: str, value: Any) -> Array:
    if shape := np.shape(value):
        raise ValueError(f"{name} must be a scalar, got shape {shape}. To batch, vmap the search.")
    return jnp.asarray(value)


def set_nan_if(flag: Array, x: Array) -> Array:
    """Return `x`, or NaN with a NaN derivative. Without `flag`, `debug_nans` sees no NaN."""
    return x * (0 / (~flag).astype(x.dtype) + 1)


def compute_logits(logits_fn: StateFn, state: PyTree) -> Array:
    """Return the logits in float32 or wider, with `inf` clipped: its softmax would be NaN."""
    logits = jnp.asarray(logits_fn(state))
    if logits.ndim != 1 or logits.size == 0:
        raise ValueError(f"logits_fn must return one logit per action, got shape {logits.shape}.")
    dtype = get_working_dtype([logits.dtype] if jnp.issubdtype(logits.dtype, jnp.floating) else [])
    return jnp.minimum(logits.astype(dtype), jnp.finfo(dtype).max)


def take_step(step_fn: StepFn, key: Array, state: PyTree, action: Array) -> tuple:
    outputs = step_fn(key, state, action)
    if not isinstance(outputs, tuple | list) or len(outputs) != 3:
        raise ValueError("step_fn(key, state, action) must return (state, reward, done).")
    expected, actual = (jax.tree.map(jnp.shape, x) for x in (state, outputs[0]))
    if expected != actual:
        raise ValueError(f"step_fn must return a state with the shapes {expected}, got {actual}.")
    reward, done = as_scalar("reward", outputs[1]), as_scalar("done", outputs[2])
    return jax.tree.map(jnp.asarray, outputs[0]), reward, done.astype(bool)


def prepare_callbacks(logits_fn: StateFn, step_fn: StepFn, state: PyTree) -> tuple[PyTree, list]:
    """Return the initial state, and both functions as `call_with_cache` takes them.

    The state gets the dtypes that `step_fn` returns, so that `0` may stand for `0.0`. The functions
    validate their outputs and have no derivative.
    """

    def call_policy(state: PyTree) -> Array:
        return lax.stop_gradient(compute_logits(logits_fn, state))

    def call_step(*args: Any) -> tuple:
        return lax.stop_gradient(take_step(step_fn, *args))

    key, action = jax.random.key(0, impl="threefry2x32"), jnp.int32(0)
    state = lax.stop_gradient(jax.tree.map(jnp.asarray, state))
    output = jax.eval_shape(call_step, key, state, action)[0]
    state = jax.tree.map(lambda x, y: x if x.dtype == y.dtype else x.astype(y.dtype), state, output)
    return state, [(call_policy, state), (call_step, key, state, action)]
