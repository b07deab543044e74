"""Constraint functions outside `jit`, as a notebook or a debugger calls them."""

import gc
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import projgrad as pg
from tests.constraints.training import chain_with_projection
from tests.sets.table import SETS

pytestmark = pytest.mark.unoptimized

CALL_COUNT = 8
MAX_BYTES_PER_CALL = 2000
"""Above the noise of Python's allocator, and below the size of one cached trace."""


def apply_update(tx, x):
    updates, _ = tx.update(x, tx.init(x), x)
    return optax.apply_updates(x, updates)


FUNCTIONS = {
    "project": lambda constraints, x: pg.project(x, constraints),
    "violation": lambda constraints, x: pg.violation(x, constraints, step=0),
    "project_onto": lambda constraints, x: apply_update(
        chain_with_projection(optax.sgd(0.1), constraints), x
    ),
    "constrain": lambda constraints, x: apply_update(pg.constrain(optax.sgd(0.1), constraints), x),
}


class Clip:
    def project(self, x):
        return jax.tree.map(lambda leaf: jnp.clip(leaf, 0.1, 0.7), x)


CONSTRAINT_FACTORIES = {
    "set": pg.sets.L1Ball,
    "rules": lambda: {"a": pg.sets.Simplex(axis=0), "b": pg.sets.Box(0, 1)},
    "joint": lambda: {"*": pg.Jointly(pg.sets.L2Ball())},
    "schedule": lambda: lambda step: pg.sets.L2Ball(step.astype(float) + 1),
    "per-shard": lambda: pg.sets.PerShard(pg.sets.L2Ball()),
    "custom": Clip,
    "custom-intersection": lambda: {"a": pg.sets.Intersection(Clip(), pg.sets.L2Ball())},
}


def measure_repeated_calls(fn):
    """Return the compilation count, and the growth in Python and device bytes for each call."""
    events = []

    def record_compilation(event, duration, **kwargs):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    def get_allocated_bytes():
        gc.collect()
        return tracemalloc.get_traced_memory()[0] + sum(x.nbytes for x in jax.live_arrays())

    jax.block_until_ready(fn())
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    gc.freeze()  # Collections then skip the objects of earlier tests.
    tracemalloc.start()
    try:
        jax.block_until_ready(fn())
        initial_bytes = get_allocated_bytes()
        for _ in range(CALL_COUNT):
            jax.block_until_ready(fn())
        return len(events), (get_allocated_bytes() - initial_bytes) / CALL_COUNT
    finally:
        tracemalloc.stop()
        gc.unfreeze()
        jax.monitoring.unregister_event_duration_listener(record_compilation)


def assert_no_recompilation_or_leak(fn):
    compilation_count, bytes_per_call = measure_repeated_calls(fn)
    assert compilation_count == 0
    assert bytes_per_call < MAX_BYTES_PER_CALL


def test_measurement_detects_recompilation_and_leaks():
    retained = []

    def compile_and_retain():
        retained.append(jax.jit(lambda x: x + 1))
        return retained[-1](1.0)

    compilation_count, bytes_per_call = measure_repeated_calls(compile_and_retain)
    assert compilation_count == CALL_COUNT + 1
    assert bytes_per_call > MAX_BYTES_PER_CALL


@pytest.mark.parametrize("rebuild", [False, True], ids=["reused", "rebuilt"])
@pytest.mark.parametrize("name", SETS)
def test_repeated_set_methods_do_not_recompile_or_leak(name, rebuild):
    case = SETS[name]
    x = jnp.asarray(case.sample_input())

    def call_methods():
        constraint = case.make_set() if rebuild else case.set
        return constraint.project(x), constraint.violation(x)

    assert_no_recompilation_or_leak(call_methods)


@pytest.mark.parametrize("rebuild", [False, True], ids=["reused", "rebuilt"])
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("form", CONSTRAINT_FACTORIES)
def test_repeated_constraint_functions_do_not_recompile_or_leak(form, function, rebuild):
    make_constraints = CONSTRAINT_FACTORIES[form]
    constraints, params = make_constraints(), {"a": jnp.ones((3, 2)), "b": jnp.ones(2)}
    assert_no_recompilation_or_leak(
        lambda: FUNCTIONS[function](make_constraints() if rebuild else constraints, params)
    )


@pytest.mark.parametrize("wrap", [chain_with_projection, pg.constrain])
@pytest.mark.parametrize("form", CONSTRAINT_FACTORIES)
def test_an_eager_training_loop_does_not_recompile_or_leak(form, wrap):
    tx = wrap(optax.adam(0.1), CONSTRAINT_FACTORIES[form]())
    params = {"a": jnp.ones((3, 2), float), "b": jnp.ones(2, float)}
    state = tx.init(params)

    def train_step():
        nonlocal params, state
        updates, state = tx.update(params, state, params)
        params = optax.apply_updates(params, updates)
        return params

    assert_no_recompilation_or_leak(train_step)


BOXES_AND_BALLS = {
    "NonNegative": pg.sets.NonNegative,
    "Box": lambda: pg.sets.Box(-0.2, 0.3),
    "Box-unbounded": lambda: pg.sets.Box(-np.inf, np.inf),
    "LinfBall": lambda: pg.sets.LinfBall(0.3, center=0.1),
    "L2Ball": lambda: pg.sets.L2Ball(axis=1),
    "L2Ball-center": lambda: pg.sets.L2Ball(center=0.25),
    "L2Ball-unbounded": lambda: pg.sets.L2Ball(np.inf, axis=1),
    "L1Ball": lambda: pg.sets.L1Ball(axis=1),
    "L1Ball-center": lambda: pg.sets.L1Ball(center=0.25),
    "GroupL1Ball": lambda: pg.sets.GroupL1Ball(1.0, group_axis=1),
    "SpectralBall": pg.sets.SpectralBall,
    "NuclearBall": pg.sets.NuclearBall,
}


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("name", BOXES_AND_BALLS)
def test_valid_input_creates_no_intermediate_nan(name, function):
    # For the balls with `axis=1`, the rows are infeasible, interior and zero.
    x = jnp.array([[3.0, -4.0], [0.1, 0.2], [0.0, 0.0]])
    for scale in 1, 0.01, 0:
        with jax.debug_nans(True), jax.disable_jit():
            result = FUNCTIONS[function](BOXES_AND_BALLS[name](), float(scale) * x)
        assert np.isfinite(result).all()
