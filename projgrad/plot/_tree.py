"""The tree of a policy search."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from projgrad.plot._axes import get_or_create_axes
from projgrad.policy import BeamSearchResult, SearchResult


def _compute_layout(parents: np.ndarray, prefixes: list[tuple[int, ...]]) -> np.ndarray:
    """Return `[rows, 2]`: each row's depth and height. Leaves are in lexicographic order."""
    child_counts = np.bincount(parents[1:], minlength=len(parents))
    leaves = sorted(np.flatnonzero(child_counts == 0), key=prefixes.__getitem__)
    heights = np.zeros(len(parents))
    heights[leaves] = range(len(leaves))
    for row in range(len(parents) - 1, 0, -1):  # A child comes after its parent.
        heights[parents[row]] += heights[row] / child_counts[parents[row]]
    return np.column_stack([list(map(len, prefixes)), heights])


def search_tree(found: SearchResult | BeamSearchResult, *, ax: Axes | None = None) -> Axes:
    """Plot every prefix that one search visited, with its sampled and its direct trajectory.

    Args:
        found: The result of one A* or beam search, with no batch axis.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `found` is a batch of results.

    Examples:
        >>> def step_fn(key, position, action):
        ...     return position + action, position + action == 3, False
        >>> result = pg.direct_policy_search(
        ...     jax.random.key(0), lambda _: jnp.zeros(2), step_fn, 0, 50.0, horizon=3, budget=14
        ... )
        >>> pg.plot.search_tree(result).get_title()
        '14 steps, exact'
    """
    if np.ndim(found.exact):
        raise ValueError(
            "found must be one search. Select it with jax.tree.map(lambda x: x[i], found)."
        )
    parents, actions, returns = (np.asarray(x)[: int(found.interactions) + 1] for x in found.tree)
    prefixes: list[tuple[int, ...]] = [()]
    for parent, action in zip(parents[1:], actions[1:].tolist(), strict=True):
        prefixes.append((*prefixes[parent], action))
    ax, positions = get_or_create_axes(ax, 7, 4.2), _compute_layout(parents, prefixes)

    edges = list(np.stack([positions[parents], positions], 1)[1:])
    ax.add_collection(LineCollection(edges, colors="0.75", linewidths=0.7))
    for name, color, width in ("sampled", "C0", 4), ("direct", "C3", 2):
        trajectory = getattr(found, name)
        taken = tuple(np.asarray(trajectory.actions)[np.asarray(trajectory.mask)].tolist())
        rows = [row for row, prefix in enumerate(prefixes) if prefix == taken[: len(prefix)]]
        label = f"{name}: return {float(trajectory.total_reward):.3g}"
        ax.plot(*positions[rows].T, color=color, linewidth=width, label=label)
    points = ax.scatter(positions[:, 0], positions[:, 1], c=returns, s=10, zorder=3)
    ax.figure.colorbar(points, ax=ax, label="cumulative reward")
    suffix = ", exact" if found.exact else ""
    ax.set(xlabel="depth", yticks=[], title=f"{len(parents) - 1} steps{suffix}")
    ax.locator_params("x", integer=True)
    ax.legend(fontsize=8)
    return ax
