"""Timing of one function across call modes, input sizes and input distributions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness.sections import Row
from benchmarks.harness.timing import format_shape, time_compile, time_round
from benchmarks.speed._adam_step import apply_step

CALL_MODE_COLUMNS = {
    "Input": "{input}",
    "Time": "{seconds:duration}",
    "Small": "{small_seconds:duration}",
    "Copies": "{copy_ratio:ratio}",
    "10x input": "{large_ratio:ratio}",
    "bfloat16": "{bfloat16_ratio:ratio}",
    "vmap, each of 4": "{vmap_ratio:ratio}",
    "grad": "{grad_ratio:ratio}",
    "Step": "{step_ratio:ratio}",
    "Worst input": "{worst_ratio:ratio}, {worst_input}",
    "Compile (s)": "{compile_seconds:.1f}",
    "Scratch": "{scratch_copies:.1f}",
}
INPUT_TRANSFORMS = {
    "heavy tails": lambda x: x**5,
    "ties": np.round,
    "scale 1e-4": lambda x: x * 1e-4,
    "scale 1e6": lambda x: x * 1e6,
}


class Workload(NamedTuple):
    """A function of one array, and that array's shape."""

    fn: Callable[[Any], Any]
    shape: tuple[int, ...]
    tx: optax.GradientTransformation | None = None
    """The optimizer that applies `fn` in a train step. None means Adam on the gradient of `fn`."""


def _time_executable(executable: Callable, *arguments: Any) -> float:
    """Return the faster of two rounds, because the first includes the warm-up."""
    return min(time_round(executable, arguments) for _ in range(2))


def _time_jitted(fn: Callable, *arguments: Any) -> float:
    return _time_executable(time_compile(fn, *arguments)[0], *arguments)


def time_call_modes(
    make_workload: Callable[[float], Workload], *, is_projection: bool = False
) -> Row:
    """Return the fields of `CALL_MODE_COLUMNS`. `make_workload` takes a relative input size."""
    rng = np.random.default_rng(0)

    def sample_normal(shape: tuple[int, ...], dtype: Any = jnp.float32) -> jax.Array:
        return jnp.asarray(rng.normal(size=shape), dtype)

    small, (fn, shape, tx), odd, large = map(make_workload, (0.01, 1, 1.13, 10))
    x = sample_normal(shape)
    executable, compile_seconds = time_compile(fn, x)
    seconds = _time_executable(executable, x)
    inputs = {
        name: jnp.asarray(transform(np.asarray(x))) for name, transform in INPUT_TRANSFORMS.items()
    }
    if is_projection:
        inputs["feasible"] = executable(x)
    for name, value in inputs.items():
        if not jnp.isfinite(executable(value)).all():
            raise AssertionError(f"{fn} returned a non-finite result for the input {name!r}.")
    input_times = {name: _time_executable(executable, value) for name, value in inputs.items()}
    odd_seconds = _time_jitted(odd.fn, sample_normal(odd.shape))
    input_times["odd shape"] = odd_seconds * x.size / np.prod(odd.shape)
    worst_input = max(input_times, key=input_times.__getitem__)

    grad_fn = jax.grad(lambda x: jnp.square(fn(x)).sum())
    optimizer, initial_params = tx or optax.adam(1e-3), inputs.get("feasible", x)

    def train_step(params: jax.Array, state: optax.OptState, gradient: jax.Array) -> tuple:
        return apply_step(optimizer, (params, state), gradient if tx else grad_fn(params))

    mode_times = {
        "large": _time_jitted(large.fn, sample_normal(large.shape)),
        "bfloat16": _time_jitted(fn, sample_normal(shape, jnp.bfloat16)),
        "vmap": _time_jitted(jax.vmap(fn), sample_normal((4, *shape))) / 4,
        "grad": _time_jitted(grad_fn, x),
        "step": _time_jitted(train_step, initial_params, optimizer.init(initial_params), -x),
        "worst": input_times[worst_input],
    }
    copy_seconds = _time_jitted(jnp.negative, x)
    return {
        "input": format_shape(shape),
        "seconds": seconds,
        "small_seconds": _time_jitted(small.fn, sample_normal(small.shape)),
        "baseline_seconds": copy_seconds,
        "copy_ratio": seconds / copy_seconds,
        **{f"{mode}_seconds": time for mode, time in mode_times.items()},
        **{f"{mode}_ratio": time / seconds for mode, time in mode_times.items()},
        "worst_input": worst_input,
        "compile_seconds": compile_seconds,
        "scratch_copies": executable.memory_analysis().temp_size_in_bytes / x.nbytes,
    }
