"""A seeded sweep of ill-conditioned and degenerate projections against float64 references."""

import functools

import jax
import numpy as np
import pytest

from tests.sets.hard_problems import FAMILIES


@functools.partial(jax.jit, static_argnums=0)
def project(make_set, parameters, x):
    return make_set(*parameters).project(x)


def compute_errors(name, seeds):
    """Return each error relative to the input's largest entry, or NaN for a reported failure."""
    problems = (FAMILIES[name](np.random.default_rng(seed)) for seed in seeds)
    return np.array(
        [
            abs(np.asarray(project(make_set, parameters, x)) - expected).max() / abs(x).max()
            for make_set, parameters, x, expected in problems
        ]
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_the_reference(name):
    np.testing.assert_array_less(
        compute_errors(name, range(3 if "difference" in name else 10)), 1e-4
    )


@pytest.mark.slow
def test_the_full_sweep_has_no_wrong_answer_and_few_failures():
    errors = np.hstack([compute_errors(name, range(1000, 1090)) for name in FAMILIES])
    print(f"{errors.size} problems, {np.isnan(errors).sum()} failed, error {np.nanmax(errors):.1e}")
    assert errors.size >= 2000
    assert np.nanmax(errors) <= 1e-4
    assert np.isnan(errors).mean() < 0.005
