"""Calls outside `jit`, as in a notebook, and JAX's debugging modes."""

import gc
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import projgrad as pg
from tests.policy import tree_environment

pytestmark = pytest.mark.unoptimized

KEY = jax.random.key(0)
PARAMS = np.float32(np.random.default_rng(0).normal(size=(12, 2, 3, 3)))


def make_model(params, activation=jax.nn.relu):
    """Return new closures over `params`: a recurrent policy and its environment."""

    def step_fn(key, hidden, action):
        return activation(params[0] @ hidden + params[0, action]), action, False

    return lambda hidden: params[1] @ activation(hidden), step_fn


def run_astar(key, logits_fn, step_fn, state, eps):
    return pg.direct_policy_search(
        key, logits_fn, step_fn, state, eps, horizon=3, budget=39, bound=lambda _: 6.0
    )


def run_beam(key, logits_fn, step_fn, state, eps):
    return pg.direct_policy_beam_search(key, logits_fn, step_fn, state, eps, horizon=3, width=4)


every_search = pytest.mark.parametrize("search", [run_astar, run_beam])


def compute_gradient(search, params, eps=9.0, activation=jax.nn.relu):
    def run(key):
        return search(key, *make_model(params, activation), jnp.ones(3, jnp.float32), eps)

    def compute_loss(params):
        logits_fn, step_fn = make_model(params, activation)
        return pg.direct_policy_loss(logits_fn, result, eps, step_fn=step_fn).sum()

    result = jax.vmap(run)(jax.random.split(KEY, 4))
    return jax.grad(compute_loss)(params)


@pytest.fixture
def compile_events():
    events = []

    def record_event(event, duration, **metadata):
        if event.endswith("backend_compile_duration"):
            events.append(metadata)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


@every_search
def test_new_closures_neither_compile_nor_grow_memory(search, compile_events):
    def run_step(index):
        params, eps = jnp.asarray(PARAMS[index]), 9.0 + index
        logits_fn, step_fn = make_model(params)
        search(KEY, lambda x: logits_fn(x) / (1.0 + index), step_fn, jnp.ones(3, jnp.float32), eps)
        return np.array(compute_gradient(search, params, eps))

    def measure_memory():
        gc.collect()
        return np.array([tracemalloc.get_traced_memory()[0], len(jax.live_arrays())])

    run_step(0)
    assert compile_events
    compile_events.clear()
    tracemalloc.start()
    try:
        run_step(1)
        initial = measure_memory()
        gradients = [run_step(index) for index in range(2, 8)]
        byte_growth, array_growth = measure_memory() - initial
    finally:
        tracemalloc.stop()
    assert not compile_events
    assert byte_growth < 200_000
    assert array_growth <= 0

    expected = jax.jit(compute_gradient, static_argnums=0)(search, PARAMS[7], 16.0)
    assert expected[0].any()
    np.testing.assert_allclose(gradients[-1], expected, rtol=1e-4, atol=1e-6)


def test_changed_constants_are_not_stale():
    def sample_action(logits_fn):
        result = pg.direct_policy_beam_search(
            KEY, logits_fn, lambda key, s, a: (s, 0, True), 0, 1.0, horizon=1, width=1
        )
        return result.sampled.actions.item()

    mutable = np.zeros(2, np.float32)

    def read_mutable(state):
        return mutable

    for expected, scale in enumerate([-99.0, 99.0]):
        mutable[1], logits = scale, jnp.array([0, scale])
        assert sample_action(read_mutable) == expected
        assert sample_action(lambda _, scale=scale: jnp.arange(2.0) * scale) == expected
        assert sample_action(jax.jit(lambda _, logits=logits: logits)) == expected


@pytest.mark.parametrize("mode", ["jvp", "vjp"])
def test_changed_derivative_rule_is_not_stale(mode):
    def compute_with_rule(scale):
        identity = getattr(jax, f"custom_{mode}")(lambda x: x)
        if mode == "jvp":
            identity.defjvps(lambda tangent, output, x: scale * tangent)
        else:
            identity.defvjp(lambda x: (x, None), lambda _, cotangent: (scale * cotangent,))

        def compute_loss(params):
            step_fn = make_model(params, identity)[1]
            return pg.direct_policy_loss(lambda hidden: hidden, result, 9.0, step_fn=step_fn)

        return jax.grad(compute_loss)(params)

    params = jnp.asarray(PARAMS[0])
    result = run_astar(KEY, *make_model(params), jnp.ones(3, jnp.float32), 9.0)
    assert compute_with_rule(1.0).any()
    assert not compute_with_rule(0.0).any()


@every_search
@pytest.mark.parametrize("transform", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_no_tracer_leaks(search, transform):
    def compute_loss(params):
        logits_fn, step_fn = make_model(params)
        result = search(KEY, logits_fn, step_fn, jnp.ones(3, jnp.float32), 9.0)
        return pg.direct_policy_loss(logits_fn, result, 9.0, step_fn=step_fn)

    with jax.checking_leaks():
        gradient = transform(jax.grad(compute_loss))(jnp.asarray(PARAMS[0]))
    assert np.isfinite(gradient).all()
    assert gradient.any()


@every_search
def test_debug_nans_accepts_forbidden_actions_without_jit(search):
    def compute_loss(logits):
        result = search(KEY, logits.__getitem__, tree_environment.step_fn, 0, -9.0)
        return pg.direct_policy_loss(logits.__getitem__, result, -9.0)

    logits = jnp.asarray(tree_environment.LOGITS).at[2, 1:].set(-jnp.inf).at[0, 1].set(9)
    with jax.debug_nans(), jax.disable_jit():
        loss, gradient = jax.value_and_grad(compute_loss)(logits)
    assert loss == pytest.approx(-tree_environment.REWARDS[[2, 7]].sum())
    assert np.isfinite(gradient).all()
