"""A* sampling over trajectories: best-first search on Gumbels that are sampled top down."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from projgrad._core.control_flow import cond, max_over_vmap, while_loop
from projgrad._core.pytrees import PyTree
from projgrad._core.sharding import run_replicated
from projgrad._core.tracing import call_with_cache
from projgrad._core.validation import is_concrete
from projgrad.policy import _problem, _trajectory
from projgrad.policy._frontier import Cursor, Frontier
from projgrad.policy._problem import StateFn, StepFn
from projgrad.policy._randomness import Children, sample_children
from projgrad.policy._tables import read_row, repeat_rows, select_tree, write_row
from projgrad.policy._trajectory import Node, SearchResult, SearchTree

_NO_ROW = -1
_STORED_CHILD_COUNT = 16
"""The children that a node stores at a time, if the action set is large."""


class _Entry(NamedTuple):
    """A node, its stored children, and a bound on `eps * return` for trajectories through it."""

    node: Node
    children: Children
    upper_bound: Array


class _State(NamedTuple):
    """The carry of the search loop. Every array outside the first three fields is a scalar.

    Attributes:
        entries: The table of nodes, with `budget + 1` rows.
        frontier: The priority of each unvisited child.
        cursor: The next child to visit. XLA copies a table that is read before it is written, so
            an iteration reads this last, for the next one.
        row_count: The rows written. All searches of a `vmap` share it: one that has ended writes
            unused rows.
        sampled_row: The last row of the sampled trajectory, or `_NO_ROW` until it is finished.
        direct_row: Likewise for the incumbent, the best finished trajectory.
        best_objective: The incumbent's `G + eps * return`.
        has_nan: Whether a logit, reward or bound was NaN.
        interactions: The environment steps taken.
        is_active: Whether the search has not ended.
    """

    entries: _Entry
    frontier: Frontier
    cursor: Cursor
    row_count: Array
    sampled_row: Array
    direct_row: Array
    best_objective: Array
    has_nan: Array
    interactions: Array
    is_active: Array


def _is_nonempty(priorities: Array) -> Array:
    return priorities.max() > -jnp.inf


def _prune_frontier(search: _State) -> _State:
    """Remove nodes from the top of the frontier while they cannot beat the incumbent."""

    def is_prunable(cursor: Cursor) -> Array:
        _, children, upper_bound = cursor.entry
        upper_bound += read_row(children.gumbels, cursor.child_index)
        is_dominated = (upper_bound <= search.best_objective) & (search.sampled_row != _NO_ROW)
        return is_dominated & _is_nonempty(cursor.priorities)

    def remove_top(carry: tuple[Frontier, Cursor]) -> tuple[Frontier, Cursor]:
        frontier, cursor = carry
        priorities = jnp.where(is_prunable(cursor), -jnp.inf, cursor.priorities)
        frontier = frontier.set_rows((cursor.row, priorities))
        return frontier, frontier.peek(search.entries)

    carry = search.frontier, search.cursor
    frontier, cursor = while_loop(lambda x: max_over_vmap(is_prunable(x[1])), remove_top, carry)
    is_active = search.is_active & _is_nonempty(cursor.priorities)
    return search._replace(frontier=frontier, cursor=cursor, is_active=is_active)


@dataclass(frozen=True)
class _AStarSearch:
    """The validated arguments of `direct_policy_search`, and the steps of its loop."""

    logits_fn: Callable[[PyTree], Array]
    step_fn: StepFn
    bound_fn: Callable[[PyTree], Array] | None
    eps: Array
    alpha: Array
    horizon: int
    budget: int
    first_improvement: bool

    def evaluate_node(
        self, node: Node, is_sampling: Any = False, previous_action: Array | None = None
    ) -> tuple[_Entry, Array, Array]:
        """Return the entry of `node`, its children's priorities, and whether an input was NaN."""
        logits, dtype = self.logits_fn(node.state), self.eps.dtype
        children, is_argmax = sample_children(
            node.seed, logits, node.log_prob, node.gumbel, _STORED_CHILD_COUNT, previous_action
        )
        scaled_reward, limit = self.eps * node.reward, jnp.finfo(dtype).max
        bound = self.bound_fn and self.bound_fn(node.state).astype(dtype)
        heuristic = jnp.inf if bound is None else self.eps * bound
        offset = scaled_reward + self.alpha * jnp.where(jnp.isinf(heuristic), 0, heuristic)
        priorities = jnp.clip(children.gumbels + offset, -limit, limit)
        priorities = jnp.where(children.gumbels > -jnp.inf, priorities, -jnp.inf)
        # The actions that inherit the root's Gumbel are the policy's sample, which is tried first.
        priorities = jnp.where(is_sampling & is_argmax, jnp.inf, priorities)
        entry = _Entry(node, children, jnp.minimum(scaled_reward + heuristic, limit))
        return entry, priorities, jnp.isnan(logits).any() | jnp.isnan(heuristic)

    def insert_node(self, search: _State, node: Node, done: Array) -> _State:
        """Store `node` and the cursor's priorities, update the incumbent, and move the cursor."""
        row, is_active, is_sampling = (
            search.row_count,
            search.is_active,
            search.sampled_row == _NO_ROW,
        )
        entry, priorities, is_invalid = self.evaluate_node(node, is_sampling)
        objective = node.gumbel + self.eps * node.reward
        has_nan = search.has_nan | (is_active & (jnp.isnan(objective) | (is_invalid & ~done)))
        is_leaf = is_active & (done | has_nan | ~_is_nonempty(priorities))
        is_better = is_leaf & (is_sampling | (objective > search.best_objective))
        sampled_row = jnp.where(is_leaf & is_sampling, row, search.sampled_row)
        direct_row = jnp.where(is_better, row, search.direct_row)
        best_objective = jnp.where(is_better, objective, search.best_objective)

        entries = write_row(search.entries, row, entry)
        frontier = search.frontier.set_rows(
            (search.cursor.row, search.cursor.priorities),
            (row, jnp.where(is_active & ~is_leaf, priorities, -jnp.inf)),
        )
        cursor = frontier.peek(entries)
        should_stop = has_nan | (self.first_improvement & (direct_row != sampled_row))
        is_active &= (row < self.budget) & ~should_stop & _is_nonempty(cursor.priorities)
        incumbent = sampled_row, direct_row, best_objective, has_nan
        return _State(
            entries, frontier, cursor, row + 1, *incumbent, search.interactions, is_active
        )

    def refill_children(self, search: _State) -> _State:
        """Load the next children of the cursor's node, if all the stored ones were visited."""
        row, (node, children, _), priorities, _ = search.cursor
        is_exhausted = ~_is_nonempty(priorities) & (children.gumbels[-1] > -jnp.inf)

        def load_children() -> tuple[Children, Array]:
            entry, new_priorities, _ = self.evaluate_node(node, False, children.actions[-1])
            return select_tree(
                should_load, (entry.children, new_priorities), (children, priorities)
            )

        should_load = search.is_active & is_exhausted
        loaded = cond(max_over_vmap(should_load), load_children, lambda: (children, priorities))
        entries = search.entries._replace(
            children=write_row(search.entries.children, row, loaded[0])
        )
        return search._replace(entries=entries, cursor=search.cursor._replace(priorities=loaded[1]))

    def visit_child(self, search: _State) -> _State:
        """Take the cursor's action in the environment."""
        row, (parent, children, _), priorities, index = search.cursor
        action, log_prob, gumbel = read_row(children, index)
        edge = index if action is None else action, log_prob, gumbel
        child, done = _trajectory.create_child(self.step_fn, parent, row, edge)
        is_visited = search.is_active & (jnp.arange(priorities.size, dtype=jnp.int32) == index)
        search = search._replace(
            cursor=search.cursor._replace(priorities=jnp.where(is_visited, -jnp.inf, priorities)),
            interactions=search.interactions + jnp.int32(search.is_active),
        )
        search = search if action is None else self.refill_children(search)
        search = self.insert_node(search, child, done | (child.depth == self.horizon))
        return search if self.bound_fn is None else _prune_frontier(search)

    def init_state(self, root: Node) -> _State:
        shapes = jax.eval_shape(self.evaluate_node, root)[:2]
        entry, priorities = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        entry, zero, no_row = entry._replace(node=root), jnp.int32(0), jnp.int32(_NO_ROW)
        entries, false = repeat_rows(entry, self.budget + 1), jnp.bool(False)
        frontier = Frontier.create_empty(entries.children.gumbels)
        cursor = Cursor(zero, entry, priorities, zero)
        search = _State(
            entries, frontier, cursor, zero, no_row, no_row, root.reward, false, zero, ~false
        )
        # An explicit `vmap` cannot batch constants that have no mesh.
        return run_replicated(lambda x: x)(self.insert_node(search, root, false))

    def extract_result(self, search: _State) -> SearchResult:
        nodes, children, upper_bounds = search.entries
        nodes = nodes._replace(reward=_problem.set_nan_if(search.has_nan, nodes.reward))
        is_dominated = children.gumbels + upper_bounds[:, None] <= search.best_objective
        exact = ~search.has_nan & (is_dominated | (search.frontier.priorities == -jnp.inf)).all()
        depths = jnp.arange(self.horizon, dtype=jnp.int32)
        sampled = _trajectory.backtrack(nodes, search.sampled_row, depths)
        direct = _trajectory.backtrack(nodes, search.direct_row, depths)
        tree = SearchTree(nodes.parent, nodes.action, nodes.reward)
        return SearchResult(sampled, direct, search.interactions, exact, tree, self.eps)


def _run_search(
    logits_fn: Any, step_fn: Any, bound_fn: Any, inputs: tuple, *, options: tuple[int, int, bool]
) -> SearchResult:
    key, state, eps, alpha = inputs
    eps = _problem.set_nan_if(~(alpha >= 0), eps)
    astar = _AStarSearch(logits_fn, step_fn, bound_fn, eps, alpha, *options)
    search = astar.init_state(_trajectory.create_root(key, state, eps.dtype))
    search = while_loop(lambda x: max_over_vmap(x.is_active), astar.visit_child, search)
    return astar.extract_result(search)


def direct_policy_search(
    key: Array,
    logits_fn: StateFn,
    step_fn: StepFn,
    state: PyTree,
    eps: ArrayLike,
    *,
    horizon: int,
    budget: int,
    bound: StateFn | None = None,
    alpha: ArrayLike = 1.0,
    first_improvement: bool = False,
) -> SearchResult:
    """Sample a trajectory, and search for one with a better return by A* sampling.

    With `G(t)` the log-probability of the trajectory `t` plus Gumbel noise, and `R(t)` its return:

        sampled = argmax G(t)                  follows the policy
        direct = argmax G(t) + eps * R(t)      follows policy * exp(eps * R), if `exact`

    Trajectories with a common prefix share its outcomes. One call is one episode: use `vmap` for a
    batch. A NaN logit, reward or bound makes both returns NaN. Memory is `O(budget + actions)`.

    This search suits sparse rewards with a good `bound`. For dense rewards, large action sets and
    accelerators, see `direct_policy_beam_search`.

    Args:
        key: A random key. It fixes every trajectory's noise, whatever the order of the search.
        logits_fn: `state -> [actions]`. `-inf` forbids an action. Forbidding all ends the episode.
        step_fn: `(key, state, action) -> (state, reward, done)`, with scalar `reward` and `done`.
        state: The initial state, any pytree. One is stored for each step, so close over constants.
        eps: A scalar. Positive moves toward better returns and is risk-seeking. Negative moves away
            from worse ones and is risk-averse. It multiplies a return, where in `direct_loss` it
            multiplies a loss.
        horizon: The maximum number of steps in an episode.
        budget: The maximum number of environment steps. The search returns the best trajectory
            that is finished by then.
        bound: `state -> []`, a bound on the remaining return: an upper bound for positive `eps`,
            and a lower bound for negative `eps`. It prunes and orders the search.
        alpha: The weight of the bound in the priority, `G + eps * (return + alpha * bound)`. Below
            1, the search prefers prefixes that have collected reward. Pruning always uses 1.
        first_improvement: Whether to stop at the first trajectory that beats `sampled`.

    Returns:
        A `SearchResult`, which has no derivative. Pass it to `direct_policy_loss`.

    Raises:
        ValueError: If `budget < horizon`, `eps` is zero or not finite, `alpha` is negative, or a
            function returns the wrong shape. A traced `eps` or `alpha` gives NaN instead.

    Examples:
        >>> def step_fn(key, position, action):  # Only three steps to the right are rewarded.
        ...     return position + action, position + action == 3, False
        >>> result = pg.direct_policy_search(
        ...     jax.random.key(0), lambda _: jnp.zeros(2), step_fn, 0, 50.0, horizon=3, budget=14
        ... )
        >>> print(result.direct.actions, result.direct.total_reward, result.exact)
        [1 1 1] 1.0 True

    References:
        Lorberbom, Maddison, Heess, Hazan and Tarlow, Direct Policy Gradients: Direct Optimization
        of Policies in Discrete Action Spaces, 2020.
    """
    horizon, budget = _problem.check_size("horizon", horizon), _problem.check_size("budget", budget)
    if budget < horizon:
        raise ValueError(
            f"budget={budget} must be at least horizon={horizon}: it counts environment steps, "
            "and the sampled trajectory alone may take that many."
        )
    if np.ndim(alpha) or (is_concrete(alpha) and not 0 <= np.asarray(alpha) < np.inf):
        raise ValueError(f"alpha must be a finite, non-negative scalar, got {alpha}.")
    if not (bound is None or callable(bound)):
        raise ValueError(f"bound must be a function of the state, got {bound!r}.")
    state, callbacks = _problem.prepare_callbacks(logits_fn, step_fn, state)
    bound_fn = bound and (lambda x: lax.stop_gradient(_problem.as_scalar("bound(state)", bound(x))))
    eps = _problem.as_eps(eps, jax.eval_shape(*callbacks[0]).dtype)
    inputs = key, state, eps, lax.stop_gradient(jnp.asarray(alpha, eps.dtype))
    options = horizon, budget, bool(first_improvement)
    return call_with_cache(_run_search, [*callbacks, (bound_fn, state)], inputs, options=options)
