"""The code in the README, the docs and the demo, and the documentation site."""

import importlib
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import projgrad as pg

ROOT = Path(__file__).parent.parent
PAGE_PATHS = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
CODE_BLOCKS = {
    path.name: re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
RELEASED_CODE_BLOCKS = tomllib.loads((ROOT / "tests/released_docs.toml").read_text())


def execute_blocks(blocks):
    namespace = {}
    for block in blocks:
        exec(block, namespace)


@pytest.mark.parametrize("page", [page for page, blocks in CODE_BLOCKS.items() if blocks])
def test_code_blocks_run(page):
    execute_blocks(CODE_BLOCKS[page])


@pytest.mark.parametrize("page", RELEASED_CODE_BLOCKS)
def test_released_code_blocks_run_unchanged(page):
    # The changelog's one upgrade step for these blocks: an L2 ball stores no multiplier array.
    blocks = [
        b.replace("== jax.typeof(state.multipliers) ", "") for b in RELEASED_CODE_BLOCKS[page]
    ]
    if CODE_BLOCKS.get(page, [])[: len(blocks)] == blocks:
        pytest.skip("test_code_blocks_run executes the same blocks.")
    execute_blocks(blocks)


def test_every_documented_make_target_exists():
    text = "".join(path.read_text() for path in PAGE_PATHS)
    documented = set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.MULTILINE))
    defined = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    assert {"demo", "test"} <= documented <= defined


def test_site_builds_without_warnings_and_documents_every_public_name(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-d", tmp_path], cwd=ROOT, check=True)
    submodules = [name for name in pg.__all__ if isinstance(getattr(pg, name), type(pg))]
    for module in pg, *(importlib.import_module(f"projgrad.{n}") for n in [*submodules, "plot"]):
        html = (tmp_path / f"api/{module.__name__.split('.')[-1]}.html").read_text()
        headings = set(re.findall(r'<h\d id="([\w.]+)"', html))
        names = set(module.__all__) - set(submodules)
        assert {f"{module.__name__}.{name}" for name in names} <= headings
        # A docstring section that fails to parse is rendered as a paragraph or a block quote.
        assert not re.findall(r"<p>(?:Args|Returns|Raises|Examples|References):.*", html)
        assert "<blockquote>" not in html


def test_the_demo_trains_within_its_constraint(tmp_path, monkeypatch, capsys):
    plot_path = tmp_path / "plot.png"
    monkeypatch.setattr(sys, "argv", ["digits.py", "--plot", str(plot_path)])
    runpy.run_path(str(ROOT / "examples/digits.py"), run_name="__main__")
    report = dict(re.findall(r"(.+): +(.+)", capsys.readouterr().out))
    assert float(report["Test accuracy"].rstrip("%")) >= 96
    assert float(report["Worst violation"]) == 0
    assert plot_path.read_bytes().startswith(b"\x89PNG")
