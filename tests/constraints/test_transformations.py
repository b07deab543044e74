"""The guarantees that `project_onto` and `constrain` share."""

import chex
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import projgrad as pg
from projgrad.sets import Box, L1Ball, L2Ball, L2Sphere, NonNegative, Simplex, Stiefel
from tests.constraints.training import chain_with_projection, sample_noise, train
from tests.reference import BALL_ORDERS, CORE_SETS, VECTOR_SETS, compute_norm, to_float64

X, G = np.random.default_rng(0).normal(size=(2, 7, 4)).astype(np.float32)
parametrize_transformations = pytest.mark.parametrize("wrap", [chain_with_projection, pg.constrain])
parametrize_sets = pytest.mark.parametrize(
    ("constraint", "reference"), CORE_SETS.values(), ids=CORE_SETS
)
parametrize_dtypes = pytest.mark.parametrize(
    "dtype", [jnp.float32, jnp.bfloat16, pytest.param(jnp.float16, marks=pytest.mark.slow)]
)


def apply_one_step(tx, params, gradient):
    updates, _ = tx.update(gradient, tx.init(params), params)
    return optax.apply_updates(params, updates)


def make_multiscale_gradient(dtype):
    """Return a gradient function whose scale is log-uniform in [1e-5, 10] at each step."""

    def gradient_fn(x, step):
        size = 10 ** jax.random.uniform(
            jax.random.fold_in(jax.random.key(1), step), (), float, -5, 1
        )
        return (size * (sample_noise(step, x) + 0.5 * sample_noise(0, x, seed=2))).astype(dtype)

    return gradient_fn


@parametrize_sets
@pytest.mark.parametrize("learning_rate", [1e-3, 0.1, 10.0])
def test_sgd_then_project_onto_is_the_projected_step(constraint, reference, learning_rate):
    for w in (X, constraint.project(X)):
        actual = apply_one_step(chain_with_projection(optax.sgd(learning_rate), constraint), w, G)
        np.testing.assert_allclose(
            actual, reference(to_float64(w) - learning_rate * to_float64(G)), atol=3e-6
        )


@parametrize_sets
@pytest.mark.usefixtures("strict_dtypes")
def test_constrain_with_small_sgd_steps_matches_projected_sgd(constraint, reference):
    w = expected = constraint.project(X)
    for _ in range(30):
        expected = reference(to_float64(expected) - 0.002 * (to_float64(expected) - G))
    actual = train(pg.constrain(optax.sgd(0.002), constraint), w, lambda x, step: x - G, 30)
    # A step along the tangent agrees with the projected step to first order in the rate.
    atol = {L2Ball: 1e-4, L2Sphere: 1e-4, Stiefel: 4e-4}.get(type(constraint), 2e-5)
    np.testing.assert_allclose(actual, expected, atol=atol)


@parametrize_transformations
def test_a_parameter_on_its_bound_can_leave_it(wrap):
    assert apply_one_step(wrap(optax.sgd(0.1), NonNegative()), 0.0, -1.0) == 0.1


@parametrize_transformations
@parametrize_dtypes
def test_a_lower_bound_far_below_the_parameter_holds(wrap, dtype):
    w, g = jnp.array(0.5, dtype), jnp.array(1, dtype)
    assert 1e-8 <= to_float64(apply_one_step(wrap(optax.sgd(1.0), Box(1e-8, np.inf)), w, g)) < 0.005


@parametrize_transformations
@parametrize_dtypes
@pytest.mark.parametrize(
    ("lower", "upper"), [(0.1, 0.7), (-0.01, 0.3), (1e-8, np.inf), (-3, -1e-3)]
)
def test_stored_parameters_stay_in_a_box(wrap, dtype, lower, upper):
    constraint = Box(lower, upper)
    initial_params = constraint.project(
        jnp.asarray(np.random.default_rng(0).normal(size=500), dtype)
    )
    path = to_float64(
        train(
            wrap(optax.sgd(0.3), constraint),
            initial_params,
            make_multiscale_gradient(dtype),
            300,
            history=True,
        )
    )
    assert lower <= path.min() < lower + 0.01 * abs(lower) + 1e-6
    assert path.max() <= upper


@parametrize_transformations
@parametrize_dtypes
@pytest.mark.parametrize("set_class", [L1Ball, L2Ball])
@pytest.mark.parametrize("centered", [False, True])
def test_stored_parameters_stay_in_a_ball(wrap, dtype, set_class, centered):
    rng = np.random.default_rng(0)
    center = rng.normal(size=(100, 12)) * np.logspace(-4, 0, 100)[:, None] if centered else 0
    constraint = set_class(0.7, center=center, axis=1)
    initial_params = constraint.project(jnp.asarray(rng.normal(size=(100, 12)), dtype))
    path = train(
        wrap(optax.sgd(0.3), constraint),
        initial_params,
        make_multiscale_gradient(dtype),
        1000,
        history=True,
    )
    norms = compute_norm(to_float64(path) - center, BALL_ORDERS[set_class], -1)
    assert 0.69 < norms.max() <= 0.7
    assert np.median(norms) > 0.66


@pytest.mark.parametrize("set_class", [L1Ball, L2Ball])
def test_tiny_outward_steps_never_cross_the_boundary(set_class):
    radius = np.random.default_rng(0).uniform(0.5, 2, (300, 1)).astype(np.float32)
    constraint = set_class(radius, axis=1)
    scales = np.float32([1, 1e-2, 1e-4, 1e-6])
    initial_params = constraint.project(
        np.random.default_rng(1).normal(size=(300, 4)) * scales * 100
    )
    path = train(
        chain_with_projection(optax.sgd(1e-7), constraint),
        initial_params,
        lambda x, step: -x,
        500,
        history=True,
    )
    assert (compute_norm(path, BALL_ORDERS[set_class], -1) <= radius).all()


@parametrize_transformations
def test_a_custom_box_holds_exactly(wrap):
    class Clip:
        def project(self, x):
            return jnp.clip(x, 0.1, 0.7)

    initial_params = jnp.full(500, 0.5)
    path = train(
        wrap(optax.sgd(0.3), Clip()),
        initial_params,
        make_multiscale_gradient(jnp.float32),
        200,
        history=True,
    )
    assert (path.min(), path.max()) == (0.1, 0.7)


@parametrize_transformations
@pytest.mark.usefixtures("strict_dtypes")
def test_complex_parameters_stay_in_a_ball(wrap):
    target = jnp.array([3 + 4j, 12j], jnp.complex64)
    tx = wrap(optax.sgd(0.1), L2Ball())
    path = train(tx, jnp.zeros(2, jnp.complex64), lambda x, step: x - target, 100, history=True)
    assert compute_norm(path, 2, -1).max() <= 1
    np.testing.assert_allclose(path[-1], target / 13, atol=1e-5)


@parametrize_transformations
def test_a_bfloat16_norm_does_not_decay(wrap):
    initial_params = L2Ball().project(jnp.asarray(X, jnp.bfloat16))

    def gradient_fn(x, step):
        return (1e-3 * sample_noise(step, x)).astype(x.dtype)

    assert (
        compute_norm(train(wrap(optax.sgd(1.0), L2Ball()), initial_params, gradient_fn, 1000), 2)
        > 0.97
    )


@parametrize_transformations
@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(jnp.float32, 1e-6), (jnp.bfloat16, 2**-6), (jnp.float16, 2**-9)]
)
@pytest.mark.parametrize("constraint", [Simplex(), L2Sphere(), Stiefel()], ids=repr)
def test_equalities_do_not_drift_in_100_000_steps(wrap, dtype, tolerance, constraint):
    initial_params = constraint.project(jnp.asarray(X[:5, :3], dtype))
    path = to_float64(
        train(
            wrap(optax.sgd(0.01), constraint),
            initial_params,
            make_multiscale_gradient(dtype),
            100_000,
            history=True,
        )
    )
    if isinstance(constraint, Simplex):
        assert path.min() >= 0
        residual = path.sum((1, 2)) - 1
    elif isinstance(constraint, L2Sphere):
        residual = compute_norm(path, 2, (1, 2)) - 1
    else:
        residual = path.mT @ path - np.eye(3)
    assert np.abs(residual).max() <= tolerance


@parametrize_transformations
@parametrize_sets
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_feasible_leaf_with_zero_update_is_unchanged(wrap, constraint, reference, dtype):
    # Twenty steps, so that the multiplier is not zero when the rate drops to it.
    learning_rate = optax.piecewise_constant_schedule(0.05, {20: 0.0})
    initial_params = constraint.project(jnp.asarray(X, dtype))
    path = train(
        wrap(optax.sgd(learning_rate), constraint),
        initial_params,
        lambda x, step: G.astype(dtype),
        30,
        history=True,
    )
    assert (path[19] != initial_params).any()
    np.testing.assert_array_equal(to_float64(path[-1]), to_float64(path[19]))


@parametrize_transformations
@pytest.mark.parametrize(
    ("constraint", "shape"), [(Stiefel(), (300, 200)), (Simplex(), (100_000,))]
)
def test_a_large_feasible_leaf_with_zero_update_is_unchanged(wrap, constraint, shape):
    w = constraint.project(np.random.default_rng(0).normal(size=shape) * 1e-4)
    np.testing.assert_array_equal(apply_one_step(wrap(optax.sgd(0.0), constraint), w, w), w)


@parametrize_transformations
@parametrize_sets
def test_an_infeasible_leaf_with_zero_update_is_projected(wrap, constraint, reference):
    np.testing.assert_allclose(
        apply_one_step(wrap(optax.sgd(0.1), constraint), X, 0 * G), reference(X), atol=2e-6
    )


@parametrize_transformations
@pytest.mark.parametrize(
    "constraint", [Box(-50, 50), L2Ball(100.0), L1Ball(1000.0, center=1.0)], ids=repr
)
def test_an_inactive_constraint_has_no_effect(wrap, constraint):
    adam, tx = optax.adam(0.1), wrap(optax.adam(0.1), constraint)
    adam_state, state = adam.init(X), tx.init(X)
    for gradient in (G, 1e-9 * G, -G):
        expected, adam_state = adam.update(gradient, adam_state, X)
        actual, state = tx.update(gradient, state, X)
        np.testing.assert_array_equal(X + actual, X + expected)


@parametrize_transformations
def test_constraints_that_change_with_the_step(wrap):
    radius = optax.linear_schedule(2.0, 0.5, 10)
    tx = wrap(optax.sgd(0.1), lambda step: {"*": L2Ball(radius(step))})
    path = train(tx, jnp.array([0.0, 2.0]), lambda x, step: -x, 15, history=True)
    np.testing.assert_allclose(path[:, 1], radius(jnp.arange(15)), rtol=1e-6)


@parametrize_transformations
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_apply_if_finite_skips_a_nan_gradient(wrap, dtype):
    tx = optax.apply_if_finite(wrap(optax.adam(0.1), L2Ball()), 5)
    w = L2Ball().project(jnp.asarray(X, dtype))
    _, state = tx.update(G.astype(dtype), tx.init(w), w)
    updates, new_state = tx.update(jnp.full_like(w, jnp.nan), state, w)
    assert not updates.any()
    chex.assert_trees_all_equal(new_state.inner_state, state.inner_state)


@parametrize_transformations
@pytest.mark.parametrize(
    "constraint", [*(set_class(axis=1) for set_class in VECTOR_SETS), Box(0, 1)], ids=repr
)
def test_a_nan_gradient_propagates(wrap, constraint):
    actual = apply_one_step(
        wrap(optax.sgd(0.1), constraint),
        constraint.project(X),
        jnp.asarray(G).at[0, 0].set(jnp.nan),
    )
    assert jnp.isnan(actual[0, 0])
    assert jnp.isfinite(actual[1:]).all()


@parametrize_transformations
def test_updates_and_state_keep_their_types_and_the_step_compiles_once(wrap):
    params = {
        "a": jnp.ones((3, 2), jnp.bfloat16),
        "b": jnp.ones(3),
        "c": {"x": jnp.ones(2, jnp.float16), "y": jnp.ones(())},
        "d": None,
    }

    def rules(step):
        return {"a": Stiefel(), "b": Box(0, step.astype(float) + 1), "c": pg.Jointly(Simplex())}

    tx = wrap(optax.adam(0.1, eps=1e-3), rules)
    state = tx.init(params)
    assert all(leaf.size for leaf in jax.tree.leaves(state))

    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def train_step(params, state):
        return tx.update(params, state, params, unused="")

    for _ in range(3):
        updates, new_state = train_step(params, state)
        chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)
        chex.assert_trees_all_equal_shapes_and_dtypes(new_state, state)
        params, state = optax.apply_updates(params, updates), new_state
    assert optax.tree.get(state, "count") == 3


@parametrize_transformations
def test_float32_gradients_for_16_bit_parameters(wrap):
    w = jnp.full(3, 0.5, jnp.bfloat16)
    tx = wrap(optax.sgd(1.0), Box(0.1, 0.7))
    updates, _ = tx.update(jnp.array([1.0, 0.125, -1.0]), tx.init(w), w)
    assert updates.dtype == jnp.bfloat16
    np.testing.assert_allclose(to_float64(w + updates), [0.1, 0.375, 0.7], atol=2e-3)


@parametrize_transformations
@pytest.mark.parametrize("set_class", VECTOR_SETS)
def test_a_joint_set_makes_no_concatenated_copy(wrap, set_class):
    params = {name: jnp.ones((100, 50 + i)) for i, name in enumerate("abcd")}
    tx = wrap(optax.sgd(0.1), set_class())

    def get_output_sizes(jaxpr):
        for equation in jaxpr.eqns:
            yield from (var.aval.size for var in equation.outvars)
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from get_output_sizes(inner)

    program = jax.make_jaxpr(tx.update)(params, tx.init(params), params)
    assert max(get_output_sizes(program.jaxpr)) == params["d"].size


@parametrize_transformations
def test_vmap_over_runs_with_injected_radii(wrap):
    def run_training(radius):
        tx = optax.inject_hyperparams(lambda radius: wrap(optax.sgd(0.5), L2Ball(radius)))(radius)
        return train(tx, jnp.zeros(2), lambda x, step: x - jnp.array([3.0, 4.0]), 50)

    actual = jax.vmap(run_training)(jnp.array([1.0, 2.0, 10.0]))
    np.testing.assert_allclose(actual, [[0.6, 0.8], [1.2, 1.6], [3, 4]], rtol=1e-5)


@parametrize_transformations
def test_invalid_calls_raise(wrap):
    tx, params = wrap(optax.identity(), NonNegative()), {"w": jnp.ones(2)}
    state = tx.init(params)
    with pytest.raises(ValueError, match="param"):
        tx.update(params, state)
    with pytest.raises(ValueError, match="structure"):
        tx.update(None, state, params)
    with pytest.raises(ValueError, match=r'"w".*\([12],\).*\([12],\)'):
        tx.update({"w": jnp.ones(1)}, state, params)
    with pytest.raises(ValueError, match=r'"w".*int32'):
        tx.init({"w": jnp.arange(2, dtype=jnp.int32)})
    with pytest.raises(ValueError, match="lookahead"):
        wrap(optax.lookahead(optax.sgd(0.1), 5, 0.5), L2Ball()).init(
            optax.LookaheadParams.init_synced(params)
        )


@parametrize_transformations
def test_stacked_small_leaves_match_separate_updates(wrap):
    rules = {"a": L2Ball(0.5, per=-1), "b": L2Ball(0.9, per=-1), "c": Box(0, 0.2), "d": Box(-1, 0)}
    params = pg.project(dict(zip(rules, [X, G, X, G], strict=True)), rules)

    def run_training(names):
        tx = wrap(optax.sgd(0.1), {name: rules[name] for name in names})
        initial_params = {name: params[name] for name in names}
        return train(tx, initial_params, lambda p, step: jax.tree.map(lambda x: x - X * G, p), 5)

    chex.assert_trees_all_close(
        run_training("abcd"), run_training("ac") | run_training("bd"), atol=1e-6
    )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Requires the CPU's memory analysis.")
@parametrize_transformations
@pytest.mark.parametrize("constraint", [L2Ball(), Simplex(axis=-1)], ids=repr)
def test_a_step_needs_one_scratch_copy_of_the_parameters(wrap, constraint):
    tx, w = wrap(optax.adam(0.1), constraint), jax.ShapeDtypeStruct((10_000, 10_000), jnp.float32)

    def train_step(w, state, gradient):
        updates, state = tx.update(gradient, state, w)
        return optax.apply_updates(w, updates), state

    compiled = (
        jax.jit(train_step, donate_argnums=(0, 1)).lower(w, jax.eval_shape(tx.init, w), w).compile()
    )
    # The partial sums of `constrain`'s three statistics take an eighth of a copy each.
    copy_count = 1.45 if wrap is pg.constrain else 1.15
    assert compiled.memory_analysis().temp_size_in_bytes < copy_count * 4 * w.size


def test_constraints_must_cover_the_same_leaves_as_the_state():
    params = {"a": X, "b": X}
    state = pg.constrain(optax.sgd(0.1), {"a": L2Ball()}).init(params)
    with pytest.raises(ValueError, match=r'"b" has no optimizer state.*migrate_state'):
        pg.constrain(optax.sgd(0.1), {"*": L2Ball()}).update(params, state, params)
