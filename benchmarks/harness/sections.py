"""Section discovery, and the interface between a section and the harness.

A section is a module of `benchmarks/speed` or `benchmarks/quality` whose name has no leading
underscore. It uses only projgrad's public API, and defines:

- `generate_rows(config)`, which yields one dictionary per table row. Labels are strings and
  measurements are numbers. The optional entry `"targets"` maps a field to `at_least(bound)` or
  `at_most(bound)`, and is only printed to the console.
- `COLUMNS`, which maps each table header to a template (see `tables.format_cell`).
- Optionally `KEY_FIELDS`, the fields that identify a row. The default is the first field.
- Optionally `IS_SLOW = True` or `DATA_FILES`, either of which excludes it from the default run.
- Optionally `DEVICE_NAME` and `MAKE_TARGET`, which replace those in the recorded provenance.

The name of a field that holds a time ends in `seconds`. It starts with `peer_` or `baseline_`
if the timed code is not projgrad's.
"""

import fnmatch
import importlib
import pkgutil
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

type Row = dict[str, Any]

PACKAGE_DIRECTORY = Path(__file__).parent.parent


@dataclass(frozen=True)
class Config:
    """The command-line options that a section reads."""

    row_pattern: str = ""
    is_small: bool = False
    """Whether to shrink the workload, to check that the section runs."""
    data_directory: Path = Path()

    def is_selected(self, *labels: object) -> bool:
        """Return whether `row_pattern` matches the row's `labels`, joined by spaces."""
        return re.search(self.row_pattern, " ".join(map(str, labels))) is not None


class Target(NamedTuple):
    """An inclusive bound on a field of a row."""

    bound: float
    is_upper_bound: bool

    def describe(self, field: str, value: float) -> str:
        is_met = value <= self.bound if self.is_upper_bound else value >= self.bound
        operator = "<=" if self.is_upper_bound else ">="
        return f"{field} {operator} {self.bound:g}: {'met' if is_met else 'MISSED'}"


def at_least(bound: float | None) -> Target | None:
    return None if bound is None else Target(bound, is_upper_bound=False)


def at_most(bound: float | None) -> Target | None:
    return None if bound is None else Target(bound, is_upper_bound=True)


def import_sections(packages: Iterable[str], patterns: Iterable[str]) -> dict[str, ModuleType]:
    """Import only the sections in `packages` whose names match one of the glob `patterns`."""
    module_paths = {
        module.name: f"benchmarks.{package}.{module.name}"
        for package in packages
        for module in pkgutil.iter_modules([PACKAGE_DIRECTORY / package])
        if not module.name.startswith("_")
    }
    sections = {}
    for pattern in patterns:
        names = fnmatch.filter(module_paths, pattern)
        if not names:
            raise SystemExit(f"No section matches {pattern!r}. Sections: {', '.join(module_paths)}")
        sections |= {name: importlib.import_module(module_paths[name]) for name in names}
    return sections
