"""The H100 compiler's plan for each accelerator case that is a single call."""

from collections.abc import Iterator

from benchmarks.harness.cases import select_cases
from benchmarks.harness.h100_plan import PLAN_COLUMNS, generate_plan_rows
from benchmarks.harness.sections import Config, Row, import_sections

IS_SLOW = True
DEVICE_NAME, MAKE_TARGET = "H100 compiler plan", "bench-plan"
KEY_FIELDS, COLUMNS = ("group", "case"), PLAN_COLUMNS


def generate_rows(config: Config) -> Iterator[Row]:
    for section in import_sections(["accelerator"], ["*"]).values():
        cases = (case for case in section.generate_cases(config) if not case.is_step)
        yield from generate_plan_rows(select_cases(cases, config))
