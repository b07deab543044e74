import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import expit, logsumexp
from scipy.stats import norm

import projgrad as pg
from tests.policy.tree_environment import KEYS, LOGITS, RETURNS, compute_log_probs, run_searches


@pytest.mark.usefixtures("strict_dtypes")
@pytest.mark.parametrize("eps", [-1.0, 1.0])
def test_mean_gradient_matches_the_enumerated_objective(eps):
    def compute_objective(perturbation):
        return (
            -logsumexp(
                compute_log_probs(LOGITS + perturbation.reshape(LOGITS.shape)) + eps * RETURNS
            )
            / eps
        )

    @jax.jit
    def loss_fn(logits, result):
        return pg.direct_policy_loss(lambda node: logits[node], result, eps).mean()

    result = run_searches(eps)
    value, gradient = jax.value_and_grad(loss_fn)(jnp.asarray(LOGITS), result)
    expected = approx_fprime(np.zeros(LOGITS.size), compute_objective).reshape(LOGITS.shape)
    assert abs(expected).max() > 0.1
    np.testing.assert_allclose(gradient, expected, atol=0.008)
    assert value == pytest.approx(-float(result.sampled.total_reward.mean()), abs=1e-6)


def test_recurrent_gradient_with_the_search_inside_grad():
    def make_model(params):
        def step_fn(key, hidden, action):
            hidden = jnp.tanh(
                params["recurrent"] @ hidden
                + params["embedding"][action]
                + jax.random.normal(key, (3,))
            )
            return hidden, -action, action == 2

        return lambda hidden: params["output"] @ hidden, step_fn

    def loss_fn(params, key):
        logits_fn, step_fn = make_model(params)
        result = pg.direct_policy_search(
            key, logits_fn, step_fn, jnp.ones(3), -2.0, horizon=4, budget=45
        )
        return pg.direct_policy_loss(logits_fn, result, -2.0, step_fn=step_fn), result

    def compute_reference_loss(params, result):
        (logits_fn, step_fn), total = make_model(params), 0
        for sign, trajectory in (1, result.direct), (-1, result.sampled):
            hidden = jnp.ones(3)
            for key, action, is_taken in zip(
                trajectory.keys, trajectory.actions, trajectory.mask, strict=True
            ):
                total += (
                    sign * is_taken.astype(float) * jax.nn.log_softmax(logits_fn(hidden))[action]
                )
                hidden = step_fn(key, hidden, action)[0]
        return total / 2

    rng = np.random.default_rng(0)
    params = {
        name: jnp.asarray(rng.normal(size=(3, 3))) for name in ("recurrent", "embedding", "output")
    }
    keys = jax.random.split(jax.random.key(0), 10)
    gradient, result = jax.jit(jax.vmap(jax.grad(loss_fn, has_aux=True), (None, 0)))(params, keys)
    expected = jax.jit(jax.vmap(jax.grad(compute_reference_loss), (None, 0)))(params, result)
    assert gradient["recurrent"].any()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), gradient, expected)


def test_gradient_is_exactly_zero_without_an_improvement():
    result = run_searches(1e-9)
    gradient = jax.jit(
        jax.grad(lambda w, result: pg.direct_policy_loss(lambda n: w[n], result, 1e-9).sum())
    )
    assert not gradient(jnp.asarray(LOGITS), result).any()


def test_sign_of_eps_selects_risk_aversion_or_risk_seeking():
    """Action 1 has the higher mean reward, 1 against 0, and a standard deviation of 10."""

    def step_fn(key, state, action):
        return state, jnp.where(action == 1, 1 + 10 * jax.random.normal(key), 0), True

    def compute_loss(logits, eps, key):
        result = pg.direct_policy_search(
            key, lambda _: logits, step_fn, 0, eps, horizon=1, budget=2
        )
        return pg.direct_policy_loss(lambda _: logits, result, eps)

    gradient_fn = jax.jit(jax.vmap(jax.grad(compute_loss), (None, None, 0)))
    logits, rewards = np.float32([2, 0]), 1 + 10 * norm.ppf((np.arange(1000) + 0.5) / 1000)
    for eps in -2.0, 2.0:
        expected = (expit(-2) - expit(-2 + eps * rewards).mean()) / eps
        assert np.sign(expected) == -np.sign(eps)
        assert gradient_fn(logits, eps, KEYS)[:, 1].mean() == pytest.approx(expected, abs=0.008)


@pytest.mark.parametrize(
    ("search", "options"),
    [(pg.direct_policy_beam_search, {"width": 2}), (pg.direct_policy_search, {"budget": 2})],
    ids=["beam", "astar"],
)
def test_eps_comes_from_the_result_and_a_different_one_is_rejected(search, options):
    def compute_loss(logits, result, *eps):
        return pg.direct_policy_loss(lambda _: logits, result, *eps).sum()

    def run_search(key, eps):
        return search(
            key, lambda _: logits, lambda _, s, a: (s, a, True), 0, eps, horizon=1, **options
        )

    logits, gradient_fn = np.float32([20, 0]), jax.value_and_grad(compute_loss)
    result = jax.vmap(run_search)(KEYS[:2], np.float32([50.1, 100.2]))
    expected = np.array([1, -1]) * (1 / 50.1 + 1 / 100.2)
    for eps in (), (np.array([50.1, 100.2]),):
        np.testing.assert_allclose(
            jax.jit(gradient_fn)(logits, result, *eps)[1], expected, rtol=1e-5
        )
    assert all(np.isnan(x).all() for x in jax.jit(gradient_fn)(logits, result, -result.eps))

    first_result = jax.tree.map(lambda x: x[0], result)
    for arguments in (
        (result, 50.1),
        (first_result, -50.1),
        (first_result, 0),
        (first_result, np.nan),
    ):
        with pytest.raises(ValueError, match="differs from the eps of the search"):
            compute_loss(logits, *arguments)
        with pytest.raises(ValueError, match="differs from the eps of the search"):
            jax.jit(lambda w, arguments=arguments: compute_loss(w, *arguments))(logits)
    with pytest.raises(ValueError, match="eps must be omitted"):
        compute_loss(logits, result, "auto")
