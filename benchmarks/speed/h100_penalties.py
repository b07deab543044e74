"""The H100 compiler's plan for an Adam step with a penalty, and with the matching set."""

from collections.abc import Iterator

from benchmarks.harness.h100_plan import compute_plan
from benchmarks.harness.sections import Config, Row, at_most
from benchmarks.speed._penalty_cases import CASES, make_step

IS_SLOW = True
DEVICE_NAME, MAKE_TARGET = "H100 compiler plan", "bench-plan"
COLUMNS = {
    "Penalty / set": "{case}",
    "Relative bytes": "{bytes_ratio:ratio}",
    "Kernels": "{kernel_count} / {set_kernel_count}",
    "Dynamic loops": "{dynamic_loop_count} / {set_dynamic_loop_count}",
    "Static loop iterations": "{static_iteration_count} / {set_static_iteration_count}",
    "Decompositions": "{decomposition_count} / {set_decomposition_count}",
}


def generate_rows(config: Config) -> Iterator[Row]:
    for name in filter(config.is_selected, CASES):
        *rules, shape = CASES[name]
        plan, set_plan = (
            compute_plan(step_fn, carry, gradients[0], donate_argnums=0)
            for step_fn, carry, gradients in (make_step(rule, shape) for rule in rules)
        )
        yield {
            "case": name,
            "bytes_ratio": plan.bytes_accessed / set_plan.bytes_accessed,
            **plan._asdict(),
            **{f"set_{field}": value for field, value in set_plan._asdict().items()},
            "targets": {"bytes_ratio": at_most(1)},
        }
