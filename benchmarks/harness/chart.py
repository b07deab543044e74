"""A plot of each set's and solver's speedup over its peer."""

from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness.results import Result


def save_speedup_chart(path: Path, results: Iterable[Result]) -> None:
    """Plot the CPU rows that have a `speedup` field and a `set` or `solver` field."""
    speedups: dict[str, list[float]] = {}
    for row in (row for result in results if result["device"] == "cpu" for row in result["rows"]):
        if row.get("speedup") and (name := row.get("set") or row.get("solver")):
            speedups.setdefault(name, []).append(row["speedup"])
    figure = Figure(figsize=(7, 1 + 0.22 * len(speedups)), layout="constrained")
    ax = figure.subplots()
    for name, values in sorted(speedups.items(), key=lambda item: min(item[1])):
        ax.plot(values, [name] * len(values), "o-", color="C0", markersize=4, linewidth=1)
    ax.axvline(1, color="0.3", linewidth=1)
    ax.set(xscale="log", xlabel="speedup over the peer on a CPU, one point per input")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.grid(color="0.92")
    figure.savefig(path, dpi=110)
