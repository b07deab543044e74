"""Compile cases in parallel threads, then time each alone, within a time limit."""

import itertools
import math
import os
import time
from collections.abc import Iterator, Sequence
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.cases import Case
from benchmarks.harness.sections import Row
from benchmarks.harness.timing import time_call

KEY_FIELDS = ("group", "case")
COLUMNS = {
    "Workload": "{group}",
    "Method": "{case}",
    "Time": "{seconds:duration}|{failure}",
    "Relative time": "{ratio:ratio}",
    "Error": "{error:.0e}",
    "Scratch (MiB)": "{scratch_mib:,.0f}",
    "Compile (s)": "{compile_seconds:.0f}",
}
COMPILE_TIME_FRACTION = 0.65
"""The fraction of the time limit after which timing starts, even if compiles are unfinished."""
MAX_THREAD_COUNT = 16
WARMUP_CALL_COUNT, ROUND_COUNT, ROUND_SECONDS, MAX_CALLS_PER_ROUND = 10, 5, 0.1, 200


def _compile_case(case: Case) -> tuple[Any, float]:
    jitted = jax.jit(case.function, donate_argnums=case.donate_argnums)
    # Tracing is not timed, because it would include waiting for the other threads' GIL.
    return time_call(jitted.lower(*case.get_abstract_arguments()).compile)


def compile_cases(cases: Sequence[Case], timeout: float) -> list[AsyncResult]:
    """Return each case's pending `(executable, seconds)`, after waiting up to `timeout`."""
    deadline = time.monotonic() + timeout
    # The pool's threads are daemons, so an unfinished compile cannot delay the exit.
    pool = ThreadPool(min(os.cpu_count(), MAX_THREAD_COUNT))
    # Steps compile for longest, so they are submitted first.
    order = sorted(range(len(cases)), key=lambda index: not cases[index].is_step)
    compiles = {index: pool.apply_async(_compile_case, (cases[index],)) for index in order}
    pool.close()
    for pending in compiles.values():
        pending.wait(max(deadline - time.monotonic(), 0))
    return [compiles[index] for index in range(len(cases))]


def _measure_case(case: Case, executable: Any) -> Row:
    """Time calls that are dispatched without waiting for each other, as in a training loop."""
    arguments, result = case.make_arguments(), None
    if case.is_step:
        # An initial state may hold one buffer twice, which cannot be donated.
        result, batches = jax.tree.map(jnp.copy, arguments[0]), itertools.cycle(arguments[1])
        arguments = ()

    def time_calls(call_count: int) -> float:
        nonlocal result
        jax.block_until_ready((result, arguments))
        start_time = time.perf_counter()
        for _ in range(call_count):
            result = executable(result, next(batches)) if case.is_step else executable(*arguments)
        jax.block_until_ready(result)
        return (time.perf_counter() - start_time) / call_count

    seconds = min(time_calls(1) for _ in range(WARMUP_CALL_COUNT))
    call_count = min(math.ceil(ROUND_SECONDS / seconds), MAX_CALLS_PER_ROUND)
    round_count = ROUND_COUNT if seconds < 0.5 else 1
    seconds = np.median([time_calls(call_count) for _ in range(round_count)])
    outputs = result[0] if case.is_step else result
    if not all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(outputs)):
        raise FloatingPointError("the result is not finite")
    return {
        "seconds": seconds,
        "error": case.compute_error(result, *arguments) if case.compute_error else None,
        "scratch_mib": executable.memory_analysis().temp_size_in_bytes / 2**20,
    }


def measure_cases(
    cases: Sequence[Case], compiles: Sequence[AsyncResult], deadline: float
) -> Iterator[Row]:
    """Yield a row for each case. One that fails or misses `deadline` has a `failure` field."""
    baseline_rows = {}
    for case, pending in zip(cases, compiles, strict=True):
        row = {"group": case.group, "case": case.name}
        baseline = baseline_rows.setdefault(case.group, row)
        if not pending.ready() or time.monotonic() > deadline:
            row["failure"] = "time limit" if pending.ready() else "compile timeout"
        else:
            try:
                executable, row["compile_seconds"] = pending.get()
                row |= _measure_case(case, executable)
            except Exception as error:  # One failure must not discard the remaining cases.
                row["failure"] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        if "seconds" in row and "seconds" in baseline:
            row["baseline_seconds"] = baseline["seconds"]
            row["ratio"] = row["seconds"] / baseline["seconds"]
        yield row
