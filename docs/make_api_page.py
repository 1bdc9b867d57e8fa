"""Write docs/api.md from the docstrings. A test fails when the page is out of date."""

import functools
import inspect
import re
from pathlib import Path

import concap_scale as cs

PAGE = Path(__file__).with_name("api.md")
PRINTING = (
    "to_dict",
    "tables",
    "table",
    "tabulate_runs",
    "table_of",
    "summary",
    "text",
    "cells",
    "columns",
    "class_name",
)
PRINTING += ("main_table",)
HEAD = """# Python API

`python docs/make_api_page.py` makes this page from the docstrings. `help()` has the rest of each, with every keyword
and an example. `**options` are [the flags](usage.md#options-of-run-and-entropy), with underscores. Each result
prints as a table, shows as one in a notebook, and has `to_dict()`, which its command prints with `--json`.
`to_frame()` gives [its main table](analysis.md#tables-and-figures) as a pandas DataFrame.
"""


def summary(member):
    return " ".join(inspect.getdoc(member).split("\n\n")[0].split())


def parameters(function):
    """The signature without its types."""
    listed = [
        p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"
    ]
    return str(inspect.Signature(listed))


def documented_fields(kind):
    """The names and texts of a docstring's `Attributes` section."""
    section = inspect.getdoc(kind).partition("Attributes:\n")[2].split("\n\n")[0]
    return [
        (name, " ".join(text.split())) for name, text in re.findall(r"^    (\S[^:]*): (.*(?:\n {8}.*)*)", section, re.M)
    ]


def members(kind):
    """The name and the text of each of a class's fields, properties and methods."""
    found = documented_fields(kind)
    for name, member in vars(kind).items():
        if name.startswith("_") or name in PRINTING or not member.__doc__:
            continue
        if isinstance(member, property | functools.cached_property):
            found.append((name, summary(member)))
        elif inspect.isfunction(member):
            found.append((f"{name}{parameters(member)}", summary(member)))
    return found


def section(module, *, skip=(), brief=False):
    """If it is `brief`, the members of classes are only named."""
    lines = [f"\n## `{module.__name__}`\n"]
    found = {name: getattr(module, name) for name in module.__all__ if name not in skip}
    for name, member in found.items():
        if inspect.isfunction(member):
            lines.append(f"- **`{name}`**`{parameters(member)}`: {summary(member)}")
    for name, member in found.items():
        if not inspect.isclass(member):
            continue
        lines.append(f"- **`{name}`**: {summary(member)}")
        if not brief:
            lines += [f"  - `{own}`: {text}" for own, text in members(member)]
        elif members(member):
            lines.append("  It has " + ", ".join(f"`{own}`" for own, _ in members(member)) + ".")
    return "\n".join(lines) + "\n"


def page():
    return HEAD + section(cs) + section(cs.analysis, skip=cs.__all__, brief=True)


if __name__ == "__main__":
    PAGE.write_text(page())
