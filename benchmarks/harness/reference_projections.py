"""Float64 NumPy projections that are independent of the library.

`axis` is the axis of each vector, and None treats the whole array as one vector.
"""

import numpy as np


def project_simplex(x: np.ndarray, total: float = 1.0, axis: int | None = None) -> np.ndarray:
    if axis is not None:
        return np.apply_along_axis(project_simplex, axis, x, total)
    descending = np.sort(x, axis=None)[::-1]
    threshold = np.max((descending.cumsum() - total) / np.arange(1, x.size + 1))
    return np.maximum(x - threshold, 0)


def project_l1_ball(x: np.ndarray, radius: float = 1.0, axis: int | None = None) -> np.ndarray:
    is_feasible = abs(x).sum(axis, keepdims=True) <= radius
    return np.where(is_feasible, x, np.sign(x) * project_simplex(abs(x), radius, axis))


def project_l2_ball(x: np.ndarray, radius: float = 1.0, axis: int | None = None) -> np.ndarray:
    return x * radius / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), radius)


def project_l2_sphere(x: np.ndarray, axis: int | None = None) -> np.ndarray:
    return x / np.linalg.norm(x, axis=axis, keepdims=True)


def project_sparse(x: np.ndarray, k: int, axis: int) -> np.ndarray:
    ranks = np.argsort(np.argsort(-abs(x), axis), axis)
    return np.where(ranks < k, x, 0)


def project_stiefel(x: np.ndarray) -> np.ndarray:
    u, _, vh = np.linalg.svd(x, full_matrices=False)
    return u @ vh


def project_spectral_ball(x: np.ndarray) -> np.ndarray:
    u, singular_values, vh = np.linalg.svd(x, full_matrices=False)
    return u * np.minimum(singular_values, 1) @ vh
