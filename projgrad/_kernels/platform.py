"""Choosing a kernel's implementation by the platform that it is lowered for."""

from collections.abc import Callable
from typing import Any

from jax import lax


def dispatch_by_platform[T](*args: Any, cpu: Callable[..., T], accelerator: Callable[..., T]) -> T:
    """Trace both implementations on `args`, and compile only that of the target platform."""
    return lax.platform_dependent(*args, cpu=cpu, default=accelerator)
