"""A set in the plane, and an optimizer's path through it."""

from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from projgrad.plot._axes import get_or_create_axes
from projgrad.sets import Set

type Extent = tuple[float, float, float, float]


def _evaluate_on_grid(fn: Callable, extent: Extent, size: int = 241) -> tuple[np.ndarray, ...]:
    """Return a grid of points as `[2, size, size]`, and `fn` of each as `[..., size, size]`."""
    axes = np.linspace(*extent[:2], size), np.linspace(*extent[2:], size)
    grid = np.array(np.meshgrid(*axes), np.float32)
    values = np.asarray(jax.vmap(fn, 1, -1)(grid.reshape(2, -1)))
    return grid, values.reshape(*values.shape[:-1], size, size)


def _as_points(name: str, points: ArrayLike) -> np.ndarray:
    array = np.asarray(points, float)
    if array.ndim != 2 or array.shape[1] != 2 or not np.isfinite(array).any():
        raise ValueError(f"{name} must be finite points of shape [steps, 2], got {array.shape}.")
    return array


def region(set: Set, extent: Extent = (-2, 2, -2, 2), *, ax: Axes | None = None) -> Axes:
    """Plot any set of two-dimensional vectors, from the projections of a grid.

    Args:
        set: From `pg.sets`, or your own.
        extent: The left, right, bottom and top limits of the axes.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> pg.plot.region(pg.sets.L1Ball()).get_title()
        'L1Ball(radius=1.0)'
    """
    ax, (grid, projected) = get_or_create_axes(ax, 4.6, 4.4), _evaluate_on_grid(set.project, extent)
    is_inside = np.linalg.norm(projected - grid, axis=0) <= 1e-4 * (extent[1] - extent[0])
    ax.contourf(*grid, is_inside, [0.5, 1.5], colors=["#dbe7f3"])
    # Outside points project onto the boundary, which also shows a set with no area.
    ax.plot(*projected[:, ~is_inside], ".", color="#4a78a8", markersize=1.2, rasterized=True)
    ax.set(xlim=extent[:2], ylim=extent[2:], aspect="equal")
    ax.set_title(
        type(set).__name__ if type(set).__repr__ is object.__repr__ else repr(set), size=10
    )
    return ax


def trajectory(
    set: Set,
    path: ArrayLike,
    *,
    proposals: ArrayLike | None = None,
    loss: Callable[[jax.Array], ArrayLike] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a set with an optimizer's path, and each step before its projection.

    Args:
        set: A set of two-dimensional vectors.
        path: `[steps + 1, 2]`, the parameters, the initial ones first.
        proposals: `[steps, 2]`, the result of each step before its projection.
        loss: `[2] -> []`. Its contours are drawn in the background.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `path` or `proposals` has another shape, or no finite value.

    Examples:
        >>> ax = pg.plot.trajectory(pg.sets.L2Ball(), [[0, 0], [0.6, 0.8]], proposals=[[0.9, 1.2]])
    """
    points = _as_points("path", path)
    unprojected = points[1:] if proposals is None else _as_points("proposals", proposals)
    if len(unprojected) != len(points) - 1:
        raise ValueError(f"proposals must have {len(points) - 1} rows, got {len(unprojected)}.")
    # The limits include the path, and the part of the set within twice its distance from 0.
    radius = 2 * max(np.nanmax(abs(points)), 1e-6)
    _, corners = _evaluate_on_grid(set.project, (-radius, radius, -radius, radius), 3)
    visible = np.concatenate([points, unprojected, corners.reshape(2, -1).T])
    low, high = np.nanmin(visible, 0), np.nanmax(visible, 0)
    (x, y), half_width = (low + high) / 2, 0.65 * max((high - low).max(), radius / 4)
    extent = x - half_width, x + half_width, y - half_width, y + half_width

    ax = region(set, extent, ax=ax)
    if loss is not None:
        grid, losses = _evaluate_on_grid(loss, extent)
        ax.contour(*grid, losses, 12, colors="0.7", linewidths=0.6)
    if proposals is not None:
        for ends, style, label in (points[:-1], "-", "step"), (points[1:], ":", "projection"):
            lines = list(np.stack([ends, unprojected], 1))
            ax.add_collection(LineCollection(lines, colors="0.35", lw=0.9, ls=style, label=label))
    ax.plot(*points.T, ".-", color="C1", linewidth=1.2, markersize=4, label="path")
    ax.plot(*points[-1], "*", color="C3", markersize=11, label="end")
    ax.legend(fontsize=8, loc="lower center", ncols=4, columnspacing=1)
    return ax
