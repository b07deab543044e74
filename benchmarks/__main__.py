"""Run benchmarks, record their results as JSON, and generate the docs' tables from that JSON."""

import argparse
import itertools
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from benchmarks.harness import compare, results, tables
from benchmarks.harness.sections import Config, Row, import_sections


def print_rows(columns: dict[str, str], rows: Iterable[Row]) -> list[Row]:
    """Print each row and its targets as soon as it is generated, and return all rows."""
    print(tables.format_header(list(columns)), flush=True)
    printed_rows = []
    for row in rows:
        line = tables.format_line(tables.format_cell(cell, row) for cell in columns.values())
        targets = row.get("targets", {}).items()
        notes = [target.describe(field, row[field]) for field, target in targets if target]
        print(line, "; ".join(notes), flush=True)
        printed_rows.append(row)
    return printed_rows


def prepare_run(options: argparse.Namespace) -> Config:
    """Select the copy of projgrad to measure, and choose the output directory."""
    import jax

    jax.config.update("jax_enable_compilation_cache", False)  # Compile times are measurements.
    if options.library:
        if not (options.library / "projgrad").is_dir():
            raise SystemExit(f"--library {options.library} has no projgrad directory.")
        sys.path.insert(0, str(options.library.resolve()))
    if not (options.rows or options.max_rows or options.small or options.library):
        options.output_directory = options.output_directory or results.RESULTS_DIRECTORY
    return Config(options.rows, options.small, options.data_directory or Path())


def run_sections(options: argparse.Namespace) -> None:
    config = prepare_run(options)
    sections = import_sections(("speed", "quality"), options.sections or ["*"])
    for name, section in sections.items():
        data_files = getattr(section, "DATA_FILES", ())
        if not options.sections and (data_files or getattr(section, "IS_SLOW", False)):
            continue
        if missing := [file for file in data_files if not (config.data_directory / file).exists()]:
            raise SystemExit(f"{name} needs {', '.join(missing)} in --data-directory.")
        provenance = results.get_provenance(options.commit, getattr(section, "DEVICE_NAME", None))
        print(f"\n{name}: {section.__doc__}\n")
        start_time = time.perf_counter()
        rows = itertools.islice(section.generate_rows(config), options.max_rows)
        rows = print_rows(section.COLUMNS, rows)
        print(f"\n{name} took {time.perf_counter() - start_time:.0f} s.")
        if rows and options.output_directory:
            key_fields = getattr(section, "KEY_FIELDS", list(rows[0])[:1])
            arguments = f'"{name} --data-directory DIR"' if data_files else name
            command = f"make {getattr(section, 'MAKE_TARGET', 'bench')} ARGS={arguments}"
            result = results.make_result(
                name, provenance, section.COLUMNS, key_fields, rows, command
            )
            results.write_result(options.output_directory, result)
    if options.output_directory == results.RESULTS_DIRECTORY:
        write_tables()


def run_accelerator_sections(options: argparse.Namespace) -> None:
    deadline = time.monotonic() + options.time_limit
    config = prepare_run(options)
    from benchmarks.harness import accelerator, cases

    provenance = results.get_provenance(options.commit)
    if provenance["device"] == "cpu" and not config.is_small:
        raise SystemExit("JAX found no accelerator. Pass --small for a dry run on the CPU.")
    section_cases = {
        name: list(cases.select_cases(section.generate_cases(config), config))[: options.max_rows]
        for name, section in import_sections(["accelerator"], options.sections or ["*"]).items()
    }
    all_cases = list(itertools.chain(*section_cases.values()))
    print(f"Compiling {len(all_cases)} cases for {provenance['device']}.", flush=True)
    compile_timeout = accelerator.COMPILE_TIME_FRACTION * options.time_limit
    compiles = accelerator.compile_cases(all_cases, compile_timeout)
    all_rows, failure_count = accelerator.measure_cases(all_cases, compiles, deadline), 0
    for name, selected_cases in section_cases.items():
        print(f"\n{name}, with {deadline - time.monotonic():.0f} s left\n")
        rows = print_rows(accelerator.COLUMNS, itertools.islice(all_rows, len(selected_cases)))
        failure_count += sum("failure" in row for row in rows)
        if rows and options.output_directory:
            command = f"python -m benchmarks accelerator {name}"
            result = results.make_result(
                name, provenance, accelerator.COLUMNS, accelerator.KEY_FIELDS, rows, command
            )
            results.write_result(options.output_directory, result)
    if options.output_directory == results.RESULTS_DIRECTORY:
        write_tables()
    if failure_count:
        raise SystemExit(f"{failure_count} of {len(all_cases)} cases failed or ran out of time.")


def write_tables() -> None:
    for path, text in tables.render_stale_pages().items():
        path.write_text(text, encoding="utf-8")


def update_docs(options: argparse.Namespace) -> None:
    if not options.check:
        write_tables()
    elif stale_pages := tables.render_stale_pages():
        paths = ", ".join(map(str, stale_pages))
        raise SystemExit(f"Tables differ from the results in {paths}. Run `make bench-tables`.")
    if options.chart:
        from benchmarks.harness.chart import save_speedup_chart

        path = tables.DOCS_DIRECTORY / "benchmarks/speedups.png"
        save_speedup_chart(path, results.read_results(results.RESULTS_DIRECTORY))


def compare_directories(options: argparse.Namespace) -> None:
    rows = list(compare.compare_times(options.before, options.after, options.threshold))
    if not rows:
        raise SystemExit(f"{options.before} and {options.after} have no timed row in common.")
    print_rows(compare.COLUMNS, (row for row in rows if options.all or row["verdict"]))
    slower_fields = [row["field"] for row in rows if row["verdict"] == "slower"]
    compile_count = sum("compile" in field for field in slower_fields)
    run_count = len(slower_fields) - compile_count
    print(f"\nOf {len(rows)} times, {run_count} run and {compile_count} compile times are slower.")
    sys.exit(1 if run_count else 0)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(required=True)

    run_options = argparse.ArgumentParser(add_help=False)
    add_option = run_options.add_argument
    add_option("sections", nargs="*", help="names or glob patterns of sections")
    add_option("--rows", default="", metavar="REGEX", help="run only rows whose labels match")
    add_option("--max-rows", type=int, help="stop each section after this many rows")
    add_option("--small", action="store_true", help="shrink long workloads, for a dry run")
    add_option("--data-directory", type=Path, help="the directory of the sections' data files")
    add_option("--library", type=Path, help="measure the projgrad package of this checkout")
    add_option("--commit", help="the commit to record; by default, the library's HEAD")
    add_option(
        "--output-directory",
        type=Path,
        help="where to write JSON; by default, benchmarks/results for a complete run of this "
        "checkout, and nowhere otherwise",
    )

    command = commands.add_parser(
        "run", parents=[run_options], help="run sections; by default, the quick ones"
    )
    command.set_defaults(function=run_sections)

    command = commands.add_parser(
        "accelerator", parents=[run_options], help="run the sections that are sized for a GPU"
    )
    command.add_argument(
        "--time-limit", type=float, default=450, help="seconds after which no case is started"
    )
    command.set_defaults(function=run_accelerator_sections)

    command = commands.add_parser("tables", help="regenerate the docs' tables from the results")
    command.add_argument("--check", action="store_true", help="only fail if a table is stale")
    command.add_argument("--chart", action="store_true", help="also redraw the speedup chart")
    command.set_defaults(function=update_docs)

    command = commands.add_parser("compare", help="compare the times of two result directories")
    command.add_argument("before", type=Path)
    command.add_argument("after", type=Path)
    command.add_argument("--threshold", type=float, default=1.3, help="the largest noise ratio")
    command.add_argument("--all", action="store_true", help="also print unchanged times")
    command.set_defaults(function=compare_directories)
    return parser


if __name__ == "__main__":
    parsed_options = make_parser().parse_args()
    parsed_options.function(parsed_options)
