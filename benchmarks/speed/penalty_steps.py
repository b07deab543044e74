"""An Adam step with a penalty, against one with the matching set."""

from collections.abc import Iterator

from benchmarks.harness.sections import Config, Row, at_most
from benchmarks.harness.timing import StepRunner, format_shape, time_steps
from benchmarks.speed._penalty_cases import CASES, make_step

COLUMNS = {
    "Penalty / set": "{case}",
    "Shape": "{shape}",
    "Step": "{seconds:duration} / {set_seconds:duration}",
    "Ratio": "{ratio:ratio}",
    "Compile (s)": "{compile_seconds:.1f} / {set_compile_seconds:.1f}",
}


def generate_rows(config: Config) -> Iterator[Row]:
    for name in filter(config.is_selected, CASES):
        *rules, shape = CASES[name]
        runners = [StepRunner(*make_step(rule, shape)) for rule in rules]
        seconds, set_seconds = time_steps(*runners)
        yield {
            "case": name,
            "shape": format_shape(shape),
            "seconds": seconds,
            "set_seconds": set_seconds,
            "ratio": seconds / set_seconds,
            "compile_seconds": runners[0].compile_seconds,
            "set_compile_seconds": runners[1].compile_seconds,
            "targets": {"ratio": at_most(1)},
        }
