"""The accelerator's matrix kernels, which use products in place of decompositions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import projgrad as pg
from projgrad.sets import PSD, Simplex, SpectralBall, Stiefel
from tests.constraints.training import chain_with_projection, train
from tests.reference import project_simplex, to_float64


def make_matrices(spectra, shape, dtype=np.float32):
    rng = np.random.default_rng(0)
    samples = rng.normal(size=(2, len(spectra), *shape))
    samples = samples[0] + 1j * samples[1] if dtype == np.complex64 else samples[0]
    u, _, vh = np.linalg.svd(samples, full_matrices=False)
    return ((u * np.array(spectra)[:, None]) @ vh).astype(dtype)


def map_singular_values(fn, x):
    u, values, vh = np.linalg.svd(to_float64(x), full_matrices=False)
    return (u * fn(values)[:, None]) @ vh


def compute_norms(x):
    return np.linalg.norm(to_float64(x), 2, (1, 2))


SHAPES = pytest.mark.parametrize(
    ("shape", "dtype"), [((96, 96), np.float32), ((24, 70), np.complex64)]
)


@pytest.mark.usefixtures("accelerator_kernels")
class TestAcceleratorKernels:
    @SHAPES
    def test_stiefel_from_any_distance_and_rank(self, shape, dtype):
        n = min(shape)
        spectra = [
            np.geomspace(low, high, n)
            for low, high in [
                (1, 1),
                (0.99, 1.01),
                (0.3, 2),
                (1e-30, 1e-29),
                (1e29, 1e30),
                (1e-3, 1),
            ]
        ]
        x = make_matrices(spectra, shape, dtype)
        singular = np.stack(
            [
                0 * x[0],
                0 * x[0] + 1,
                x[2] * (np.arange(shape[0]) > 2)[:, None],
                x[0] * np.nan,
                x[0],
                x[0],
            ]
        )
        z, other = (to_float64(Stiefel(per=0).project(batch)) for batch in (x, singular))
        errors = compute_norms(z - map_singular_values(np.ones_like, x))
        np.testing.assert_array_less(errors, [2e-6] * 2 + [5e-6] * 3 + [2e-4])
        assert np.isnan(other[3]).all()
        assert abs(np.linalg.svd([*z, *other[:3]], compute_uv=False) - 1).max() < 1e-6
        # A nearest point maximizes the inner product, whose maximum is the nuclear norm.
        products = (other[:3].conj() * singular[:3]).sum((1, 2)).real
        np.testing.assert_allclose(
            products, np.linalg.norm(to_float64(singular[:3]), "nuc", (1, 2)), 1e-6
        )

    @SHAPES
    @pytest.mark.parametrize("radius", [1e-30, 3.0, 1e30])
    def test_spectral_ball_is_accurate_and_inside(self, shape, dtype, radius):
        n, ball = min(shape), SpectralBall(radius, per=0)
        ranges = [
            (0, 0.5),
            (0, 0.99999),
            (0.99999, 0.99999),
            (0, 1.01),
            (1 - 1e-4, 1 + 1e-4),
            (0, 1.3),
            (1.3, 1.3),
            (0, 30),
        ]
        x = make_matrices([radius * np.linspace(*pair, n) for pair in ranges], shape, dtype)
        z = ball.project(x)
        np.testing.assert_array_equal(z[:3], x[:3])
        assert compute_norms(z).max() <= radius
        assert (
            compute_norms(z - map_singular_values(lambda s: np.minimum(s, radius), x)).max()
            < 3e-5 * radius
        )
        np.testing.assert_array_equal(ball.project(z), z)
        assert ball.violation(z) == 0
        assert float(ball.violation(x)) == pytest.approx(29 * radius, rel=1e-5)

    @pytest.mark.parametrize(("low", "high"), [(0.0, np.inf), (0.1, 1.0), (-np.inf, 0.5)])
    def test_psd_at_any_scale(self, low, high):
        a = np.random.default_rng(0).normal(size=(48, 48)) / 7
        x = np.float32([a * 1e-20, a, a * 1e20, a @ a.T, -a @ a.T, 0 * a])
        values, v = np.linalg.eigh(to_float64(x) / 2 + to_float64(x).mT / 2)
        expected = (v * values.clip(low, high)[:, None]) @ v.mT
        errors = compute_norms(PSD(low, high, per=0).project(x) - expected)
        assert (
            errors <= 1e-5 * compute_norms(expected) + 1e-7 * compute_norms(x) * (low < 1e-9)
        ).all()

    @pytest.mark.parametrize("wrap", [chain_with_projection, pg.constrain])
    def test_large_leaves_share_one_search(self, wrap):
        targets = list(np.random.default_rng(0).normal(size=(3, 200, 100)).astype(np.float32))
        tx, params = (
            wrap(optax.sgd(0.5), {"*": Simplex(axis=1)}),
            [jnp.full((200, 100), 0.01, jnp.float32)] * 3,
        )
        program = jax.jit(tx.update).lower(params, tx.init(params), params).as_text()
        assert "tensor<3x200x100xf32>" in program.partition("stablehlo.while")[2].partition("\n")[0]
        result = jax.jit(
            lambda p: train(tx, p, lambda p, _: jax.tree.map(jnp.subtract, p, targets), 100)
        )(params)
        np.testing.assert_allclose(result, project_simplex(np.stack(targets), 1.0, 2), atol=1e-5)
