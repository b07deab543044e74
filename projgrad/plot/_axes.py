"""The axes that a plot draws on."""

import matplotlib.pyplot as plt
from matplotlib.axes import Axes


def get_or_create_axes(ax: Axes | None, width: float = 6, height: float = 3.6) -> Axes:
    return plt.subplots(figsize=(width, height), layout="constrained")[1] if ax is None else ax
