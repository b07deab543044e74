"""The installed package: its version, its dependencies and its import graph."""

import ast
import graphlib
import importlib.util
import os
import re
import subprocess
import sys
import tomllib
import zipfile

import pytest

import projgrad as pg
from tests.test_docs import CODE_BLOCKS, ROOT

IMPORT_CHECK = "import sys, projgrad; assert not {'flax', 'matplotlib'} & set(sys.modules)"
SOURCE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.glob("projgrad/**/*.py"))
}
SHARED_LAYERS = ["_core", "_kernels"]
LAYER_ORDERS = [
    [*SHARED_LAYERS, "sets", "penalties", "constraints", "testing", "plot"],
    [
        *SHARED_LAYERS,
        "protocols",
        "noise",
        "solvers",
        "oracles",
        "direct",
        "policy",
        "testing",
        "plot",
    ],
]
"""A subpackage may import only those that precede it in one of these lists."""


def run_python(*arguments, executable=sys.executable, cwd=ROOT):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    subprocess.run([executable, *arguments], cwd=cwd, env=environment, check=True)


def find_imports(module):
    """Return the package's modules that `module` imports, in any scope or conditional block."""
    path, imports = SOURCE_PATHS[module], set()
    package = ".".join(path.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{parent}.{alias.name}" for alias in node.names)
            imports |= {name if name in SOURCE_PATHS else parent for name in names}
    return imports & SOURCE_PATHS.keys()


def get_layer(module):
    return module.removeprefix("projgrad.").split(".")[0]


def test_version_is_the_one_that_the_build_reads():
    assert re.fullmatch(r"\d+\.\d+\.\d+", pg.__version__)
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    source = (ROOT / config["tool"]["hatch"]["version"]["path"]).read_text()
    assert f'__version__ = "{pg.__version__}"' in source


def test_import_graph_has_no_cycle():
    graph = {module: find_imports(module) for module in SOURCE_PATHS}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(SOURCE_PATHS)


def test_subpackages_import_only_lower_layers():
    allowed = {
        (layer, dependency)
        for order in LAYER_ORDERS
        for index, layer in enumerate(order)
        for dependency in order[: index + 1]
    }
    actual = {
        (get_layer(module), get_layer(dependency))
        for module in SOURCE_PATHS.keys() - {"projgrad"}
        for dependency in find_imports(module)
    }
    assert ("constraints", "sets") in actual
    assert actual <= allowed


def test_only_kernels_depend_on_the_platform():
    platform_names = {
        "default_backend",
        "device_kind",
        "dispatch_by_platform",
        "get_backend",
        "platform",
        "platform_dependent",
    }
    layers = {
        get_layer(module)
        for module, path in SOURCE_PATHS.items()
        for node in ast.walk(ast.parse(path.read_text()))
        if platform_names & {getattr(node, field, None) for field in ("id", "attr", "name")}
    }
    assert layers == {"_kernels"}


def test_import_loads_neither_flax_nor_matplotlib():
    run_python("-c", IMPORT_CHECK)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_minimal_install_runs_the_readme(source, tmp_path):
    package, venv = f"git+{ROOT.as_uri()}", tmp_path / "venv"
    if source == "wheel":
        run_python("-m", "uv", "build", "--wheel", "--out-dir", tmp_path)
        (package,) = tmp_path.glob(f"projgrad-{pg.__version__}-*.whl")
        with zipfile.ZipFile(package) as wheel:
            assert "projgrad/py.typed" in wheel.namelist()
    run_python("-m", "uv", "venv", "--python", sys.executable, venv)
    run_python("-m", "uv", "pip", "install", "--python", venv, package)
    program = f"{IMPORT_CHECK}\n{CODE_BLOCKS['README.md'][0]}"
    run_python("-c", program, executable=venv / "bin/python", cwd=tmp_path)
