"""CartPole: environment steps until the mean episode lasts 195 of 200 steps."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax
from jax import Array

import projgrad as pg
from benchmarks.harness.sections import Config, Row
from benchmarks.quality import _policy_training
from benchmarks.quality._policy_training import Method, Task

IS_SLOW = True
COLUMNS = _policy_training.COLUMNS

HORIZON, SOLVED_RETURN, EVALUATION_EPISODE_COUNT, HIDDEN_SIZE = 200, 195, 20, 16
GRAVITY, TOTAL_MASS, POLE_MASS, HALF_LENGTH, FORCE, TIME_STEP = 9.8, 1.1, 0.1, 0.5, 10.0, 0.02
MAX_POSITION, MAX_ANGLE = 2.4, jnp.pi / 15


def _reset_environment(key: Array) -> Array:
    return jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)


def _step_environment(key: Array, state: Array, action: Array) -> tuple:
    """The dynamics of Gym's CartPole-v0."""
    _, velocity, angle, angular_velocity = state
    sin, cos, moment = jnp.sin(angle), jnp.cos(angle), POLE_MASS * HALF_LENGTH
    force = (FORCE * (2 * action - 1) + moment * angular_velocity**2 * sin) / TOTAL_MASS
    inertia = HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / TOTAL_MASS)
    angular_acceleration = (GRAVITY * sin - cos * force) / inertia
    acceleration = force - moment * angular_acceleration * cos / TOTAL_MASS
    state += TIME_STEP * jnp.stack([velocity, acceleration, angular_velocity, angular_acceleration])
    return state, 1.0, (abs(state[0]) > MAX_POSITION) | (abs(state[2]) > MAX_ANGLE)


def _init_params(key: Array) -> tuple[Array, ...]:
    input_kernel = jax.random.normal(key, (4, HIDDEN_SIZE)) / 2
    return input_kernel, jnp.zeros(HIDDEN_SIZE), jnp.zeros((HIDDEN_SIZE, 2))


def _compute_logits(params: tuple, state: Array) -> Array:
    return jnp.tanh(state @ params[0] + params[1]) @ params[2]


def _sample_episodes(params: tuple, key: Array, episode_count: int) -> tuple[Array, ...]:
    """Return states, actions and a mask, each with the leading axes `[episodes, HORIZON]`."""

    def take_step(carry: tuple, noise: Array) -> tuple:
        state, is_running = carry
        action = jnp.argmax(_compute_logits(params, state) + noise)
        next_state, _, done = _step_environment(key, state, action)
        carry = jnp.where(done, state, next_state), is_running & ~done
        return carry, (state, action, is_running)

    def sample_episode(key: Array) -> tuple:
        reset_key, noise_key = jax.random.split(key)
        noise = jax.random.gumbel(noise_key, (HORIZON, 2))
        return jax.lax.scan(take_step, (_reset_environment(reset_key), True), noise)[1]

    return jax.vmap(sample_episode)(jax.random.split(key, episode_count))


def _is_solved(params: tuple, key: Array) -> Array:
    return _sample_episodes(params, key, EVALUATION_EPISODE_COUNT)[2].sum(1).mean() >= SOLVED_RETURN


def _compute_reinforce_loss(params: tuple, key: Array, count: int, discount: Array) -> tuple:
    """Use the discounted return-to-go, minus its mean over the episodes that are still running."""
    states, actions, mask = _sample_episodes(jax.lax.stop_gradient(params), key, count)
    remaining = jax.lax.cumsum(mask.astype(int), 1, reverse=True)
    returns = jnp.cumsum(discount ** jnp.arange(HORIZON))[remaining - 1] * mask
    advantages = (returns - returns.sum(0) / mask.sum(0).clip(1)) * mask
    losses = optax.softmax_cross_entropy_with_integer_labels(
        _compute_logits(params, states), actions
    )
    return (advantages * losses).sum() / count, mask.sum()


def _compute_beam_loss(params: tuple, key: Array, width: int, eps: Array) -> tuple:
    reset_key, key = jax.random.split(key)
    logits_fn, state = functools.partial(_compute_logits, params), _reset_environment(reset_key)
    result = pg.direct_policy_beam_search(
        key, logits_fn, _step_environment, state, eps, horizon=HORIZON, width=width
    )
    return pg.direct_policy_loss(logits_fn, result), result.interactions


def generate_rows(config: Config) -> Iterator[Row]:
    task = Task(_init_params, _is_solved, (0.05, 0.1, 0.2), step_limit=20_000)
    methods = [
        Method("REINFORCE with a baseline", _compute_reinforce_loss, "discount", (0.99, 0.95, 0.9)),
        Method("Beam search", _compute_beam_loss, "eps", (-0.3, -1.0, 0.1)),
    ]
    return _policy_training.compare_methods(config, task, methods, max_ratio=1.3)
