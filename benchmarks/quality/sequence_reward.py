"""Fine-tuning an RNN on a sequence-level reward: tokens generated until the mean reward is 0.9."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import projgrad as pg
from benchmarks.harness.sections import Config, Row
from benchmarks.quality import _policy_training
from benchmarks.quality._policy_training import Method, Task

IS_SLOW = True
COLUMNS = _policy_training.COLUMNS

VOCABULARY_SIZE, LENGTH, PROMPT_COUNT, HIDDEN_SIZE, SOLVED_REWARD = 16, 8, 4, 32, 0.9
CONTINUATIONS = np.random.default_rng(0).integers(VOCABULARY_SIZE, size=(PROMPT_COUNT, 4, LENGTH))
"""The continuations of each prompt in the pretraining data. The first is the reference."""


def _compute_reward(prompt: Array, tokens: Array) -> Array:
    """Return the mean of the fractions of unigrams and bigrams that match the reference."""
    is_match = tokens == jnp.asarray(CONTINUATIONS)[prompt, 0]
    return (is_match.mean() + (is_match[1:] & is_match[:-1]).mean()) / 2


def _update_hidden(params: dict, hidden: Array, token: Array) -> Array:
    return jnp.tanh(hidden @ params["recurrent"] + params["embedding"][token])


def _encode_prompt(prompt: Array) -> Array:
    return 3 * jax.nn.one_hot(prompt, HIDDEN_SIZE)


def _compute_log_policy(params: dict, prompt: Array, tokens: Array) -> Array:
    def read_token(hidden: Array, token: Array) -> tuple[Array, Array]:
        return _update_hidden(params, hidden, token), hidden

    hidden = jax.lax.scan(read_token, _encode_prompt(prompt), tokens)[1]
    return jax.nn.log_softmax(hidden @ params["output"])


def _sample_sequences(params: dict, key: Array, count: int) -> tuple[Array, Array]:
    """Return `count` consecutive copies of each prompt, and a continuation of each."""

    def sample_token(hidden: Array, noise: Array) -> tuple[Array, Array]:
        token = jnp.argmax(hidden @ params["output"] + noise)
        return _update_hidden(params, hidden, token), token

    prompts = jnp.arange(PROMPT_COUNT).repeat(count)
    noise = jax.random.gumbel(key, (len(prompts), LENGTH, VOCABULARY_SIZE))
    scan_fn = functools.partial(jax.lax.scan, sample_token)
    return prompts, jax.vmap(scan_fn)(_encode_prompt(prompts), noise)[1]


@jax.jit
def _pretrain(key: Array) -> dict:
    """Fit `CONTINUATIONS`, with 20% of the tokens replaced at random."""
    shapes = {
        "recurrent": (HIDDEN_SIZE, HIDDEN_SIZE),
        "embedding": (VOCABULARY_SIZE, HIDDEN_SIZE),
        "output": (HIDDEN_SIZE, VOCABULARY_SIZE),
    }
    params = optax.tree.random_like(key, {name: jnp.zeros(s) for name, s in shapes.items()})
    params, tx = optax.tree.scale(HIDDEN_SIZE**-0.5, params), optax.adam(0.01)

    def compute_loss(params: dict, key: Array) -> Array:
        clean = CONTINUATIONS.reshape(-1, LENGTH)
        mask_key, token_key = jax.random.split(key)
        noise = jax.random.randint(token_key, clean.shape, 0, VOCABULARY_SIZE)
        tokens = jnp.where(jax.random.bernoulli(mask_key, 0.2, clean.shape), noise, clean)
        prompts = jnp.arange(PROMPT_COUNT).repeat(CONTINUATIONS.shape[1])
        log_policy = jax.vmap(_compute_log_policy, (None, 0, 0))(params, prompts, tokens)
        return -jnp.take_along_axis(log_policy, tokens[..., None], -1).mean()

    def update(carry: tuple, key: Array) -> tuple:
        updates, opt_state = tx.update(jax.grad(compute_loss)(carry[0], key), carry[1])
        return (optax.apply_updates(carry[0], updates), opt_state), None

    return jax.lax.scan(update, (params, tx.init(params)), jax.random.split(key, 300))[0][0]


def _is_solved(params: dict, key: Array) -> Array:
    return jax.vmap(_compute_reward)(*_sample_sequences(params, key, 16)).mean() >= SOLVED_REWARD


def _compute_reinforce_loss(params: dict, key: Array, count: int, entropy_weight: Array) -> tuple:
    prompts, tokens = _sample_sequences(jax.lax.stop_gradient(params), key, count)
    rewards = jax.vmap(_compute_reward)(prompts, tokens).reshape(PROMPT_COUNT, count)
    advantages = rewards - (rewards.sum(1, keepdims=True) - rewards) / (count - 1)
    log_policy = jax.vmap(_compute_log_policy, (None, 0, 0))(params, prompts, tokens)
    log_probs = jnp.take_along_axis(log_policy, tokens[..., None], -1).sum((1, 2))
    entropy = -(jnp.exp(log_policy) * log_policy).sum(-1).mean()
    return -(advantages.ravel() * log_probs).mean() - entropy_weight * entropy, tokens.size


def _compute_beam_loss(params: dict, key: Array, width: int, eps: Array) -> tuple:
    def logits_fn(state: tuple) -> Array:
        return state[0] @ params["output"]

    def step_fn(key: Array, state: tuple, token: Array) -> tuple:
        hidden, prompt, tokens, position = state
        tokens = tokens.at[position].set(token)
        reward = jnp.where(position == LENGTH - 1, _compute_reward(prompt, tokens), 0)
        return (_update_hidden(params, hidden, token), prompt, tokens, position + 1), reward, False

    def run_search(key: Array, prompt: Array) -> pg.BeamSearchResult:
        state = _encode_prompt(prompt), prompt, jnp.zeros(LENGTH, int), 0
        return pg.direct_policy_beam_search(
            key, logits_fn, step_fn, state, eps, horizon=LENGTH, width=width
        )

    result = jax.vmap(run_search)(jax.random.split(key, PROMPT_COUNT), jnp.arange(PROMPT_COUNT))
    # Every slot is counted, although `interactions` counts a common prefix once.
    step_count = result.trajectories.actions.size
    return pg.direct_policy_loss(logits_fn, result, step_fn=step_fn).mean(), step_count


def generate_rows(config: Config) -> Iterator[Row]:
    params = _pretrain(jax.random.key(0))
    task = Task(lambda key: params, _is_solved, (0.01, 0.005, 0.02), step_limit=30_000)
    methods = [
        Method("REINFORCE, leave-one-out", _compute_reinforce_loss, "entropy", (0.0, 0.01, 0.03)),
        Method("Beam search", _compute_beam_loss, "eps", (1.0, 4.0, 10.0)),
    ]
    return _policy_training.compare_methods(config, task, methods, max_ratio=1)
