"""The solvers and oracles that have accelerator kernels, with those kernels run on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import projgrad as pg
from tests.outputs import ORACLES
from tests.structures import SOLVERS


@pytest.mark.usefixtures("accelerator_kernels", "strict_dtypes")
class TestAcceleratorKernels:
    @pytest.mark.parametrize("name", ["Argmax", "Chain", "Alignment", "Assignment"])
    def test_solver_matches_brute_force(self, name):
        pg.testing.check_solver(*SOLVERS[name])

    @pytest.mark.parametrize("name", ["Chain", "Alignment"])
    def test_sequence_solver_skips_padding(self, name):
        solver, is_valid = SOLVERS[name][0], np.array([0, 1, 1, 0, 1, 1, 1, 0, 0], bool)
        scores = np.float32(np.random.default_rng(0).normal(size=(20, 9, 3)))

        @jax.jit
        def solve(scores, where):
            inputs = (scores, jnp.eye(3)) if name == "Chain" else scores
            return jax.tree.leaves(solver(inputs, where=where))[0]

        expected = solve(scores[:, is_valid], None)
        np.testing.assert_array_equal(solve(scores, is_valid[None])[:, is_valid], expected)

    def test_ranking_matches_brute_force(self):
        pg.testing.check_oracle(*ORACLES["AveragePrecision"])

    def test_sampled_candidates_average_to_the_softmax_difference(self):
        scores, losses = np.float32([[1, 0, -1], [1, 0, 0.5]])
        options = {"noise": pg.noise.Gumbel(num_samples=40_000), "key": jax.random.key(0)}
        actual = jax.grad(pg.direct_loss)(scores, losses, pg.oracles.Enumerated(), -2.0, **options)
        expected = (scipy.special.softmax(scores - 2 * losses) - scipy.special.softmax(scores)) / -2
        np.testing.assert_allclose(actual, expected, atol=5e-3)
