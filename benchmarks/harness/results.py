"""Results as JSON, in one file per device and section: `<directory>/<device>/<section>.json`."""

import json
import math
import os
import platform
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness.sections import PACKAGE_DIRECTORY, Row

type Result = dict[str, Any]

RESULTS_DIRECTORY = PACKAGE_DIRECTORY / "results"


def get_provenance(commit: str | None, device_name: str | None = None) -> Result:
    """Return the commit, versions and device. `commit=None` reads projgrad's Git checkout."""
    # Imported here so that `--library` takes effect, and the table commands start quickly.
    import jax
    import optax

    import projgrad

    if commit is None:
        git = subprocess.run(
            ["git", "log", "-1", "--format=%h"],
            cwd=Path(projgrad.__file__).parent,
            capture_output=True,
            text=True,
        )
        if git.returncode:
            raise SystemExit(f"{projgrad.__file__} is not in a Git checkout. Pass --commit.")
        commit = git.stdout.strip()
    return {
        "commit": commit,
        "versions": {
            "Python": platform.python_version(),
            "JAX": jax.__version__,
            "Optax": optax.__version__,
        },
        "device": device_name or jax.devices()[0].device_kind,
        "cpu_count": os.cpu_count(),
    }


def _to_json_value(value: Any) -> Any:
    """Convert an array scalar to a Python scalar, and a non-finite float to None."""
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else None
    return value


def make_result(
    section: str,
    provenance: Result,
    columns: dict[str, str],
    key_fields: Sequence[str],
    rows: Sequence[Row],
    command: str,
) -> Result:
    return {
        "section": section,
        "command": command,
        **provenance,
        "columns": columns,
        "key_fields": list(key_fields),
        "rows": [
            {field: _to_json_value(value) for field, value in row.items() if field != "targets"}
            for row in rows
        ],
    }


def write_result(directory: Path, result: Result) -> None:
    device = re.sub(r"\W+", "-", result["device"].lower())
    path = directory / device / f"{result['section']}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def read_results(directory: Path) -> list[Result]:
    paths = sorted(directory.glob("*/*.json"))
    if not paths:
        raise SystemExit(f"{directory} contains no <device>/<section>.json file.")
    return [json.loads(path.read_bytes()) for path in paths]
