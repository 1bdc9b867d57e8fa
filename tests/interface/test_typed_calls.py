"""The public calls are typed, documented and lazy, and their examples run."""

import doctest
import inspect
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import concap_scale as cs
from concap_scale.data.contents import Selection
from concap_scale.data.preprocessing import Preprocessing
from concap_scale.options import INPUT_KINDS, CapacityOptions, EntropyOptions, declared_in
from concap_scale.settings import Inputs, Request, Resources

ROOT = Path(__file__).parents[2]
PUBLIC = {name: getattr(module, name) for module in (cs, cs.analysis) for name in module.__all__}
CALLS = {name: call for name, call in PUBLIC.items() if inspect.isfunction(call) or call is cs.Tracker}
# The README's calls take no type from another library, and reading those libraries would take mypy a minute.
MYPY_SETTINGS = """
[mypy]
follow_imports = silent
no_site_packages = True
ignore_missing_imports = True
cache_dir = /dev/null
"""


@pytest.mark.parametrize("name", CALLS)
def test_a_docstring_has_every_argument_and_an_example_that_runs(name, tmp_path, monkeypatch):
    call = CALLS[name]
    text = call.__doc__ + (call.__init__.__doc__ if inspect.isclass(call) else "")
    assert [p for p in inspect.signature(call).parameters if p != "options" and not re.search(f"{p}[:`]", text)] == []
    monkeypatch.chdir(tmp_path)
    outcome = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(call.__doc__, {}, name, None, 0))
    assert (outcome.failed, outcome.attempted > 0) == (0, True)


def test_every_setting_is_a_keyword_and_its_help_gives_its_default():
    settings = {f.name for kind in (Inputs, Request, Resources) for f in fields(kind)}
    named = {*INPUT_KINDS, "data", "is_scale_given"}
    assert set(declared_in(CapacityOptions, EntropyOptions)) == settings - named
    assert (Inputs().selection, Inputs().preprocessing) == (Selection(), Preprocessing())
    assert f"tol: Half-width of the 95% numerical interval. Default: {Request().tol}." in cs.capacity.__doc__


def test_mypy_accepts_the_readme_and_rejects_mistakes(tmp_path):
    examples = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    script = f"import numpy\nmodel, points = object(), numpy.zeros(3)\n{examples}"
    mistakes = ["cs.capacity(model, points, tolerance=0.1)", "cs.resume('run', solver='fast')", "cs.capacty"]
    (tmp_path / "script.py").write_text(script + "\n".join(mistakes))
    (tmp_path / "mypy.ini").write_text(MYPY_SETTINGS)
    command = [sys.executable, "-m", "mypy", "--config-file", tmp_path / "mypy.ini", tmp_path / "script.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    first = script.count("\n") + 1
    assert "cs.capacity(" in examples
    assert [int(line) for line in re.findall(r":(\d+): error", report)] == [first, first + 1, first + 2], report
    assert 'keyword argument "tolerance"' in report


def test_the_analyses_are_reached_from_the_package_and_imported_on_first_use():
    script = """
import sys, concap_scale as cs
assert "numpy" not in sys.modules
assert cs.analysis.compare and not {"matplotlib", "torch"} & set(sys.modules)
assert cs.analysis.plots.mds_map and "matplotlib" in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
