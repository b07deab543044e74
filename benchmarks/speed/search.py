"""Environment steps per second of the policy search on a tabular task, against Python searches."""

import functools
import heapq
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

import projgrad as pg
from benchmarks.harness.sections import Config, Row, at_least
from benchmarks.harness.timing import time_interleaved

KEY_FIELDS = ("budget", "search_count", "bound")
COLUMNS = {
    "Budget": "{budget:,}",
    "Searches": "{search_count}",
    "Bound": "{bound}",
    "Steps per second": "{steps_per_second:,.0f}",
    "Speedup over NumPy": "{numpy_speedup:ratio}",
    "Over Python floats": "{float_speedup:ratio}",
    "Compile (s)": "{compile_seconds:.1f}",
}

STATE_COUNT, ACTION_COUNT, HORIZON, EPS = 500, 4, 20, 1.0
_rng = np.random.default_rng(0)
LOGITS, REWARDS = np.float32(_rng.normal(size=(2, STATE_COUNT, ACTION_COUNT)))
TRANSITIONS = _rng.integers(STATE_COUNT, size=(STATE_COUNT, ACTION_COUNT), dtype=np.int32)


def _run_search(budget: int, bound: Callable | None, keys: Array) -> pg.SearchResult:
    logits, rewards, transitions = map(jnp.asarray, (LOGITS, REWARDS, TRANSITIONS))

    def step_fn(key: Array, state: Array, action: Array) -> tuple:
        return transitions[state, action], rewards[state, action], False

    def search_fn(key: Array) -> pg.SearchResult:
        return pg.direct_policy_search(
            key, lambda s: logits[s], step_fn, 0, EPS, horizon=HORIZON, budget=budget, bound=bound
        )

    return jax.vmap(search_fn)(keys) if keys.ndim else search_fn(keys)


class _NumPySampler:
    """Samples for one node expansion, with NumPy arrays."""

    def __init__(self, seed: int) -> None:
        self.rng, self.rewards, self.transitions = np.random.default_rng(seed), REWARDS, TRANSITIONS
        self.log_policy = LOGITS - logsumexp(LOGITS, 1, keepdims=True)
        self.sample_gumbel, self.logaddexp = self.rng.gumbel, np.logaddexp

    def sample_action(self, state: int, actions: list[int]) -> tuple[int, list[int], float]:
        """Return a sampled action, the remaining actions and their total log-probability."""
        scores = self.log_policy[state, actions] + self.rng.gumbel(size=len(actions))
        action = actions[np.argmax(scores)]
        remaining_actions = [a for a in actions if a != action]
        return (
            action,
            remaining_actions,
            np.logaddexp.reduce(self.log_policy[state, remaining_actions]),
        )


class _FloatSampler:
    """`_NumPySampler` with Python floats and lists, which is faster for 4 actions."""

    def __init__(self, seed: int) -> None:
        arrays, self.random = _NumPySampler(seed), random.Random(seed).random
        self.rewards, self.transitions, self.log_policy = (
            x.tolist() for x in (REWARDS, TRANSITIONS, arrays.log_policy)
        )

    def sample_gumbel(self) -> float:
        return -math.log(-math.log(self.random()))

    def logaddexp(self, a: float, b: float) -> float:
        return max(a, b) + math.log1p(math.exp(-abs(a - b)))

    def sample_action(self, state: int, actions: list[int]) -> tuple[int, list[int], float]:
        row = self.log_policy[state]
        action = max(actions, key=lambda a: row[a] + self.sample_gumbel())
        remaining_actions = [a for a in actions if a != action]
        return (
            action,
            remaining_actions,
            math.log(sum(math.exp(row[a]) for a in remaining_actions)) if remaining_actions else 0,
        )


def _run_heapq_search(sampler: Any, budget: int) -> float:
    """Return the direct trajectory's total reward (Lorberbom et al. 2020)."""
    all_actions, heap, tie_breaker = list(range(ACTION_COUNT)), [], itertools.count()
    region, best = (sampler.sample_gumbel(), 0.0, 0.0, 0, 0, all_actions), None

    def push_region(region: tuple) -> None:
        heapq.heappush(heap, (-region[0] - EPS * region[2], next(tie_breaker), region))

    for _ in range(budget):
        max_gumbel, log_mass, total_reward, state, depth, actions = region
        action, remaining_actions, remaining_log_mass = sampler.sample_action(state, actions)
        if remaining_actions:
            push_region(
                (
                    -sampler.logaddexp(
                        -max_gumbel, -(log_mass + remaining_log_mass + sampler.sample_gumbel())
                    ),
                    *region[1:5],
                    remaining_actions,
                )
            )
        total_reward += sampler.rewards[state][action]
        region = (
            max_gumbel,
            log_mass + sampler.log_policy[state][action],
            total_reward,
            sampler.transitions[state][action],
            depth + 1,
            all_actions,
        )
        if depth + 1 == HORIZON:
            best = max(best or (-math.inf,), (max_gumbel + EPS * total_reward, total_reward))
        elif best:
            push_region(region)
        if best:
            region = heapq.heappop(heap)[2]
    return best[1]


def _assert_same_mean_return() -> None:
    result = jax.jit(functools.partial(_run_search, 300, None))(
        jax.random.split(jax.random.key(0), 400)
    )
    for sampler in _NumPySampler(0), _FloatSampler(0):
        returns = np.array(
            [result.direct.total_reward, [_run_heapq_search(sampler, 300) for _ in range(400)]]
        )
        if abs(np.diff(returns.mean(1))) > 4 * np.sqrt(returns.var(1).sum() / 400):
            raise AssertionError(f"The mean returns differ: {returns.mean(1)}.")


def generate_rows(config: Config) -> Iterator[Row]:
    _assert_same_mean_return()
    key, loose_bound = jax.random.key(0), lambda state: 1e3  # This bound never prunes.
    for budget, search_count, bound, min_speedup in (
        (2000, 1, None, 10),
        (2000, 32, None, 30),
        (2000, 1, loose_bound, None),
        (2000, 32, loose_bound, None),
        (1000, 1, None, None),
        (30_000, 1, None, None),
        (1000, 32, None, None),
        (30_000, 32, None, None),
    ):
        labels = {"budget": budget, "search_count": search_count, "bound": "yes" if bound else "no"}
        if not config.is_selected(*labels.values()):
            continue
        keys = jax.random.split(key, search_count) if search_count > 1 else key
        peers = [
            (_run_heapq_search, (sampler, budget))
            for sampler in (_NumPySampler(0), _FloatSampler(0))
        ]
        timing, numpy_timing, float_timing = time_interleaved(
            (functools.partial(_run_search, budget, bound), (keys,)), unjitted=peers
        )
        steps_per_second = int(timing.result.interactions.sum()) / timing.seconds
        yield labels | {
            "seconds": timing.seconds,
            "peer_seconds": numpy_timing.seconds,
            "steps_per_second": steps_per_second,
            "numpy_speedup": steps_per_second * numpy_timing.seconds / budget,
            "float_speedup": steps_per_second * float_timing.seconds / budget,
            "compile_seconds": timing.compile_seconds,
            "targets": {"numpy_speedup": at_least(min_speedup)},
        }
