"""Sampling noisy copies of the scores."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from projgrad._core.pytrees import PyTree
from projgrad._core.sharding import get_varying_axes, run_with_auto_axes
from projgrad.noise import Noise, Off
from projgrad.solvers._batch import Batch, set_nan

_KEY_IMPL = "threefry2x32"
"""Its samples depend only on their index, which makes them independent of padding."""


def check_noise(noise: Any) -> Noise | Off:
    if not isinstance(noise, Noise | Off):
        raise ValueError(f"noise must come from pg.noise, such as Gumbel(), got {noise!r}.")
    return noise


def read_noise_scale(noise: Noise | Off, batch: Batch) -> Array:
    """Return the scale of `noise`, or NaN if it is traced and not positive."""
    scale = jnp.asarray(1 if isinstance(noise, Off) else noise.scale).astype(batch.dtype)
    return lax.stop_gradient(set_nan(scale, scale <= 0))


def _sample_noise(shape: tuple[int, ...], dtype: DTypeLike, noise: Noise, key: Array) -> Array:
    """Sample with a key for each row, so that padding at the end of any axis changes no value."""
    keys = key[None]
    for size in shape[:-1]:  # Flat arrays of keys compile several times faster than nested ones.
        keys = jax.vmap(functools.partial(jax.random.split, num=size))(keys).ravel()
    return jax.vmap(noise.standard, (0, None))(keys, jnp.zeros(shape[-1], dtype)).reshape(shape)


def perturb_scores(batch: Batch, noise: Noise | Off, key: Any, default_count: int) -> PyTree:
    """Return noisy samples of each example's scores, along a new axis after the batch axes.

    With no noise there is no such axis, so that XLA can share work with the noise-free solve.
    """
    if isinstance(noise, Off):
        return batch.solver_scores
    if key is None:
        raise ValueError(f"{noise!r} needs a random key here: pass key=, or noise=pg.noise.Off().")
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    if jax.random.key_impl(key) != _KEY_IMPL:
        key = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl=_KEY_IMPL)
    parts, structure = jax.tree.flatten(batch.solver_scores)
    scale, sample_count = read_noise_scale(noise, batch), noise.num_samples or default_count
    for axis in get_varying_axes(parts):  # Inside `shard_map`, each device gets its own noise.
        key = jax.random.fold_in(key, lax.axis_index(axis))

    def perturb_part(part: Array, key: Array) -> Array:
        shape = *batch.shape, sample_count, *part.shape[len(batch.shape) :]
        sample = functools.partial(_sample_noise, shape, part.dtype)
        values = run_with_auto_axes(sample, lambda _: PartitionSpec(*batch.partition), noise, key)
        return jnp.expand_dims(part, len(batch.shape)) + scale * values

    keys = jax.random.split(key, len(parts))
    return jax.tree.unflatten(structure, map(perturb_part, parts, keys, strict=True))
