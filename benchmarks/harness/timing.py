"""Interleaved timing of functions, which exposes all candidates to the same machine noise."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.sections import Row, at_least

ROUND_COUNT = 7
ROUND_SECONDS = 0.03

PEER_COLUMNS = {
    "projgrad": "{seconds:duration}",
    "Peer": "{peer_seconds:duration}",
    "Speedup": "{speedup:ratio}",
    "Compile (s)": "{compile_seconds:.2f} / {peer_compile_seconds:.2f}|{compile_seconds:.2f}",
}
"""The columns for the fields of `compare_with_peer`."""


class Timing(NamedTuple):
    seconds: float
    compile_seconds: float | None
    result: Any


def time_call(function: Callable, *arguments: Any) -> tuple[Any, float]:
    """Return the result and the duration of one call."""
    start_time = time.perf_counter()
    return jax.block_until_ready(function(*arguments)), time.perf_counter() - start_time


def time_compile(function: Callable, *arguments: Any, **jit_options: Any) -> tuple[Any, float]:
    """Return the executable, and the time to trace, lower and compile it with empty caches."""
    jax.clear_caches()
    return time_call(lambda: jax.jit(function, **jit_options).lower(*arguments).compile())


def time_round(function: Callable, arguments: tuple) -> float:
    """Return the median duration of the calls that fit in `ROUND_SECONDS`."""
    timestamps = [time.perf_counter()]
    while timestamps[-1] - timestamps[0] < ROUND_SECONDS:
        jax.block_until_ready(function(*arguments))
        timestamps.append(time.perf_counter())
    return float(np.median(np.diff(timestamps)))


def time_interleaved(
    *candidates: tuple[Callable, tuple], unjitted: Sequence[tuple[Callable, tuple]] = ()
) -> list[Timing]:
    """Jit each `(function, arguments)`, and return its median time over interleaved rounds.

    The `unjitted` candidates are called as they are, and their timings come last.
    """
    calls, compile_times = [], []
    for function, arguments in candidates:
        executable, seconds = time_compile(function, *arguments)
        calls.append((executable, arguments))
        compile_times.append(seconds)
    calls += unjitted
    compile_times += [None] * len(unjitted)
    results = [jax.block_until_ready(function(*arguments)) for function, arguments in calls]
    rounds = [[time_round(*call) for call in calls] for _ in range(ROUND_COUNT)]
    return list(map(Timing, np.median(rounds, axis=0), compile_times, results, strict=True))


WARMUP_STEP_COUNT = 10


class StepRunner:
    """A compiled `step_fn(state, batch) -> state` that donates and keeps its state."""

    def __init__(self, step_fn: Callable, state: Any, batches: Sequence[Any]) -> None:
        self.state, self.batches = jax.tree.map(jnp.copy, state), itertools.cycle(batches)
        self.executable, self.compile_seconds = time_compile(
            step_fn, state, batches[0], donate_argnums=0
        )

    def __call__(self) -> Any:
        self.state = self.executable(self.state, next(self.batches))
        return self.state


def time_steps(*runners: StepRunner) -> list[float]:
    """Return the seconds per step of each runner, after the first steps, which do more work."""
    for runner in runners * WARMUP_STEP_COUNT:
        runner()
    timings = time_interleaved(unjitted=[(runner, ()) for runner in runners])
    return [timing.seconds for timing in timings]


def get_peak_bytes(executable: Any) -> int:
    """Return the memory that the compiler allocates for arguments, results and temporaries."""
    memory = executable.memory_analysis()
    io_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return io_bytes - memory.alias_size_in_bytes + memory.temp_size_in_bytes


def assert_trees_close(actual: Any, expected: Any, tolerance: float) -> None:
    def assert_leaves_close(actual: Any, expected: Any) -> None:
        np.testing.assert_allclose(actual, expected, atol=tolerance, equal_nan=False)

    jax.tree.map(assert_leaves_close, actual, expected)


def compare_with_peer(timing: Timing, peer_timing: Timing, min_speedup: float | None = None) -> Row:
    return {
        "seconds": timing.seconds,
        "peer_seconds": peer_timing.seconds,
        "speedup": peer_timing.seconds / timing.seconds,
        "compile_seconds": timing.compile_seconds,
        "peer_compile_seconds": peer_timing.compile_seconds,
        "targets": {"speedup": at_least(min_speedup)},
    }


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
