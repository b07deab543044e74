"""The H100 compiler's plan for a function, obtained on a machine with no GPU.

It needs the `plan` extra and `JAX_PLATFORMS=cpu`. Nothing is executed, so a plan is a proxy for
time and not a measurement.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from benchmarks.harness.cases import Case
from benchmarks.harness.sections import Row
from benchmarks.harness.timing import time_compile

PLAN_COLUMNS = {
    "Workload": "{group}",
    "Method": "{case}",
    "Relative bytes": "{bytes_ratio:ratio}",
    "Kernels": "{kernel_count:,}",
    "Dynamic loops": "{dynamic_loop_count}",
    "Static loop iterations": "{static_iteration_count:,}",
    "Branches": "{branch_count}",
    "Decompositions": "{decomposition_count}",
    "Scratch (MiB)": "{scratch_mib:,.0f}",
    "Compile (s)": "{compile_seconds:.0f}",
}

# The fields of XLA's GpuDeviceInfoProto for an H100 SXM with 80 GB.
_H100_DEVICE_INFO = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 85 * 10**9,
    "memory_bandwidth": 3350 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_core_limit": 2048,
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
_KERNEL_OPCODES = ("fusion", "custom-call", "copy", "sort", "cholesky", "triangular-solve", "fft")


class Plan(NamedTuple):
    """Totals over a program. A loop body counts once, and a conditional as its cheapest branch."""

    kernel_count: int = 0
    bytes_accessed: int = 0
    """The total size of each kernel's operands and results."""
    dynamic_loop_count: int = 0
    """Loops with a data-dependent iteration count, each iteration of which waits for the host."""
    static_iteration_count: int = 0
    """The total iteration count of the other loops."""
    branch_count: int = 0
    decomposition_count: int = 0
    """cuSOLVER calls in all branches."""
    scratch_bytes: int = 0
    compile_seconds: float = 0.0


class _Instruction(NamedTuple):
    size: int
    opcode: str
    operands: set[str]
    attributes: str


@functools.cache
def _get_h100_sharding() -> jax.NamedSharding:
    device_info = " ".join(f"{field}: {value}" for field, value in _H100_DEVICE_INFO.items())
    target_config = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"gpu_device_info {{ {device_info} }} "
        "runtime_version { major: 13 } dnn_version_info { major: 9 minor: 12 }"
    )
    topology = topologies.get_topology_desc(
        platform="cuda", topology="1x1x1", target_config=target_config
    )
    return jax.NamedSharding(jax.sharding.Mesh(topology.devices, ("device",)), jax.P())


def _compute_size(hlo_type: str) -> int:
    """Return the bytes of a type such as `(f32[8,4]{1,0}, pred[8]{0})`."""
    size = 0
    for dtype, dimensions in re.findall(r"(\w+)\[([\d,]*)\]", hlo_type):
        bits = re.search(r"\d+", dtype)
        element_count = math.prod(map(int, re.findall(r"\d+", dimensions)))
        size += element_count * (int(bits[0]) if bits else 8) // 8
    return size


def _parse_computations(hlo_text: str) -> dict[str, dict[str, _Instruction]]:
    """Map each computation's name, or "ENTRY", to its instructions by name."""
    computations, instructions = {}, {}
    for line in hlo_text.splitlines():
        if header := re.match(r"(ENTRY|%[\w.-]+) .*\{$", line):
            instructions = computations[header[1]] = {}
        elif match := re.match(r" +(?:ROOT )?(%[\w.-]+) = (.+?) ([a-z][\w-]*)\(([^)]*)\)", line):
            name, hlo_type, opcode, operands = match.groups()
            instructions[name] = _Instruction(
                _compute_size(hlo_type),
                opcode,
                set(re.findall(r"%[\w.-]+", operands)),
                line[match.end() :],
            )
    return computations


def _count_operations(computations: dict[str, dict[str, _Instruction]], name: str) -> Counter:
    """Return the counts of `Plan` for the computation `name` and those that it calls."""
    counts, instructions = Counter(), computations[name]
    for size, opcode, operands, attributes in instructions.values():
        if opcode in _KERNEL_OPCODES:
            operand_size = sum(instructions[operand].size for operand in operands)
            counts.update(kernel_count=1, bytes_accessed=size + operand_size)
        elif opcode in ("while", "conditional", "call", "async-start"):
            references = re.findall(r"(?<!condition=)%[\w.-]+", attributes)
            callee_counts = [
                _count_operations(computations, callee)
                for callee in references
                if callee in computations
            ]
            counts += min(callee_counts, key=lambda callee: callee["bytes_accessed"])
            counts["branch_count"] += opcode == "conditional"
            if iterations := re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes):
                counts["static_iteration_count"] += int(iterations[1])
            elif opcode == "while":
                counts["dynamic_loop_count"] += 1
    return counts


def compute_plan(function: Callable, *arguments: Any, **jit_options: Any) -> Plan:
    """Compile `function` for an H100. `arguments` are pytrees of arrays or `ShapeDtypeStruct`s."""
    sharding = _get_h100_sharding()
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    executable, compile_seconds = time_compile(function, *arguments, **jit_options)
    hlo_text = executable.as_text()
    call_targets = re.findall(r'custom_call_target="([^"]*)"', hlo_text)
    return Plan(
        **_count_operations(_parse_computations(hlo_text), "ENTRY"),
        decomposition_count=sum("solver" in target for target in call_targets),
        scratch_bytes=executable.memory_analysis().temp_size_in_bytes,
        compile_seconds=compile_seconds,
    )


def generate_plan_rows(cases: Iterable[Case]) -> Iterator[Row]:
    """Yield the fields of `PLAN_COLUMNS`, with bytes relative to each group's first case."""
    baseline_plans = {}
    for case in cases:
        arguments = case.get_abstract_arguments()
        plan = compute_plan(case.function, *arguments, donate_argnums=case.donate_argnums)
        baseline = baseline_plans.setdefault(case.group, plan)
        yield {
            "group": case.group,
            "case": case.name,
            **plan._asdict(),
            "bytes_ratio": plan.bytes_accessed / baseline.bytes_accessed,
            "scratch_mib": plan.scratch_bytes / 2**20,
        }
