"""Both searches lower for GPUs and TPUs with no host callback."""

import re

import jax
import numpy as np
import pytest

import projgrad as pg

pytestmark = pytest.mark.unoptimized


def make_gradient_fn(search, **options):
    def compute_loss(logits, key):
        def step_fn(key, state, action):
            return state, action, action == 2

        result = search(key, lambda _: logits, step_fn, (), 1.0, horizon=3, **options)
        return pg.direct_policy_loss(lambda _: logits, result)

    return jax.jit(jax.grad(compute_loss))


@pytest.mark.parametrize(
    ("search", "options"),
    [(pg.direct_policy_beam_search, {"width": 4}), (pg.direct_policy_search, {"budget": 99})],
    ids=["beam", "astar"],
)
def test_exported_gradient_matches_jit(search, options):
    gradient_fn = make_gradient_fn(search, **options)
    arguments = np.linspace(0, 1, 70, dtype=np.float32), jax.random.key(0)
    exported = jax.export.export(gradient_fn, platforms=("cpu", "cuda", "tpu"))(*arguments)
    assert not re.search(r"custom_call @\w*callback|stablehlo\.send", exported.mlir_module())
    expected = gradient_fn(*arguments)
    assert expected.any()
    np.testing.assert_allclose(exported.call(*arguments), expected, atol=1e-6)


@pytest.mark.parametrize("action_count", [3, 70])
def test_beam_has_no_data_dependent_control_flow(action_count):
    gradient_fn = make_gradient_fn(pg.direct_policy_beam_search, width=4)
    jaxpr = str(gradient_fn.trace(np.zeros(action_count, np.float32), jax.random.key(0)).jaxpr)
    assert set(re.findall(r"= (scan|while|cond)\[", jaxpr)) == {"scan"}
