"""Noise on the scores, which gives a piecewise constant task loss a gradient.

Both solves of the direct gradient share each sample. All noise has mean 0, so that it favors
neither larger structures nor smaller ones.
"""

import abc
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from projgrad._core.dataclass import PyTreeDataclass, dynamic_field
from projgrad._core.validation import is_concrete

__all__ = ["Gumbel", "Noise", "Normal", "Off", "SumOfGamma"]


def check_positive_scalar(value: Any, name: str, advice: str = "") -> None:
    is_scalar = isinstance(value, Real | np.ndarray | Array) and not getattr(value, "ndim", 0)
    if not is_scalar or (is_concrete(value) and not 0 < np.asarray(value) < np.inf):
        raise ValueError(f"{name} must be one positive, finite number, got {value!r}.{advice}")


@dataclass(frozen=True, eq=False, repr=False)
class Noise(PyTreeDataclass, abc.ABC):
    """Independent noise on each score. A subclass implements `standard`.

    Args:
        scale: The scale of the noise, in the units of the scores.
        num_samples: The number of samples to average for each example. None means the exact
            expectation if it has a closed form, and otherwise 4 for a loss and 1 for a layer.

    Raises:
        ValueError: If `scale` or `num_samples` is not positive.

    Examples:
        >>> class Logistic(pg.noise.Noise):
        ...     def standard(self, key, like):
        ...         return jax.random.logistic(key, like.shape, like.dtype)
        >>> Logistic(scale=0.5, num_samples=8)
        Logistic(scale=0.5, num_samples=8)
    """

    scale: ArrayLike = dynamic_field(1.0)
    num_samples: int | None = None

    def __post_init__(self) -> None:
        name, count = type(self).__name__, self.num_samples
        check_positive_scalar(self.scale, f"{name}'s scale", " For no noise, use Off().")
        if count is not None and not (isinstance(count, Integral) and count > 0):
            raise ValueError(f"{name}'s num_samples must be a positive integer, got {count!r}.")

    @abc.abstractmethod
    def standard(self, key: Array, like: Array) -> Array:
        """Return one sample at scale 1, in the shape and dtype of `like`."""


class Gumbel(Noise):
    """Centered Gumbel noise: `argmax(scores + noise)` follows `softmax(scores / scale)`.

    So for `Multiclass` and `Enumerated` the expectation is exact and needs no key. The arguments
    are those of `Noise`.

    Examples:
        >>> pg.noise.Gumbel(scale=0.5, num_samples=8)
        Gumbel(scale=0.5, num_samples=8)
    """

    def standard(self, key: Array, like: Array) -> Array:
        return jax.random.gumbel(key, like.shape, like.dtype) - np.euler_gamma


class Normal(Noise):
    """Gaussian noise with the standard deviation `scale`. It is always sampled.

    The arguments are those of `Noise`.

    Examples:
        >>> pg.noise.Normal().standard(jax.random.key(0), jnp.zeros(3)).shape
        (3,)
    """

    def standard(self, key: Array, like: Array) -> Array:
        return jax.random.normal(key, like.shape, like.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class SumOfGamma(Noise):
    """Noise of which `k` independent samples sum to Gumbel noise.

    Args:
        scale: The scale of that Gumbel noise.
        num_samples: As in `Noise`.
        k: The number of entries in a structure, such as the `k` of `TopK`. The total score of
            each structure then has Gumbel noise.

    Examples:
        >>> pg.noise.SumOfGamma(k=5)
        SumOfGamma(scale=1.0, k=5)

    References:
        Niepert, Minervini and Franceschi, Implicit MLE, 2021.
    """

    _: KW_ONLY
    k: float = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.k, Real) and 0 < self.k < np.inf):
            raise ValueError(f"SumOfGamma's k must be a positive number, got {self.k!r}.")

    def standard(self, key: Array, like: Array) -> Array:
        # The series is the sum of Gamma(1 / k) / i over i. A third gamma replaces all terms after
        # the second, and matches their variance and skew: the tails of zeta(2) and zeta(3).
        zeta2_tail, zeta3_tail = np.pi**2 / 6 - 1.25, 1.2020569031595942 - 1.125
        shapes = jnp.array([1, 1, zeta2_tail**3 / zeta3_tail**2], like.dtype) / self.k
        shapes = jnp.broadcast_to(shapes, (*like.shape, 3))
        terms = jax.random.gamma(key, shapes, dtype=like.dtype) - shapes
        return terms[..., 0] + terms[..., 1] / 2 + terms[..., 2] * (zeta3_tail / zeta2_tail)


class Off(PyTreeDataclass):
    """No noise: the deterministic rule of McAllester, Hazan and Keshet (2010).

    The gradient is then exactly zero wherever `eps` is too small to change the argmax.

    Examples:
        >>> oracle, noise = pg.oracles.Multiclass(), pg.noise.Off()
        >>> jax.grad(pg.direct_loss)(jnp.array([3.0, 0.0]), 1, oracle, 1.0, noise=noise)
        Array([0., 0.], dtype=float32)
    """
