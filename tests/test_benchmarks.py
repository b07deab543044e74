"""The benchmark commands that need no timing, run as a user runs them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run_command(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_docs_tables_match_recorded_results():
    process = run_command("tables", "--check")
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("seconds", "peer_seconds", "is_slower"),
    [(1.1, 1.0, False), (2.0, 1.0, True), (2.0, 2.0, False), (1.0, 0.5, False), (0.5, 1.0, False)],
)
def test_compare_fails_only_for_a_slowdown_beyond_noise(tmp_path, seconds, peer_seconds, is_slower):
    for name, times in {"before": (1.0, 1.0), "after": (seconds, peer_seconds)}.items():
        row = {"set": "Box", "seconds": times[0], "peer_seconds": times[1]}
        result = {"section": "kernels", "device": "cpu", "key_fields": ["set"], "rows": [row]}
        (tmp_path / name / "cpu").mkdir(parents=True)
        (tmp_path / name / "cpu/kernels.json").write_text(json.dumps(result))
    process = run_command("compare", tmp_path / "before", tmp_path / "after")
    assert process.returncode == is_slower, process.stderr
    assert ("| slower |" in process.stdout) == is_slower
