"""With more than 64 actions, both searches keep only the best children of a node."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

import projgrad as pg
from tests.policy.tree_environment import KEYS

pytestmark = [pytest.mark.usefixtures("strict_dtypes"), pytest.mark.unoptimized]

ACTION_COUNT, ALLOWED_COUNT = 70, 40
LOGITS, REWARDS = np.float32(np.random.default_rng(0).normal(0, 0.5, (2, ACTION_COUNT)))
LOGITS[ALLOWED_COUNT:] = -np.inf


def step_fn(key, state, action):
    return state, jnp.asarray(REWARDS)[action], False


def run_searches(search, search_count, eps=3.0, **options):
    search_fn = jax.vmap(lambda key: search(key, lambda _: LOGITS, step_fn, (), eps, **options))
    return jax.jit(search_fn)(KEYS[:search_count])


def assert_distribution(actions, log_weights):
    counts = np.bincount(actions, minlength=ALLOWED_COUNT)
    expected = softmax(np.float64(log_weights[:ALLOWED_COUNT])) * len(actions)
    assert chisquare(counts, expected).pvalue > 1e-3


def test_astar_visits_each_allowed_prefix_once():
    prefix_count = ALLOWED_COUNT + ALLOWED_COUNT**2
    result = run_searches(pg.direct_policy_search, 3, horizon=2, budget=prefix_count + 5)
    np.testing.assert_array_equal(result.interactions, prefix_count)
    assert result.exact.all()
    for parents, actions in np.stack(result.tree[:2], 1)[..., 1 : prefix_count + 1]:
        assert len(set(zip(parents, actions, strict=True))) == prefix_count
        assert actions.max() < ALLOWED_COUNT


def test_pruned_astar_follows_the_tilted_distribution():
    options = {"horizon": 1, "budget": ALLOWED_COUNT, "bound": lambda _: REWARDS.max()}
    result = run_searches(pg.direct_policy_search, 10_000, 2.0, **options)
    assert result.exact.all()
    assert result.interactions.min() < 16 < result.interactions.max()
    assert_distribution(result.sampled.actions[:, 0], LOGITS)
    assert_distribution(result.direct.actions[:, 0], LOGITS + 2 * REWARDS)


def test_narrow_beam_is_a_prefix_of_a_beam_that_keeps_all_children():
    narrow, wide = (
        run_searches(pg.direct_policy_beam_search, 500, horizon=2, width=width)
        for width in (5, ACTION_COUNT)
    )
    np.testing.assert_array_equal(narrow.trajectories.actions, wide.trajectories.actions[:, :5])
    assert_distribution(narrow.sampled.actions.ravel(), LOGITS)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It reads the CPU compiler's plan.")
@pytest.mark.parametrize(
    ("search", "options"),
    [(pg.direct_policy_beam_search, {"width": 8}), (pg.direct_policy_search, {"budget": 1280})],
    ids=["beam", "astar"],
)
def test_memory_does_not_scale_with_steps_times_actions(search, options):
    def run_search(key, embedding):
        def step_fn(key, hidden, action):
            return jnp.tanh(hidden + embedding[action]), hidden[0], False

        return search(key, embedding.dot, step_fn, embedding[0], 1.0, horizon=128, **options)

    embedding = jax.ShapeDtypeStruct((50_000, 32), jnp.float32)
    compiled = jax.jit(run_search).lower(KEYS[0], embedding).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20e6
    assert " sort(" not in compiled.as_text()
