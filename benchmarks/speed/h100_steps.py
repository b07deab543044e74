"""The H100 compiler's plan for one constrained Adam step, relative to bare Adam."""

from collections.abc import Iterator

from benchmarks.accelerator import adam_steps
from benchmarks.harness.cases import select_cases
from benchmarks.harness.h100_plan import PLAN_COLUMNS, generate_plan_rows
from benchmarks.harness.sections import Config, Row

IS_SLOW = True
DEVICE_NAME, MAKE_TARGET = "H100 compiler plan", "bench-plan"
KEY_FIELDS, COLUMNS = ("group", "case"), PLAN_COLUMNS

# ResNet-18's kernels after the first, each reshaped to (fan_in, fan_out).
RESNET_SHAPES = [(576, 64)] * 4 + [(512, 1000)]
for width in 128, 256, 512:
    RESNET_SHAPES += [(width // 2, width), (9 * width // 2, width), *[(9 * width, width)] * 3]


def generate_rows(config: Config) -> Iterator[Row]:
    resnet_shapes = RESNET_SHAPES[:2] if config.is_small else RESNET_SHAPES
    cases = (
        *adam_steps.generate_cases(config),
        *adam_steps.generate_step_cases("ResNet-18", resnet_shapes),
    )
    return generate_plan_rows(select_cases(cases, config))
