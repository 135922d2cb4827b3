"""The code in the README, the docs, the docstrings and the examples runs."""

import doctest
import importlib.util
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

import hmlp

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXTRAS = ["dask", "jax", "matplotlib", "networkx", "PIL", "sklearn", "torch"]
NEEDS = {"hmlp.distributed": "dask", "hmlp.estimators": "sklearn", "hmlp.jax": "jax", "hmlp.torch": "torch"}
ABSENT = [name for name in EXTRAS if importlib.util.find_spec(name) is None]
MODULES = [
    module.name for module in pkgutil.walk_packages(hmlp.__path__, "hmlp.") if NEEDS.get(module.name) not in ABSENT
]


def run_script(path):
    try:
        runpy.run_path(str(path), run_name="__main__")
    except ImportError as error:
        if (name := getattr(error.__cause__ or error, "name", None)) in ABSENT:
            pytest.skip(f"needs {name}")
        raise


def by_name(paths):
    return [pytest.param(path, id=path.name) for path in paths]


@pytest.mark.parametrize("page", by_name(page for page in PAGES if "```python\n" in page.read_text("utf-8")))
def test_code_in_page(page, tmp_path, monkeypatch):
    """A block that needs a GPU or a cluster is marked ```python notest."""
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    script.write_text("\n".join(blocks), "utf-8")
    run_script(script)


def test_links_between_pages():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([\w./-]+)[#)]", page.read_text("utf-8"))
    ]
    assert [link for page, link in links if not (page.parent / link).exists()] == []
    assert {page.name for page in PAGES[1:]} <= {Path(link).name for page, link in links if page == PAGES[0]}


def test_docstrings():
    modules = [hmlp, *map(importlib.import_module, MODULES)]
    results = [doctest.testmod(module, optionflags=doctest.ELLIPSIS) for module in modules]
    assert sum(result.failed for result in results) == 0
    written = sum(Path(module.__file__).read_text("utf-8").count(">>> ") for module in modules)
    assert sum(result.attempted for result in results) == written


@pytest.mark.parametrize("example", by_name(sorted(ROOT.glob("examples/*.py"))))
def test_example(example, tmp_path, monkeypatch, capsys):
    """Each checks its own answer."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    run_script(example)
    assert capsys.readouterr().out
