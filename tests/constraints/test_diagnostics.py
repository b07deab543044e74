"""`get_diagnostics` and `summarize_constraints`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import projgrad as pg
from projgrad.sets import Box, L1Ball, L2Ball, Simplex
from projgrad.sets._base import Projection
from tests.constraints.training import chain_with_projection

both = pytest.mark.parametrize("wrap", [chain_with_projection, pg.constrain])
RULES = {"kernel": L2Ball(1.0, per=-1), "gain": Box(0, 1), "mix": pg.Jointly(L1Ball(10.0))}
PARAMS = {
    "a": {"kernel": jnp.array([[1.0, 0.1], [0.0, 0.1]])},
    "b": {"kernel": jnp.array([[3.0, 0.0], [4.0, 1.0]])},
    "gain": jnp.array([0.0, 0.5, 0.5, 0.5]),
    "mix": {"x": jnp.ones(2), "y": jnp.ones(1)},
    "bias": jnp.zeros(2),
}


def run_steps(tx, params, step_count):
    @jax.jit
    def step(params, state):
        updates, state = tx.update(jax.tree.map(jnp.negative, params), state, params)
        return optax.apply_updates(params, updates), state, pg.get_diagnostics(state)

    state, history = tx.init(params), []
    for _ in range(step_count):
        params, state, diagnostics = step(params, state)
        history.append(diagnostics)
    return history


@both
def test_fields_of_each_constraint_inside_a_wrapper(wrap):
    first, second = run_steps(optax.apply_if_finite(wrap(optax.sgd(0.1), RULES), 1), PARAMS, 2)
    assert {key: tuple(map(float, value)) for key, value in first.items()} == {
        "a/kernel": (0.5, 0, 0, 0),
        "b/kernel": (1, 0, 0, 4),
        "gain": (0.25, 0, 0, 0),
        "mix": (0, 0, 0, 0),
    }
    assert second["b/kernel"].input_violation == 0


def test_input_violation_exposes_a_later_transformation():
    constrain = pg.constrain(optax.sgd(0.1), Box(0, 1), diagnostics_interval=15)
    tx = optax.chain(constrain, optax.stateless(lambda updates, _: updates + 0.5))
    violations = [float(d["*"].input_violation) for d in run_steps(tx, jnp.ones(2), 12)]
    assert violations == [0] + [0.5] * 11
    with pytest.raises(ValueError, match="diagnostics_interval"):
        pg.project_onto(Box(0, 1), diagnostics_interval=0)


def test_input_violation_is_sampled_after_the_first_steps():
    tx = optax.chain(
        optax.set_to_zero(),
        pg.project_onto(
            lambda step: Box(0, 1 / (1.0 + step.astype(float))), diagnostics_interval=12
        ),
    )
    violations = np.array([d["*"].input_violation for d in run_steps(tx, jnp.ones(1), 14)])
    expected = [1 / step - 1 / (step + 1) for step in (8, 9, 9, 9, 12, 12)]
    np.testing.assert_allclose(violations[8:], expected, rtol=1e-4)


class FailsAboveOne(pg.sets.AbstractSet):
    def project_vectors(self, x):
        return x

    def init_state(self, x):
        return {"call_count": jnp.zeros((), jnp.int32)}

    def project_warm(self, x, previous, state):
        count = state["call_count"] + 1
        return Projection(x, {"call_count": count}, count, x.max() > 1)


@both
def test_set_state_persists_and_a_failed_vector_keeps_its_value(wrap):
    tx, x = wrap(optax.sgd(1.0), FailsAboveOne(axis=1)), jnp.array([[0.125], [0.75]])
    state = tx.init(x)
    for _ in range(2):
        updates, state = tx.update(-x, state, x)
        x += updates
    diagnostics = pg.get_diagnostics(state)["*"]
    assert (x.tolist(), diagnostics.iteration_count, diagnostics.skipped_step_count) == (
        [[0.5], [0.75]],
        2,
        2,
    )


def test_repeated_keys_and_missing_state():
    tx = optax.chain(pg.constrain(optax.sgd(0.1), Box(0, 1)), pg.project_onto(Simplex()))
    assert list(pg.get_diagnostics(tx.init(jnp.ones(2)))) == ["*", "*#2"]
    with pytest.raises(ValueError, match=r"no state of pg\.constrain"):
        pg.get_diagnostics(optax.adam(0.1).init(jnp.ones(2)))


def test_summary_has_a_line_for_each_leaf():
    lines = pg.summarize_constraints(PARAMS, RULES).splitlines()
    rows = {line.split()[0]: line.split() for line in lines[1:]}
    assert rows["bias"] == ["bias", "(2,)", "none"]
    assert rows["b/kernel"][-3:] == ["2", "2", "4"]
    assert rows["gain"][-3:] == ["4", "1", "0"]
    assert rows["mix/x"][2:] == ["Jointly(L1Ball(radius=10.0))", "1", "3", "0"]
