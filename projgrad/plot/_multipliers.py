"""The history of constraints on outputs."""

import numpy as np
from matplotlib.axes import Axes

from projgrad.constraints import Lagrangian, LagrangianState
from projgrad.plot._axes import get_or_create_axes


def multipliers(lagrangian: Lagrangian, states: LagrangianState, *, ax: Axes | None = None) -> Axes:
    """Plot each running value and its bounds against the step, with multipliers on a second y-axis.

    Args:
        lagrangian: The bounds.
        states: The state of each step, stacked along a leading axis as `lax.scan` returns them.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes of the values.

    Raises:
        ValueError: If `states` has no leading axis.

    Examples:
        >>> lagrangian = pg.Lagrangian(upper_bounds={"rate": 0.1})
        >>> states = jax.vmap(lagrangian.init)({"rate": jnp.zeros(5)})
        >>> [len(line.get_xdata()) for line in pg.plot.multipliers(lagrangian, states).lines]
        [5, 2]
    """
    if not all(map(np.ndim, states.multipliers.values())):
        raise ValueError("states must have a leading axis for the steps, got a single state.")
    ax, lines = get_or_create_axes(ax), []
    right_ax = ax.twinx()
    for index, (name, values) in enumerate(states.mean_values.items()):
        color, shape = f"C{index}", (len(values), -1)
        lines += ax.plot(np.reshape(values, shape), color=color, label=name)[:1]
        series = np.reshape(states.multipliers[name], shape)
        lines += right_ax.plot(series, "--", color=color, label=f"{name}, multiplier")[:1]
        for bounds in lagrangian.upper_bounds, lagrangian.lower_bounds, lagrangian.targets:
            for bound in filter(np.isfinite, np.unique(bounds.get(name, []))):
                ax.axhline(bound, color=color, linestyle=":", linewidth=1)
    ax.set(xlabel="step", ylabel="value")
    right_ax.set(ylabel="multiplier")
    right_ax.legend(handles=lines, fontsize=8, loc="center right")
    return ax
