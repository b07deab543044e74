"""Settings and fixtures for the tests and the doctests."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from hypothesis import settings

import projgrad as pg

jax.config.update("jax_numpy_rank_promotion", "raise")

plt.switch_backend("agg")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

UNOPTIMIZED_PATHS = (
    "projgrad/",
    "tests/direct/test_eps.py",
    "tests/direct/test_transformation.py",
    "tests/policy/test_loss.py",
    "tests/sharding/test_losses.py",
    "tests/test_plot.py",
)
"""Path prefixes whose tests are treated as marked `unoptimized`."""


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "unoptimized: compile faster, where rounding, ties and feasibility do not matter",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    is_marked = item.get_closest_marker("unoptimized") is not None
    is_unoptimized = is_marked or item.nodeid.startswith(UNOPTIMIZED_PATHS)
    # The flag is not part of the key of JAX's in-memory caches.
    if jax.config.read("jax_disable_most_optimizations") and not is_unoptimized:
        jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", is_unoptimized)


@contextlib.contextmanager
def _use_accelerator_kernels():
    def call_default(*args, default, **platform_branches):
        return default(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", call_default)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.fixture(scope="class")
def accelerator_kernels():
    """Run the kernels of GPUs and TPUs on the CPU. Apply it to a class: it clears JAX's caches."""
    with _use_accelerator_kernels():
        yield


@pytest.fixture(scope="module", params=["cpu", "accelerator"])
def kernel_platform(request):
    """Run a whole module once with each platform's kernels. Apply it with `pytestmark`."""
    with _use_accelerator_kernels() if request.param == "accelerator" else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def strict_dtypes():
    with jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture(autouse=True)
def _add_doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, pg=pg)


@pytest.fixture(autouse=True)
def _disable_x64_in_doctests(request):
    is_doctest = isinstance(request.node, pytest.DoctestItem)
    with jax.enable_x64(jax.config.jax_enable_x64 and not is_doctest):
        yield


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def _reject_nan(assertion):
    """Make a NumPy assertion fail on matching NaNs, unless it is given `equal_nan=True`."""

    @functools.wraps(assertion)
    def assert_without_nan(actual, *args, **kwargs):
        __tracebackhide__ = True
        assertion(actual, *args, **kwargs)
        values = np.asarray(actual)
        if not kwargs.get("equal_nan") and np.any(values != values):
            raise AssertionError(
                "Both arrays contain NaN. If that is expected, use "
                f"np.testing.assert_allclose(..., equal_nan=True). Got {values}."
            )

    return assert_without_nan


# Chex's tree assertions call these too.
for name in "allclose", "array_equal", "array_less", "array_almost_equal", "almost_equal", "equal":
    setattr(np.testing, f"assert_{name}", _reject_nan(getattr(np.testing, f"assert_{name}")))


def _allow_dtype_promotion(factory):
    """Wrap an Optax factory so that its `update` runs with standard dtype promotion."""

    @functools.wraps(factory)
    def make_transformation(*args, **kwargs):
        tx = optax.with_extra_args_support(factory(*args, **kwargs))
        update = jax.numpy_dtype_promotion("standard")(tx.update)
        return optax.GradientTransformationExtraArgs(tx.init, update)

    return make_transformation


if jax.config.jax_numpy_dtype_promotion == "strict":
    # Optax's bias correction, schedules and running mean mix integers with floats.
    for name in (
        "adam",
        "adamw",
        "ema",
        "sgd",
        "rmsprop",
        "adagrad",
        "lion",
        "lbfgs",
        "lookahead",
        "MultiSteps",
    ):
        setattr(optax, name, _allow_dtype_promotion(getattr(optax, name)))
    optax.contrib.muon = _allow_dtype_promotion(optax.contrib.muon)
