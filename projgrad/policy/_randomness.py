"""Random numbers that depend on a prefix of actions, and not on the order of the search."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from projgrad.policy._tables import find_largest, take_rows

_CHILD_STREAM, _STEP_STREAM, _GUMBEL_STREAM, _ROOT_STREAM = range(4)
_MAX_DENSE_ACTIONS = 64
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def hash_threefry(seed: Array, high: int | Array, low: Array) -> tuple[Array, Array]:
    """Return Threefry-2x32 (Salmon et al. 2011) of the counter `(high, low)`, as `jax.random` does.

    On a CPU, JAX lowers its own to a loop, which costs more than the rest of a search step.
    """
    words = seed[0], seed[1], seed[0] ^ seed[1] ^ jnp.uint32(0x1BD11BDA)
    x0, x1 = words[0] + high, words[1] + low.astype(jnp.uint32)
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x0 += x1
            x1 = ((x1 << bits) | (x1 >> (32 - bits))) ^ x0
        x0, x1 = x0 + words[group % 3], x1 + words[(group + 1) % 3] + group
    return x0, x1


def _sample_gumbels(seed: Array, stream: int, count: int) -> Array:
    bits, _ = hash_threefry(seed, stream, jnp.arange(count, dtype=jnp.uint32))
    # Floats are densest near 0, so small uniforms map to the upper tail, which decides an argmax.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def sample_root(key: Array) -> tuple[Array, Array]:
    """Return the seed of the empty prefix, and the largest Gumbel of any trajectory."""
    seed = jax.random.bits(key, (2,), jnp.uint32)
    return seed, _sample_gumbels(seed, _ROOT_STREAM, 1)[0]


def derive_seed(seed: Array, action: Array, stream: int = _CHILD_STREAM) -> Array:
    return jnp.stack(hash_threefry(seed, stream, action))


def derive_step_key(seed: Array, action: Array) -> Array:
    return jax.random.wrap_key_data(derive_seed(seed, action, _STEP_STREAM), impl="threefry2x32")


class Children(NamedTuple):
    """Prefixes that extend one prefix by an action.

    Attributes:
        actions: `[children]`, or None if child `i` takes action `i`.
        log_probs: `[children]`, the log-probability of each longer prefix.
        gumbels: `[children]`, the largest Gumbel among the trajectories through each child, or
            `-inf` for a forbidden action.
    """

    actions: Array | None
    log_probs: Array
    gumbels: Array


def sample_children(
    seed: Array,
    logits: Array,
    log_prob: Array,
    gumbel: Array,
    count: int,
    previous_action: Array | None = None,
) -> tuple[Children, Array]:
    """Sample the children of a prefix, given its log-probability and its largest Gumbel.

    This is the top-down construction of Maddison et al. (2014), for all actions at once (Kool et
    al. 2019). A small action set gives all its children. A large one gives the `count` with the
    largest Gumbels, in descending order, starting after `previous_action`.

    Returns:
        The children, and for each whether it inherits `gumbel`.
    """
    # Clipping avoids `inf - inf` where actions are forbidden, which `debug_nans` would report.
    lowest = jnp.finfo(logits.dtype).min
    shifted = logits - logits.max(initial=lowest)
    log_policy = shifted - jnp.log(jnp.maximum(jnp.exp(shifted).sum(), 1))
    noise = _sample_gumbels(seed, _GUMBEL_STREAM, logits.size).astype(logits.dtype)
    perturbed, actions = log_policy + noise, jnp.arange(logits.size, dtype=jnp.int32)
    if logits.size <= max(count, _MAX_DENSE_ACTIONS):
        kept = None
        maximum, is_argmax = perturbed.max(), actions == lax.argmax(perturbed, 0, jnp.int32)
    elif previous_action is None:
        perturbed, kept = find_largest(perturbed, count)
        maximum, is_argmax = perturbed[0], actions[:count] == 0
    else:
        maximum, previous = perturbed.max(), take_rows(perturbed, previous_action)
        is_later = jnp.where(actions > previous_action, perturbed <= previous, perturbed < previous)
        perturbed, kept = find_largest(jnp.where(is_later, perturbed, -jnp.inf), count)
        is_argmax = jnp.zeros(count, bool)
    log_probs = log_prob + (log_policy if kept is None else take_rows(log_policy, kept))
    log_gap = jnp.log(-jnp.expm1(jnp.minimum(perturbed - jnp.maximum(maximum, lowest), 0)))
    cutoff, untruncated = jnp.maximum(gumbel, lowest), jnp.maximum(log_prob + perturbed, lowest)
    gumbels = jnp.where(is_argmax, gumbel, -jnp.logaddexp(-cutoff, log_gap - untruncated))
    is_allowed = perturbed > -jnp.inf
    children = Children(kept, log_probs, jnp.where(is_allowed, gumbels, -jnp.inf))
    return children, is_allowed & is_argmax
