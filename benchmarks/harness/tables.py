"""Markdown tables of results, and their insertion between markers in the docs."""

import functools
import re
import string
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness.results import RESULTS_DIRECTORY, Result, read_results
from benchmarks.harness.sections import PACKAGE_DIRECTORY, Row

DOCS_DIRECTORY = PACKAGE_DIRECTORY.parent / "docs"
TABLE_BLOCK = re.compile(r"<!-- table: (\w+) -->\n.*?<!-- end table -->", re.DOTALL)


class _CellFormatter(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec == "duration":
            if value >= 0.9995:
                return f"{value:.3g} s"
            return f"{value * 1e3:.3g} ms" if value >= 0.9995e-3 else f"{value * 1e6:.0f} µs"
        if format_spec == "ratio":
            return f"{float(f'{value:.3g}'):,g}x"
        return format(value, format_spec)


def format_cell(template: str, row: Row) -> str:
    """Format `row` with a `str.format` template, which may also use `:duration` and `:ratio`.

    `|` separates alternatives. The first whose fields all have values is used, and the cell is
    empty if there is none.
    """
    formatter = _CellFormatter()
    for alternative in template.split("|"):
        fields = [field for _, field, _, _ in formatter.parse(alternative) if field]
        if all(row.get(field) is not None for field in fields):
            return formatter.format(alternative, **row)
    return ""


def format_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_header(headers: Sequence[str]) -> str:
    return f"{format_line(headers)}\n{'|---' * len(headers)}|"


def format_table(result: Result) -> str:
    """Return the table of `result`, followed by its provenance."""
    columns = result["columns"]
    lines = [
        format_line(format_cell(template, row) for template in columns.values())
        for row in result["rows"]
    ]
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    device = f"{result['cpu_count']} CPU cores" if result["device"] == "cpu" else result["device"]
    provenance = f"`{result['command']}`. {device}; commit {result['commit']}; {versions}."
    return "\n".join([format_header(list(columns)), *lines, "", provenance])


def _render_block(results: Sequence[Result], match: re.Match) -> str:
    section = match[1]
    tables = [format_table(result) for result in results if result["section"] == section]
    parts = [f"<!-- table: {section} -->", *(tables or ["Not measured."]), "<!-- end table -->"]
    return "\n\n".join(parts)


def render_stale_pages() -> dict[Path, str]:
    """Return the regenerated text of each page whose tables differ from the recorded results."""
    render_block = functools.partial(_render_block, read_results(RESULTS_DIRECTORY))
    stale_pages = {}
    for path in sorted(DOCS_DIRECTORY.rglob("*.md")):
        text = path.read_text(encoding="utf-8")
        if (rendered := TABLE_BLOCK.sub(render_block, text)) != text:
            stale_pages[path] = rendered
    return stale_pages
