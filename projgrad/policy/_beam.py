"""Stochastic beam search: the trajectories with the largest Gumbels, extended in parallel."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from projgrad._core.control_flow import scan
from projgrad._core.pytrees import PyTree
from projgrad._core.sharding import run_replicated
from projgrad._core.tracing import call_with_cache
from projgrad.policy import _problem, _trajectory
from projgrad.policy._problem import StateFn, StepFn
from projgrad.policy._randomness import sample_children
from projgrad.policy._tables import find_largest, repeat_rows, select_tree, take_rows
from projgrad.policy._trajectory import ROOT_ROW, BeamSearchResult, Node, SearchTree

_MIN_LOG_RATIO = -20.0
"""Below this value of `x`, `1 - exp(-exp(x))` equals `exp(x)` to a relative error of 1e-9."""


class _Beam(NamedTuple):
    """The carry of the search loop.

    Attributes:
        nodes: `width` prefixes, in descending order of Gumbel. That of padding is `-inf`.
        is_done: `[width]`, true for a finished trajectory and for padding.
        threshold: `[]`, the largest Gumbel that was left out of the beam.
        has_nan: `[]`, whether a logit was NaN.
    """

    nodes: Node
    is_done: Array
    threshold: Array
    has_nan: Array


def _advance_beam(logits_fn: Any, step_fn: Any, beam: _Beam, depth: Array) -> tuple[_Beam, Node]:
    """Replace the prefixes of `beam` by their best children. Also return the replaced prefixes."""
    width = len(beam.is_done)

    def expand_node(node: Node, is_done: Array) -> tuple:
        logits = logits_fn(node.state)
        has_nan = ~is_done & jnp.isnan(logits).any()
        is_done |= has_nan | ~(logits > -jnp.inf).any()
        # A finished trajectory has one child, which inherits its probability and its Gumbel.
        logits = jnp.where(is_done, jnp.full_like(logits, -jnp.inf).at[0].set(0), logits)
        children = sample_children(node.seed, logits, node.log_prob, node.gumbel, width + 1)
        return *children, is_done, has_nan

    def extend_node(parent: Node, is_done: Array, row: Array, edge: tuple) -> tuple[Node, Array]:
        child, is_terminal = _trajectory.create_child(step_fn, parent, row, edge)
        is_done |= child.gumbel == -jnp.inf
        parent = parent._replace(gumbel=child.gumbel)
        return select_tree(is_done, parent, child), is_done | is_terminal

    children, is_argmax, is_done, has_nan = jax.vmap(expand_node)(beam.nodes, beam.is_done)
    # Rounding may tie another child with the policy's sample, which must stay first.
    is_sample = is_argmax & (jnp.arange(width) == 0)[:, None]
    priorities = jnp.where(is_sample, jnp.inf, children.gumbels).ravel()
    priorities = jnp.pad(priorities, (0, 1), constant_values=-jnp.inf)  # For a single action.
    priorities, indices = find_largest(priorities, width + 1)
    slots, columns = jnp.divmod(indices[:width], children.gumbels.shape[1])
    actions, log_probs, gumbels = take_rows(jax.tree.map(jnp.ravel, children), indices[:width])
    edges = columns if actions is None else actions, log_probs, gumbels
    parents, is_done = take_rows((beam.nodes, is_done), slots)
    nodes, is_done = jax.vmap(extend_node)(parents, is_done, depth * width + slots, edges)
    threshold = jnp.maximum(beam.threshold, priorities[width])
    return _Beam(nodes, is_done, threshold, beam.has_nan | has_nan.any()), beam.nodes


def _compute_log_weights(nodes: Node, threshold: Array) -> Array:
    """Return normalized `log(p / q)`, where `q` is the probability that `G` exceeds `threshold`."""
    threshold = jnp.maximum(threshold, jnp.finfo(threshold.dtype).min)
    log_ratios = jnp.maximum(nodes.log_prob - threshold, _MIN_LOG_RATIO)
    log_probs = jnp.maximum(nodes.log_prob, threshold + _MIN_LOG_RATIO)
    log_weights = log_probs - jnp.log(-jnp.expm1(-jnp.exp(log_ratios)))
    return jax.nn.log_softmax(jnp.where(nodes.gumbel > -jnp.inf, log_weights, -jnp.inf))


@run_replicated
def _compact_tree(nodes: Node, is_new: Array, rows: Array) -> SearchTree:
    """Return the tree of the nodes for which `is_new` holds. `rows` is `arange` of its size."""
    new_rows = jnp.cumsum(is_new, dtype=jnp.int32) - 1
    old_rows = rows.at[jnp.where(is_new, new_rows, len(rows))].set(
        jnp.arange(len(is_new), dtype=jnp.int32), mode="drop"
    )
    parents, actions, returns = take_rows((nodes.parent, nodes.action, nodes.reward), old_rows)
    return SearchTree(take_rows(new_rows, parents), actions, returns)


def _run_search(
    logits_fn: Any, step_fn: Any, key: Array, state: PyTree, eps: Array, *, horizon: int, width: int
) -> BeamSearchResult:
    slots, depths = jnp.arange(width, dtype=jnp.int32), jnp.arange(horizon, dtype=jnp.int32)
    roots = repeat_rows(_trajectory.create_root(key, state, eps.dtype), width)
    roots = roots._replace(gumbel=jnp.where(slots == 0, roots.gumbel, -jnp.inf))
    beam = _Beam(roots, slots > 0, jnp.full_like(eps, -jnp.inf), jnp.isnan(eps))
    beam = run_replicated(lambda x: x)(beam)  # An explicit `vmap` needs a mesh on each constant.
    beam, history = scan(functools.partial(_advance_beam, logits_fn, step_fn), beam, depths)

    # Row `depth * width + slot` is a slot of the beam at that depth. No action is taken from the
    # last beam, so its states are not appended, which would copy those of all the others.
    history = jax.tree.map(lambda x: x.reshape(horizon * width, *x.shape[2:]), history)
    nodes = jax.tree.map(lambda *x: jnp.concatenate(x), history, beam.nodes)
    has_nan = beam.has_nan | jnp.isnan(nodes.reward).any()
    nodes = nodes._replace(state=history.state, reward=_problem.set_nan_if(has_nan, nodes.reward))

    is_valid = beam.nodes.gumbel > -jnp.inf
    leaf_rows = jnp.where(is_valid, horizon * width + slots, ROOT_ROW)
    trajectories = jax.vmap(_trajectory.backtrack, (None, 0, None))(nodes, leaf_rows, depths)
    objectives = beam.nodes.gumbel + eps * trajectories.total_reward
    rows = jnp.arange(len(nodes.depth), dtype=jnp.int32)
    is_new = (nodes.gumbel > -jnp.inf) & (nodes.depth == rows // width)
    return BeamSearchResult(
        sampled=jax.tree.map(lambda x: x[0], trajectories),
        direct=take_rows(trajectories, jnp.argmax(objectives)),
        interactions=is_new.sum(dtype=jnp.int32) - 1,
        exact=~has_nan & (beam.threshold == -jnp.inf),
        tree=_compact_tree(nodes._replace(state=None), is_new, rows[: horizon * width + 1]),
        eps=eps,
        trajectories=trajectories,
        log_weights=_compute_log_weights(beam.nodes, beam.threshold),
    )


def direct_policy_beam_search(
    key: Array,
    logits_fn: StateFn,
    step_fn: StepFn,
    state: PyTree,
    eps: ArrayLike,
    *,
    horizon: int,
    width: int,
) -> BeamSearchResult:
    """Sample `width` distinct trajectories in parallel, by stochastic beam search.

    With `p` the probability of a trajectory and `G` its `log p` plus Gumbel noise, the beam holds
    the `width` trajectories with the largest `G`: a sample without replacement. Their weights are

        w ∝ p / q,    q = 1 - exp(-exp(log p - threshold))

    where `threshold` is the largest `G` outside the beam. `direct_policy_loss` uses all of them.

    A key gives the same noise as in `direct_policy_search`, and trajectories with a common prefix
    share its outcomes. The search is a `scan` of `horizon` steps, each of which calls `logits_fn`
    and `step_fn` under a `vmap` of size `width`. One call starts from one state: use `vmap` for a
    batch. A NaN logit or reward makes every return NaN.

    Args:
        key: A random key.
        logits_fn: `state -> [actions]`. `-inf` forbids an action. Forbidding all ends the episode.
        step_fn: `(key, state, action) -> (state, reward, done)`, with scalar `reward` and `done`.
        state: The initial state, any pytree. `horizon * width` states are stored, so close over
            constants.
        eps: A scalar that multiplies the return. Positive is risk-seeking and negative is
            risk-averse. Near 0 the gradient is that of the mean return. It does not affect which
            trajectories are sampled.
        horizon: The maximum number of steps in an episode.
        width: The number of trajectories. A gradient requires at least 2.

    Returns:
        A `BeamSearchResult`, which has no derivative. Pass it to `direct_policy_loss`.

    Raises:
        ValueError: If `horizon` or `width` is not a positive integer, `eps` is zero or not finite,
            or a function returns the wrong shape. A traced `eps` gives NaN instead.

    Examples:
        >>> def step_fn(key, state, action):  # The return is the sum of the actions.
        ...     return state, action, False
        >>> result = pg.direct_policy_beam_search(
        ...     jax.random.key(0), lambda _: jnp.zeros(2), step_fn, (), 50.0, horizon=2, width=4
        ... )
        >>> print(result.direct.actions, result.weights.round(2), result.exact)
        [1 1] [0.25 0.25 0.25 0.25] True

    References:
        Kool, van Hoof and Welling, Stochastic Beams and Where to Find Them: The Gumbel-Top-k Trick
        for Sampling Sequences Without Replacement, 2019.
    """
    horizon, width = _problem.check_size("horizon", horizon), _problem.check_size("width", width)
    _problem.check_size("horizon * width", horizon * width)
    state, callbacks = _problem.prepare_callbacks(logits_fn, step_fn, state)
    eps = _problem.as_eps(eps, jax.eval_shape(*callbacks[0]).dtype)
    return call_with_cache(_run_search, callbacks, key, state, eps, horizon=horizon, width=width)
