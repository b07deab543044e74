import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32
from scipy.special import softmax
from scipy.stats import chisquare

import projgrad as pg
from projgrad.policy._frontier import Frontier
from projgrad.policy._randomness import hash_threefry
from tests.policy.tree_environment import (
    EDGE_COUNT,
    HORIZON,
    RETURNS,
    compute_gumbels,
    compute_log_probs,
    compute_tight_bounds,
    get_path_indices,
    run_searches,
)

pytestmark = pytest.mark.usefixtures("strict_dtypes")

KEY, nan, inf = jax.random.key(0), np.nan, np.inf
both_signs = pytest.mark.parametrize("eps", [-1.0, 1.0])


def search(
    logits_fn=lambda _: jnp.zeros(2),
    step_fn=lambda key, t, a: (t + 1, a, False),
    state=0,
    eps=1.0,
    key=KEY,
    **options,
):
    options = {"horizon": 3, "budget": 14} | options
    return pg.direct_policy_search(key, logits_fn, step_fn, state, eps, **options)


def assert_distribution(trajectories, log_weights):
    counts = np.bincount(get_path_indices(trajectories), minlength=len(RETURNS))
    assert chisquare(counts, softmax(log_weights) * counts.sum()).pvalue > 1e-3
    np.testing.assert_allclose(
        trajectories.total_reward, RETURNS[get_path_indices(trajectories)], atol=1e-6
    )


@both_signs
@pytest.mark.parametrize("pruned", [False, True])
def test_both_trajectories_follow_their_distributions(eps, pruned):
    result = run_searches(eps, compute_tight_bounds(np.sign(eps)) if pruned else None)
    assert result.exact.all()
    assert_distribution(result.sampled, compute_log_probs())
    assert_distribution(result.direct, compute_log_probs() + eps * RETURNS)


@both_signs
@pytest.mark.parametrize(("slack", "alpha"), [(0, 1.0), (1, 1.0), (0, 0.2), (1, 3.0), (inf, 1.0)])
def test_valid_bound_finds_the_argmax_in_fewer_steps(eps, slack, alpha):
    bounds = compute_tight_bounds(np.sign(eps))
    bounds = np.float32(np.where(np.isinf(bounds), 0, bounds) + np.sign(eps) * slack)
    exhaustive, result = run_searches(eps), run_searches(eps, bounds, alpha)
    for trajectories, objectives in (
        (result.sampled, compute_gumbels()),
        (result.direct, compute_gumbels() + eps * RETURNS),
    ):
        actual = np.take_along_axis(objectives, get_path_indices(trajectories)[:, None], 1)
        np.testing.assert_allclose(actual[:, 0], objectives.max(1), atol=1e-5)
    assert result.exact.all()
    assert (exhaustive.interactions == EDGE_COUNT).all()
    assert np.mean(np.asarray(result.interactions)) <= {0: 0.25, 1: 0.5, inf: 1}[slack] * EDGE_COUNT


@pytest.mark.parametrize("options", [{"budget": HORIZON + 2}, {"first_improvement": True}], ids=str)
def test_truncated_search_returns_its_incumbent(options):
    result = run_searches(1.0, compute_tight_bounds(1), **options)
    sampled, direct = get_path_indices(result.sampled), get_path_indices(result.direct)
    best, exact = (compute_gumbels() + RETURNS).argmax(1), np.asarray(result.exact)
    np.testing.assert_array_equal(sampled, compute_gumbels().argmax(1))
    assert (result.interactions <= options.get("budget", EDGE_COUNT)).all()
    assert ((direct == sampled) | (RETURNS[direct] > RETURNS[sampled])).all()
    assert (direct != sampled).any()
    assert (direct != best).any()
    assert (direct == best)[exact].all()
    assert exact.any()
    if "first_improvement" in options:
        np.testing.assert_array_equal(direct == sampled, best == sampled)


def test_budget_of_one_horizon_returns_the_sample():
    result = search(budget=3)
    assert (result.interactions, result.exact) == (3, False)
    assert result.direct.actions.tolist() == result.sampled.actions.tolist()


def test_outcomes_are_independent_of_search_order_and_batching():
    def step_fn(key, state, action):
        noise = jax.random.uniform(key)
        return {"noise": noise, "key": key, "t": state["t"] + 1}, noise, False

    def run_search(key, **options):
        initial_state = {"noise": 0, "key": jax.random.key(1), "t": 0}
        return search(step_fn=step_fn, state=initial_state, eps=5.0, key=key, **options)

    keys = jax.random.split(KEY, 200)
    exhaustive = jax.vmap(run_search)(keys)
    pruned = jax.lax.map(functools.partial(run_search, bound=lambda s: 3 - s["t"]), keys)
    np.testing.assert_array_equal(pruned.direct.states["noise"], exhaustive.direct.states["noise"])
    assert pruned.interactions.sum() < exhaustive.interactions.sum()
    same_action = exhaustive.sampled.actions[:, 0] == exhaustive.direct.actions[:, 0]
    same_noise = exhaustive.sampled.states["noise"][:, 1] == exhaustive.direct.states["noise"][:, 1]
    np.testing.assert_array_equal(same_noise, same_action)
    replayed = jax.vmap(jax.vmap(jax.random.uniform))(exhaustive.direct.keys).sum(1)
    np.testing.assert_allclose(replayed, exhaustive.direct.total_reward, rtol=1e-6)


def test_long_horizon():
    def run_search(key):
        logits = jnp.array([0.0, 1.0, -1e9, -90.0])
        return search(lambda _: logits, key=key, eps=1e3, horizon=1000, budget=5000)

    result = jax.vmap(run_search)(jax.random.split(KEY, 20))
    assert result.sampled.mask.all()
    assert result.direct.mask.all()
    assert np.mean(np.asarray(result.sampled.actions)) == pytest.approx(
        softmax([0, 1])[1], abs=0.01
    )
    assert (result.direct.total_reward >= result.sampled.total_reward).all()
    assert (result.direct.total_reward > result.sampled.total_reward).any()
    gradient = jax.grad(lambda w: pg.direct_policy_loss(lambda _: w, result, 1e3).mean())(
        jnp.zeros(4)
    )
    assert jnp.isfinite(gradient).all()
    assert gradient[3] < 0


def test_initial_state_with_no_action_gives_an_empty_episode():
    result = search(lambda _: jnp.full(2, -inf))
    assert (result.interactions, result.exact, result.direct.total_reward) == (0, True, 0)
    assert not result.sampled.mask.any()
    loss, gradient = jax.value_and_grad(
        lambda w: pg.direct_policy_loss(lambda _: w - inf, result, 1.0)
    )(jnp.zeros(2))
    assert (loss, gradient.tolist()) == (0, [0, 0])


def test_nan_propagates_except_from_terminal_states():
    @jax.jit
    def run_search(logit, reward, bound, eps):
        def nan_at(t, nan_time):
            return jnp.where(t == nan_time, nan, 0.0)

        return search(
            lambda t: jnp.zeros(2) + nan_at(t, logit),
            lambda key, t, a: (t + 1, nan_at(t, reward), False),
            eps=eps,
            bound=lambda t: nan_at(t, bound),
        )

    for arguments in (2, 9, 9, 1.0), (9, 0, 9, 1.0), (9, 9, 1, 1.0), (9, 9, 9, 0.0):
        result = run_search(*arguments)
        assert np.isnan([result.sampled.total_reward, result.direct.total_reward]).all()
        assert not result.exact
    assert jnp.isnan(
        jax.grad(lambda w: pg.direct_policy_loss(lambda _: w, run_search(9, 0, 9, 1.0), 1.0))(
            jnp.zeros(2)
        )
    ).any()
    assert run_search(3, 9, 3, 1.0).exact


def test_other_dtypes_and_legacy_keys():
    reference = search(lambda _: jnp.array([0.5, 0.0]), eps=2)
    expected = reference.direct.actions
    result = search(
        lambda _: jnp.bfloat16([0.5, 0]), eps=2, key=jax.random.PRNGKey(0), budget=np.int64(14)
    )
    np.testing.assert_array_equal(result.direct.actions, expected)
    assert (result.direct.keys == reference.direct.keys).all()
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        result = search(lambda _: np.array([0.5, 0]), eps=2)
        assert result.direct.total_reward.dtype == jnp.float64
        assert result.direct.actions.tolist() == expected.tolist()
    assert search(lambda _: [0, inf]).sampled.actions.tolist() == [1, 1, 1]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It reads the CPU compiler's plan.")
@pytest.mark.parametrize("bound", [None, lambda state: 1.0])
def test_memory_matches_the_formula_and_tables_are_not_copied(bound):
    def step_fn(key, state, action):
        return jnp.roll(state, action), state[0], False

    def run_search(key):
        return search(
            lambda s: s[:4],
            step_fn,
            jnp.zeros(50, jnp.float32),
            key=key,
            budget=10_000,
            bound=bound,
        )

    compiled = jax.jit(jax.vmap(run_search)).lower(jax.random.split(KEY, 3)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.1 * 3 * 10_001 * (200 + 12 * 4 + 32)
    loops, _ = compiled.as_text().split("\nENTRY")
    assert "10001" in loops
    assert not re.findall(r"100[01]\d\S* copy\(", loops)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"budget": 2}, "budget=2 must be at least horizon=3"),
        ({"budget": 1e3}, "budget must be a concrete integer"),
        ({"horizon": 0}, "horizon must be a concrete integer"),
        ({"eps": 0}, "eps must be finite and non-zero"),
        ({"eps": pg.AdaptiveEps(1.0)}, "eps must be a real scalar"),
        ({"alpha": -1}, "alpha must be"),
        ({"bound": 1.0}, "bound must be a function"),
        ({"bound": lambda t: jnp.zeros(2)}, r"bound\(state\) must be a scalar"),
        ({"logits_fn": lambda t: jnp.zeros((1, 2))}, "one logit per action"),
        ({"step_fn": lambda key, t, a: (t, 0.0)}, r"return \(state, reward, done\)"),
        ({"step_fn": lambda key, t, a: ((t, t), 0.0, False)}, "a state with the shapes"),
        ({"step_fn": lambda key, t, a: (t, jnp.zeros(1), False)}, "reward must be a scalar"),
    ],
)
def test_invalid_arguments_raise(overrides, message):
    with pytest.raises(ValueError, match=message):
        search(**overrides)


def test_hash_matches_jax():
    seed, counters = np.uint32([0x13198A2E, 0x03707344]), np.uint32([7, 2**32 - 1])
    result = hash_threefry(jnp.asarray(seed), 7, jnp.asarray(counters[1]))
    np.testing.assert_array_equal(result, threefry_2x32(seed, counters))


@jax.jit
def peek_after_each_update(rows, priorities):
    def apply_update(frontier, update):
        frontier = frontier.set_rows(update)
        return frontier, frontier.peek(()).row

    frontier = Frontier.create_empty(jnp.zeros((300, 1), jnp.float32))
    return jax.lax.scan(apply_update, frontier, (rows, priorities[:, None]))[1]


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, 15, 16, 255, 256, 299]), st.integers(-3, 3)),
        min_size=20,
        max_size=20,
    )
)
def test_frontier_returns_the_highest_priority(updates):
    rows, priorities = np.transpose(updates)
    table = np.full(300, -inf)
    for row, priority, top_row in zip(
        rows,
        priorities,
        peek_after_each_update(np.int32(rows), np.float32(priorities)).tolist(),
        strict=True,
    ):
        table[row] = priority
        assert top_row == table.argmax()
