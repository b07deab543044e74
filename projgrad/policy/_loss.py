"""The direct policy gradient, as the derivative of a loss."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from projgrad._core.control_flow import scan
from projgrad._core.pytrees import PyTree
from projgrad._core.tracing import call_with_cache
from projgrad._core.validation import is_concrete
from projgrad.policy._problem import StateFn, StepFn, compute_logits, set_nan_if, take_step
from projgrad.policy._tables import select_tree
from projgrad.policy._trajectory import BeamSearchResult, SearchResult, Trajectory


def _replay_states(step_fn: StepFn, initial_state: PyTree, steps: tuple) -> PyTree:
    """Recompute the states of a trajectory, so that they have derivatives."""

    def replay_step(state: PyTree, step: tuple[Array, Array, Array]) -> tuple[PyTree, PyTree]:
        key, action, is_taken = step
        state = select_tree(is_taken, state, initial_state)
        return step_fn(key, state, action)[0], state

    return scan(replay_step, initial_state, steps)[1]


def _compute_log_prob(
    logits_fn: StateFn, step_fn: StepFn | None, trajectory: Trajectory, is_included: Array
) -> Array:
    """Return the log-probability of the actions of `trajectory` for which `is_included` holds."""
    actions, mask, states, total_reward, keys = trajectory
    if step_fn is not None:
        key, state, action = jax.tree.map(lambda x: x[0], (keys, states, actions))
        callback = lambda *args: take_step(step_fn, *args), key, state, action
        states = call_with_cache(_replay_states, [callback], state, (keys, actions, mask), order=1)
    logits = jax.vmap(lambda x: compute_logits(logits_fn, x), axis_size=mask.size)(states)
    logits, is_counted = set_nan_if(jnp.isnan(total_reward), logits), mask & is_included
    log_policy = jax.nn.log_softmax(jnp.where(is_counted[:, None], logits, 0))
    is_taken = jax.nn.one_hot(actions, logits.shape[1], dtype=bool)
    return log_policy.sum(where=is_taken & is_counted[:, None])


@jax.jit
def _compute_beam_coefficients(log_weights: Array, returns: Array, eps: Array) -> Array:
    """Return `(softmax(log_weights + eps * returns) - weights) / eps`, without cancellation."""
    limit, weights = jnp.finfo(eps.dtype).max, jnp.exp(log_weights)
    returns = jnp.clip(returns.astype(eps.dtype), -limit / 2, limit / 2)
    center = jnp.argmax(log_weights + jnp.clip(eps * returns, -limit, limit))
    is_center = jax.nn.one_hot(center, len(returns), dtype=bool)
    tilts = jnp.clip(eps * (returns - returns.sum(where=is_center)), -limit, limit)
    tilts = jnp.where(log_weights == -jnp.inf, 0, tilts)
    # Subtracting the two distributions would lose all digits as the tilts approach 0.
    excess = jnp.expm1(jnp.clip(tilts, -1, 1))
    mean_excess = (weights * excess).sum()
    near = weights * (excess - mean_excess) / (1 + mean_excess)
    far = jax.nn.softmax(log_weights + tilts) - weights
    return jnp.where((abs(tilts) <= 1).all(), near, far) / eps


def _check_eps(eps: Any, expected: Array) -> Array:
    """Return the search's eps, `expected`, with NaN where a traced `eps` differs from it."""
    is_number = np.dtype(getattr(eps, "dtype", type(eps))).kind not in "OUc"
    if not is_number or np.shape(eps) not in ((), expected.shape):
        raise ValueError(f"eps must be omitted, or be the eps of the search, got {eps!r}.")
    with jax.ensure_compile_time_eval():
        ratio = jnp.asarray(eps, expected.dtype) / expected
        is_different = ~(abs(ratio - 1) <= 1e-6) & ~jnp.isnan(expected)
    if is_concrete(is_different) and np.any(np.asarray(is_different)):
        values = np.unique(np.asarray(expected))
        raise ValueError(f"eps={eps} differs from the eps of the search, {values}. Omit it.")
    return set_nan_if(is_different, expected)


def direct_policy_loss(
    logits_fn: StateFn,
    found: SearchResult | BeamSearchResult,
    eps: ArrayLike | None = None,
    *,
    step_fn: StepFn | None = None,
) -> Array:
    """Return minus the sampled return, with the direct policy gradient as its derivative.

    The derivative, with respect to whatever `logits_fn` closes over, is that of

        -(log p(direct) - log p(sampled)) / eps

    after `direct_policy_search`. After `direct_policy_beam_search`, with the weights `w` and the
    returns `R` of the trajectories held constant, it is that of

        -sum_i (softmax(log w + eps * R)_i - w_i) / eps * log p(trajectories_i)

    Both estimate the gradient of `-E log E_policy exp(eps * R) / eps`, where the outer expectation
    is over the environment. Neither is biased if the search is exact.

    Args:
        logits_fn: The policy of the search, closed over the parameters to differentiate.
        found: The result of either search, with any leading batch axes from `vmap`.
        eps: Optional, since the result holds it. If given, it must equal the search's.
        step_fn: Required if `step_fn` uses the parameters, as to update a recurrent state. The
            trajectories are then replayed through it. Without it, states are constants.

    Returns:
        One loss for each search, with the batch shape of `found`.

    Raises:
        ValueError: If `found` is not the result of a search, its beam has width 1, or `eps` differs
            from the search's. Where the comparison is traced, a different `eps` gives NaN instead.

    Examples:
        >>> def step_fn(key, state, action):  # Action 1 is rewarded.
        ...     return state, action, True
        >>> logits = jnp.array([20.0, 0.0])
        >>> result = pg.direct_policy_search(
        ...     jax.random.key(0), lambda _: logits, step_fn, (), 50.0, horizon=1, budget=2
        ... )
        >>> print(jax.grad(lambda w: pg.direct_policy_loss(lambda _: w, result))(logits))
        [ 0.02 -0.02]

    References:
        Lorberbom, Maddison, Heess, Hazan and Tarlow, Direct Policy Gradients: Direct Optimization
        of Policies in Discrete Action Spaces, 2020.
    """
    if not isinstance(found, SearchResult | BeamSearchResult):
        raise ValueError(f"found must be the result of a search, got {type(found).__name__}.")
    if isinstance(found, BeamSearchResult) and found.log_weights.shape[-1] == 1:
        raise ValueError("The gradient compares trajectories, so it requires width >= 2, got 1.")
    if eps is not None:
        found = found._replace(eps=_check_eps(eps, found.eps))
    compute_log_prob = functools.partial(_compute_log_prob, logits_fn, step_fn)

    def compute_loss(result: SearchResult | BeamSearchResult) -> Array:
        if isinstance(result, BeamSearchResult):
            returns = result.trajectories.total_reward
            coefficients = _compute_beam_coefficients(result.log_weights, returns, result.eps)
            log_probs = jax.vmap(compute_log_prob)(result.trajectories, coefficients != 0)
            surrogate = (coefficients.astype(log_probs.dtype) * log_probs).sum()
            total_reward = returns[0]
        else:
            # The common prefix cancels. Excluding it makes the cancellation exact.
            has_diverged = jnp.cumsum(result.sampled.actions != result.direct.actions) > 0
            direct = compute_log_prob(result.direct, has_diverged)
            sampled = compute_log_prob(result.sampled, has_diverged)
            surrogate = (direct - sampled) / result.eps.astype(direct.dtype)
            total_reward = result.sampled.total_reward
        return (lax.stop_gradient(surrogate) - surrogate) - total_reward.astype(surrogate.dtype)

    for _ in range(found.exact.ndim):
        compute_loss = jax.vmap(compute_loss)
    return compute_loss(lax.stop_gradient(found))
