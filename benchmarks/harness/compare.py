"""Comparison of the times in two result directories."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness.results import read_results
from benchmarks.harness.sections import Row

COLUMNS = {
    "Section": "{section}",
    "Row": "{row}",
    "Field": "{field}",
    "Before": "{before:duration}",
    "After": "{after:duration}",
    "After / before": "{ratio:ratio}",
    "Same for the peer": "{control_ratio:ratio}",
    "Verdict": "{verdict}",
}
CONTROL_FIELDS = ("baseline_seconds", "peer_seconds")


def _index_rows(directory: Path) -> dict[tuple[str, str, str], Row]:
    return {
        (
            result["device"],
            result["section"],
            ", ".join(str(row[field]) for field in result["key_fields"]),
        ): row
        for result in read_results(directory)
        for row in result["rows"]
    }


def compare_times(before_directory: Path, after_directory: Path, threshold: float) -> Iterator[Row]:
    """Yield a row for each of projgrad's times that is in both directories.

    A time is "slower" if it grew by a factor above `threshold`, both alone and relative to the
    row's peer, whose code is the same in both runs and so measures the machine's noise.
    """
    before_rows = _index_rows(before_directory)
    for key, after in _index_rows(after_directory).items():
        before = before_rows.get(key, {})
        ratios = {
            field: after[field] / before[field]
            for field in after
            if field.endswith("seconds") and after[field] and before.get(field)
        }
        control_ratio = next((ratios[field] for field in CONTROL_FIELDS if field in ratios), None)
        for field, ratio in ratios.items():
            if field.startswith(("peer_", "baseline_")):
                continue
            is_slower = ratio > threshold * max(control_ratio or 1, 1)
            is_faster = ratio * threshold < min(control_ratio or 1, 1)
            yield {
                "section": key[1],
                "row": key[2],
                "field": field,
                "before": before[field],
                "after": after[field],
                "ratio": ratio,
                "control_ratio": control_ratio,
                "verdict": "slower" if is_slower else "faster" if is_faster else "",
            }
