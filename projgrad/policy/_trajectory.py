"""The nodes that a search stores, and the trajectories that it returns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from projgrad._core.control_flow import scan
from projgrad._core.pytrees import PyTree
from projgrad._core.sharding import run_replicated
from projgrad.policy._randomness import derive_seed, derive_step_key, sample_root
from projgrad.policy._tables import take_rows

ROOT_ROW = 0


class Trajectory(NamedTuple):
    """One episode, padded to the horizon with the initial state and action 0.

    Attributes:
        actions: `[horizon]`, int32.
        mask: `[horizon]`, true for the steps that were taken.
        states: The state in which each action was taken. Each leaf is `[horizon, ...]`.
        total_reward: `[]`, the return.
        keys: `[horizon]`, the key that `step_fn` received at each step.
    """

    actions: Array
    mask: Array
    states: PyTree
    total_reward: Array
    keys: Array


class SearchTree(NamedTuple):
    """The prefixes that a search visited, in order. Row 0 is the root, the empty prefix.

    The rows after row `interactions` are undefined. An A* search has `budget + 1` rows, and a beam
    `horizon * width + 1`.

    Attributes:
        parents: `[rows]`, the row of each prefix without its last action.
        actions: `[rows]`, the last action of each prefix.
        returns: `[rows]`, the sum of the rewards of each prefix.
    """

    parents: Array
    actions: Array
    returns: Array


class SearchResult(NamedTuple):
    """The result of `direct_policy_search`. Under `vmap`, each array has a leading batch axis.

    Attributes:
        sampled: The trajectory with the largest `G`, which is a sample from the policy.
        direct: The finished trajectory with the largest `G + eps * return`.
        interactions: `[]`, the number of environment steps, those of `sampled` included.
        exact: `[]`, whether the search proved that no trajectory is better than `direct`.
        tree: The prefixes that the search visited.
        eps: `[]`, the `eps` of the search.
    """

    sampled: Trajectory
    direct: Trajectory
    interactions: Array
    exact: Array
    tree: SearchTree
    eps: Array


class BeamSearchResult(NamedTuple):
    """The result of `direct_policy_beam_search`. Under `vmap`, each array has a leading batch axis.

    Attributes:
        sampled: The trajectory with the largest `G`, which is a sample from the policy.
        direct: The trajectory of the beam with the largest `G + eps * return`.
        interactions: `[]`, the number of environment steps. A common prefix counts once.
        exact: `[]`, whether the beam holds every trajectory.
        tree: The prefixes that the search visited.
        eps: `[]`, the `eps` of the search.
        trajectories: A sample without replacement, in descending order of `G`. Each array has a
            leading axis of size `width`. If there are fewer trajectories, the last are empty.
        log_weights: `[width]`, the logarithm of `weights`.
    """

    sampled: Trajectory
    direct: Trajectory
    interactions: Array
    exact: Array
    tree: SearchTree
    eps: Array
    trajectories: Trajectory
    log_weights: Array

    @property
    def weights(self) -> Array:
        """`[width]`, the normalized importance weights, which are 0 for padding.

        `(weights * f(trajectories)).sum()` estimates the mean of `f` under the policy.
        """
        return jnp.exp(self.log_weights)


class Node(NamedTuple):
    """A prefix of actions. A table of nodes has a leading axis of rows.

    Attributes:
        state: The state after the prefix.
        seed: `[2]`, uint32, the source of the noise of its children.
        reward: `[]`, the sum of its rewards.
        depth: `[]`, its length.
        parent: `[]`, the row of its parent.
        action: `[]`, its last action.
        log_prob: `[]`, its log-probability.
        gumbel: `[]`, the largest `G` among the trajectories that start with it.
    """

    state: PyTree
    seed: Array
    reward: Array
    depth: Array
    parent: Array
    action: Array
    log_prob: Array
    gumbel: Array


def create_root(key: Array, state: PyTree, dtype: DTypeLike) -> Node:
    (seed, gumbel), zero, row = sample_root(key), jnp.zeros((), dtype), jnp.int32(ROOT_ROW)
    return Node(state, seed, zero, jnp.int32(0), row, jnp.int32(0), zero, gumbel.astype(dtype))


def create_child(step_fn: Any, parent: Node, row: Array, edge: tuple) -> tuple[Node, Array]:
    """Step the environment from `parent`, which is in `row`. Return the child, and `done`.

    `edge` is the child's `(action, log_prob, gumbel)`.
    """
    action, log_prob, gumbel = edge
    state, reward, done = step_fn(derive_step_key(parent.seed, action), parent.state, action)
    reward = parent.reward + reward.astype(parent.reward.dtype)
    seed = derive_seed(parent.seed, action)
    return Node(state, seed, reward, parent.depth + 1, row, action, log_prob, gumbel), done


@run_replicated
def backtrack(nodes: Node, leaf_row: Array, depths: Array) -> Trajectory:
    """Return the trajectory that ends at `leaf_row`. `depths` is `arange(horizon)`."""
    length, total_reward = take_rows((nodes.depth, nodes.reward), leaf_row)

    def move_to_parent(row: Array, depth: Array) -> tuple[Array, Array]:
        parent, is_taken = take_rows(nodes.parent, row), depth < length
        return jnp.where(is_taken, parent, row), jnp.where(is_taken, row, ROOT_ROW)

    _, rows = scan(move_to_parent, leaf_row, depths, reverse=True)
    actions, parents = take_rows((nodes.action, nodes.parent), rows)
    states, seeds = take_rows((nodes.state, nodes.seed), parents)
    keys = jax.vmap(derive_step_key)(seeds, actions)
    return Trajectory(actions, rows != ROOT_ROW, states, total_reward, keys)
