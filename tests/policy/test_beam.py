import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import softmax
from scipy.stats import chisquare

import projgrad as pg
from tests.policy import tree_environment
from tests.policy.tree_environment import (
    EDGE_COUNT,
    HORIZON,
    KEYS,
    LOGITS,
    PATHS,
    RETURNS,
    compute_gumbels,
    compute_log_probs,
    get_path_indices,
)

pytestmark = [pytest.mark.usefixtures("strict_dtypes"), pytest.mark.unoptimized]

KEY, nan, inf = jax.random.key(0), np.nan, np.inf


def search(
    logits_fn=tree_environment.logits_fn,
    step_fn=tree_environment.step_fn,
    state=0,
    eps=1.0,
    key=KEY,
    **options,
):
    options = {"horizon": HORIZON, "width": 4} | options
    return pg.direct_policy_beam_search(key, logits_fn, step_fn, state, eps, **options)


@functools.cache
def run_narrow_searches():
    return jax.jit(jax.vmap(lambda key: search(key=key)))(KEYS)


@jax.jit
def compute_full_gradient(logits, rewards, eps):
    def step_fn(key, node, action):
        node, _, done = tree_environment.step_fn(key, node, action)
        return node, rewards[node], done

    def compute_loss(logits):
        result = search(logits.__getitem__, step_fn, eps=eps, width=len(PATHS) + 2)
        return pg.direct_policy_loss(logits.__getitem__, result), result

    return jax.grad(compute_loss, has_aux=True)(logits)


def compute_expected_gradient(logits, coefficients):
    """Return the gradient of `-sum(coefficients * log p)` over `PATHS`, in float64."""
    gradient = np.zeros(logits.shape)
    for coefficient, path in zip(coefficients, PATHS, strict=True):
        for node, action in path:
            gradient[node] += coefficient * softmax(np.float64(logits[node]))
            gradient[node, action] -= coefficient
    return gradient


@given(
    arrays(np.float32, LOGITS.shape, elements=st.integers(-8, 8)),
    arrays(np.float32, len(LOGITS), elements=st.integers(-3, 3)),
    st.sampled_from([-50, -1, -1e-7, 1e-7, 0.1, 1, 50]),
    st.sampled_from([0, 1e4]),
)
def test_full_beam_gives_the_exact_gradient(logit_offsets, rewards, eps, reward_offset):
    logits = LOGITS + logit_offsets
    returns = np.array([sum(rewards[tree_environment.get_child(*e)] for e in p) for p in PATHS])
    log_probs = compute_log_probs(logits)
    tilted = softmax(log_probs + eps * np.float64(returns))
    expected = compute_expected_gradient(logits, (tilted - softmax(log_probs)) / eps)
    rewards = rewards + np.float32(reward_offset) * np.isin(np.arange(len(rewards)), [1, 2, 3])
    gradient, result = compute_full_gradient(logits, rewards, np.float32(eps))
    assert result.exact
    np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=5e-6)


def test_full_beam_holds_each_trajectory_once_and_pads_the_rest():
    _, result = compute_full_gradient(LOGITS, tree_environment.REWARDS, np.float32(1))
    trajectories = jax.tree.map(lambda x: x[:-2], result.trajectories)
    indices = get_path_indices(trajectories)
    assert sorted(indices) == list(range(len(PATHS)))
    assert result.interactions == EDGE_COUNT
    np.testing.assert_allclose(trajectories.total_reward, RETURNS[indices], atol=1e-6)
    expected = np.append(np.exp(compute_log_probs()[indices]), [0, 0])
    np.testing.assert_allclose(result.weights, expected, rtol=1e-5)
    assert not result.trajectories.mask[-2:].any()

    parents, actions, returns = (np.asarray(x)[: EDGE_COUNT + 1] for x in result.tree)
    nodes = [0]
    for parent, action in zip(parents[1:], actions[1:], strict=True):
        nodes.append(tree_environment.get_child(nodes[parent], action))
    assert set(zip(np.take(nodes, parents[1:]), actions[1:], strict=True)) == set().union(*PATHS)
    rewards = tree_environment.REWARDS[nodes[1:]]
    np.testing.assert_allclose(returns[1:] - returns[parents[1:]], rewards, atol=1e-6)


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_narrow_beam_samples_without_replacement(rank):
    """Test the joint distribution of the trajectories at `rank` and `rank + 1`."""
    indices = get_path_indices(run_narrow_searches().trajectories)
    assert (np.diff(np.sort(indices), axis=1) > 0).all()
    orders = np.array(list(itertools.permutations(range(len(PATHS)), rank + 2)))
    probs = np.exp(compute_log_probs())[orders]
    order_probs = (probs / (1 - probs.cumsum(1) + probs)).prod(1)
    expected, counts = np.zeros((2, len(PATHS), len(PATHS)))
    np.add.at(expected, tuple(orders[:, rank:].T), len(indices) * order_probs)
    np.add.at(counts, tuple(indices[:, rank : rank + 2].T), 1)
    is_possible = ~np.eye(len(PATHS), dtype=bool)
    assert expected[is_possible].min() > 5
    assert chisquare(counts[is_possible], expected[is_possible]).pvalue > 1e-3


def test_narrow_beam_matches_a_float64_enumeration():
    result, gumbels = run_narrow_searches(), compute_gumbels()
    indices, descending = get_path_indices(result.trajectories), -np.sort(-gumbels)
    beam_gumbels = np.take_along_axis(gumbels, indices, 1)
    np.testing.assert_allclose(beam_gumbels, descending[:, :4], atol=1e-5)
    np.testing.assert_array_equal(get_path_indices(result.sampled), indices[:, 0])
    best = np.take_along_axis(indices, (beam_gumbels + RETURNS[indices]).argmax(1)[:, None], 1)
    np.testing.assert_array_equal(get_path_indices(result.direct), best[:, 0])
    assert not result.exact.any()

    probs = np.exp(compute_log_probs())[indices]
    weights = probs / -np.expm1(-probs * np.exp(-descending[:, 4:5]))
    weights /= weights.sum(1, keepdims=True)
    np.testing.assert_allclose(result.weights, weights, rtol=1e-4)

    coefficients = softmax(np.log(weights) + RETURNS[indices], 1) - weights
    expected = compute_expected_gradient(LOGITS, np.bincount(indices.flat, coefficients.flat))
    gradient_fn = jax.grad(lambda w, result: pg.direct_policy_loss(w.__getitem__, result).sum())
    np.testing.assert_allclose(jax.jit(gradient_fn)(LOGITS, result), expected, rtol=1e-3)


def test_stochastic_outcomes_match_the_astar_search():
    def step_fn(key, state, action):
        noise = jax.random.uniform(key, dtype=jnp.float32)
        return {"noise": noise, "key": key}, noise, noise < 0.2

    def run_searches(key):
        arguments = key, lambda s: jnp.array([0, s["noise"]]), step_fn, {"noise": 0, "key": KEY}, 5
        beam = pg.direct_policy_beam_search(*arguments, horizon=3, width=8)
        return beam[:4], pg.direct_policy_search(*arguments, horizon=3, budget=14)[:4]

    beam, astar = jax.jit(jax.vmap(run_searches))(KEYS[:200])
    assert not beam[0].mask.all()
    assert jax.tree.all(jax.tree.map(lambda x, y: (x == y).all(), beam, astar))


def test_recurrent_gradient_matches_an_enumeration():
    def update_hidden(params, hidden, action):
        return jnp.tanh(params[0] @ hidden + params[1, action])

    def compute_loss(params):
        def step_fn(key, hidden, action):
            return update_hidden(params, hidden, action), action, False

        result = search(params[2].dot, step_fn, jnp.ones(2, jnp.float32), -2.0, width=8)
        return pg.direct_policy_loss(params[2].dot, result, step_fn=step_fn)

    def compute_objective(params):
        def compute_exponent(actions):
            hidden, exponent = jnp.ones(2, jnp.float32), -2 * actions.sum(dtype=jnp.float32)
            for action in actions:
                exponent += jax.nn.log_softmax(params[2] @ hidden)[action]
                hidden = update_hidden(params, hidden, action)
            return exponent

        sequences = np.array(list(itertools.product([0, 1], repeat=HORIZON)))
        return jax.nn.logsumexp(jax.vmap(compute_exponent)(sequences)) / 2

    params = np.float32(np.random.default_rng(0).normal(size=(3, 2, 2)))
    expected = jax.jit(jax.grad(compute_objective))(params)
    assert abs(expected[0]).max() > 1e-3
    np.testing.assert_allclose(jax.jit(jax.grad(compute_loss))(params), expected, atol=1e-6)


@jax.jit
def run_chain(logits, rewards, eps=1.0):
    """Return the result and the gradient for `[4, 2]` tables that are indexed by time."""

    def compute_loss(logits):
        result = search(logits.__getitem__, lambda _, t, a: (t + 1, rewards[t, a], False), eps=eps)
        loss = pg.direct_policy_loss(logits.__getitem__, result)
        return loss, (result, loss)

    gradient, (result, loss) = jax.grad(compute_loss, has_aux=True)(logits)
    return result, loss, gradient


def make_table(index=(), value=0):
    table = np.zeros((4, 2), np.float32)
    table[index] = value
    return table


def test_nan_propagates_except_from_terminal_states():
    for arguments in (
        (make_table((2, 1), nan), make_table(), 1.0),
        (make_table(), make_table((0, 1), nan), 1.0),
        (make_table(), make_table(), 0.0),
        (make_table(), make_table(), inf),
    ):
        result, loss, gradient = run_chain(*arguments)
        assert np.isnan([loss, result.direct.total_reward, *result.trajectories.total_reward]).all()
        assert np.isnan(gradient).any()
        assert not result.exact
    logits = make_table(3, nan) + make_table((0, 1), -inf)
    result, loss, gradient = run_chain(logits, make_table((0, 1), nan), 1.0)
    assert (result.exact, loss) == (True, 0)
    np.testing.assert_array_equal(gradient, 0)


def test_initial_state_with_no_action_gives_empty_trajectories():
    result, loss, gradient = run_chain(make_table(0, -inf), make_table(value=1), 1.0)
    assert (result.interactions, result.exact, loss) == (0, True, 0)
    assert not result.trajectories.mask.any()
    np.testing.assert_array_equal(gradient, 0)


@pytest.mark.parametrize("mask", [-inf, -1e9, np.finfo(np.float32).min])
def test_finite_masks_give_the_gradient_of_forbidden_actions(mask):
    _, loss, gradient = run_chain(make_table((slice(2), 1), mask), make_table((..., 1), 1), 1.0)
    assert loss in (0, -1)
    expected = (0.5 - softmax([0, 1])) * (np.arange(4) == 2)[:, None]
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


@pytest.mark.parametrize("penalty", [-1e9, -inf])
def test_large_penalty_does_not_hide_small_rewards(penalty):
    logits = make_table((0, 1), -inf) + make_table((1, 0), 5)
    _, _, gradient = run_chain(logits, make_table((1, 0), penalty) + make_table((2, 1), 1), 1.0)
    expected = softmax([5, 0]) - [0, 1], 0.5 - softmax([0, 1])
    np.testing.assert_allclose(gradient[1:3], expected, atol=1e-6)


def test_equal_returns_give_exactly_zero_gradient():
    logits = np.float32(np.random.default_rng(0).normal(size=(4, 2)))
    np.testing.assert_array_equal(run_chain(logits, make_table(value=0.3), 1e-3)[2], 0)


def test_rewards_can_be_assigned_after_the_search():
    logits = make_table((0, 1), -inf)
    result = run_chain(logits, make_table(), 1.0)[0]
    scores = np.asarray(result.trajectories.actions)[:, 2]
    result = result._replace(trajectories=result.trajectories._replace(total_reward=scores))
    gradient = jax.jit(jax.grad(lambda w: pg.direct_policy_loss(w.__getitem__, result)))(logits)
    np.testing.assert_allclose(gradient[2], 0.5 - softmax([0, 1]), atol=1e-6)


def test_long_horizon():
    def step_fn(key, state, action):
        return state, action, False

    logits = jnp.bfloat16([0, 1, -1e9])
    result = search(lambda _: logits, step_fn, (), key=jax.random.PRNGKey(0), horizon=5000)
    assert result.trajectories.mask.all()
    assert len(np.unique(result.trajectories.actions, axis=0)) == 4
    frequencies = np.mean(np.asarray(result.trajectories.actions), 1)
    np.testing.assert_allclose(frequencies, softmax([0, 1])[1], atol=0.025)
    np.testing.assert_allclose(result.weights, 0.25, rtol=1e-3)


def test_width_one_with_one_action():
    result = search(lambda _: [0], lambda key, t, a: (t, 1, False), width=np.int64(1))
    assert (result.weights.tolist(), result.sampled.total_reward, result.exact) == ([1], 3, True)
    with pytest.raises(ValueError, match="width >= 2"):
        pg.direct_policy_loss(lambda _: [0], result)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"width": 0}, "width must be a concrete integer"),
        ({"width": 2.0}, "width must be a concrete integer"),
        ({"width": 2**20, "horizon": 2**20}, r"horizon \* width must be"),
        ({"eps": 0}, "eps must be finite and non-zero"),
        ({"eps": "auto"}, "eps must be a real scalar"),
        ({"logits_fn": lambda t: jnp.zeros((4, 2))}, "one logit per action"),
        ({"step_fn": lambda key, t, a: (t, jnp.zeros(4), False)}, "reward must be a scalar"),
    ],
)
def test_invalid_arguments_raise(overrides, message):
    with pytest.raises(ValueError, match=message):
        search(**overrides)
