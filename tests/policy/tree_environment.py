"""An environment whose trajectories can be enumerated. The state is the index of the prefix."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p
from scipy.special import log_softmax

import projgrad as pg

ACTION_COUNT, HORIZON, NODE_COUNT = 3, 3, 40
_rng = np.random.default_rng(0)
LOGITS = np.float32(_rng.normal(0, 0.7, (NODE_COUNT, ACTION_COUNT)))
REWARDS = np.float32(_rng.normal(0, 0.6, NODE_COUNT))
LOGITS[1, 2] = LOGITS[7] = -np.inf  # A forbidden action, and a state with no allowed action.
IS_TERMINAL = np.isin(np.arange(NODE_COUNT), [3, 9])
KEYS = jax.random.split(jax.random.key(0), 20_000)


def get_child(node, action):
    return ACTION_COUNT * node + action + 1


def _enumerate_paths(node=0, path=()):
    """Return each trajectory as a tuple of `(node, action)`."""
    if len(path) == HORIZON or IS_TERMINAL[node] or np.isinf(LOGITS[node]).all():
        return [path]
    allowed = np.flatnonzero(np.isfinite(LOGITS[node]))
    return [p for a in allowed for p in _enumerate_paths(get_child(node, a), (*path, (node, a)))]


PATHS = _enumerate_paths()
LEAVES = np.array([get_child(*path[-1]) for path in PATHS])
RETURNS = np.array([sum(float(REWARDS[get_child(*edge)]) for edge in path) for path in PATHS])
EDGE_COUNT = len(set(itertools.chain(*PATHS)))


def compute_log_probs(logits=LOGITS):
    return np.array([sum(log_softmax(np.float64(logits[n]))[a] for n, a in path) for path in PATHS])


@functools.cache
def compute_gumbels():
    """Return `G` of every path for each of `KEYS`, in float64 and with JAX's own hash."""

    def hash_counter(seed, stream, index):
        counter = (np.full(len(KEYS), x, np.uint32) for x in (stream, index))
        return np.array(threefry2x32_p.bind(*seed, *counter))

    def sample_gumbel(seed, stream, index):
        return -np.log(-np.log1p(-(hash_counter(seed, stream, index)[0] + 0.5) / 2**32))

    root_seed = np.array(jax.vmap(lambda key: jax.random.bits(key, (2,), np.uint32))(KEYS)).T
    columns = []
    for path in PATHS:
        seed, log_prob, gumbel = root_seed, 0, sample_gumbel(root_seed, 3, 0)
        for node, action in path:
            log_probs = log_prob + log_softmax(np.float64(LOGITS[node]))
            perturbed = [x + sample_gumbel(seed, 2, a) for a, x in enumerate(log_probs)]
            gap = np.exp(-perturbed[action]) - np.exp(-np.max(perturbed, 0))
            gumbel = -np.log(np.exp(-gumbel) + gap)
            seed, log_prob = hash_counter(seed, 0, action), log_probs[action]
        columns.append(gumbel)
    return np.transpose(columns)


def logits_fn(node):
    return jnp.asarray(LOGITS)[node]


def step_fn(key, node, action):
    node = get_child(node, action)
    return node, jnp.asarray(REWARDS)[node], jnp.asarray(IS_TERMINAL)[node]


def compute_tight_bounds(sign):
    """Return the largest remaining return from each node, or the smallest if `sign` is -1."""
    bounds = np.full(NODE_COUNT, -np.inf)
    for path in PATHS:
        remaining = np.cumsum([sign * REWARDS[get_child(*edge)] for edge in path[::-1]])[::-1]
        np.maximum.at(bounds, [node for node, _ in path], remaining + 1e-4)
    return np.float32(sign * bounds)


@jax.jit(static_argnames=("budget", "first_improvement"))
def run_searches(eps, bounds=None, alpha=1.0, *, budget=EDGE_COUNT, first_improvement=False):
    def search(key):
        return pg.direct_policy_search(
            key,
            logits_fn,
            step_fn,
            0,
            eps,
            horizon=HORIZON,
            budget=budget,
            bound=None if bounds is None else lambda node: bounds[node],
            alpha=alpha,
            first_improvement=first_improvement,
        )

    return jax.vmap(search)(KEYS)


def get_path_indices(trajectories):
    """Return the index in `PATHS` of each trajectory."""
    actions, mask, states = map(np.asarray, trajectories[:3])
    leaves = (get_child(states, actions) * mask).max(-1)
    assert np.isin(leaves, LEAVES).all()
    return (leaves[..., None] == LEAVES).argmax(-1)
