"""The sharded example as two real processes on loopback."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

SCRIPT = Path(__file__).parents[2] / "examples/sharded.py"


def run_example(device_count, *argument_lists):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
    processes = [
        subprocess.Popen(
            [sys.executable, SCRIPT, *arguments], env=environment, stdout=subprocess.PIPE, text=True
        )
        for arguments in argument_lists
    ]
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes)
    return dict(re.findall(r"(.+): +(.+)", outputs[0]))


def test_two_processes_match_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    common_arguments = "--coordinator", address, "--processes", "2", "--save", tmp_path / "two.npz"
    report = run_example(2, (*common_arguments, "--rank", "0"), (*common_arguments, "--rank", "1"))
    run_example(1, ("--save", tmp_path / "one.npz"))
    assert (report["Devices"], report["Violation"]) == ("4", "0")
    assert float(report["Last error rate"].rstrip("%")) < 10
    with (
        np.load(tmp_path / "one.npz") as one_process,
        np.load(tmp_path / "two.npz") as two_processes,
    ):
        assert abs(one_process["output"]).sum() > 59.9
        for name in "hidden", "output":
            np.testing.assert_allclose(two_processes[name], one_process[name], atol=1e-4)
