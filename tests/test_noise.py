import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from projgrad.noise import Gumbel, SumOfGamma


@pytest.mark.parametrize(("noise", "k"), [(Gumbel(), 1), (SumOfGamma(), 1), (SumOfGamma(k=5), 5)])
def test_k_samples_sum_to_centered_gumbel_noise(noise, k):
    samples = noise.standard(jax.random.key(0), jnp.zeros((30_000, k))).sum(1)
    assert scipy.stats.kstest(samples, scipy.stats.gumbel_r(-np.euler_gamma).cdf).pvalue > 0.01


def test_k_must_be_positive():
    with pytest.raises(ValueError, match="k must be a positive"):
        SumOfGamma(k=0)
