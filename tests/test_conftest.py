"""The guarantees that `conftest.py` gives to every other test."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "assertion",
    [
        np.testing.assert_allclose,
        np.testing.assert_array_equal,
        chex.assert_trees_all_close,
        chex.assert_trees_all_equal,
    ],
)
def test_matching_nans_fail_an_assertion(assertion, dtype):
    x = jnp.array([1, np.nan], dtype)
    assertion(x[:1], x[:1])
    with pytest.raises(AssertionError):
        assertion(x, x)


def test_equal_nan_accepts_matching_nans():
    np.testing.assert_allclose([1, np.nan], [1, np.nan], equal_nan=True)


@jax.jit
def get_trace_time_flag():
    return jax.config.read("jax_disable_most_optimizations")


@pytest.mark.parametrize("expected", [pytest.param(True, marks=pytest.mark.unoptimized), False])
def test_optimized_test_does_not_reuse_unoptimized_program(expected):
    assert get_trace_time_flag() == expected
