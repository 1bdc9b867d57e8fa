"""Describes the public surface: signatures, attributes, flags, JSON keys and exit statuses.

The file in `released/` is what this script printed for the last release. It holds only what its manual shows:

    git archive COMMIT concap_scale README.md docs | tar -x -C FOLDER
    PYTHONPATH=FOLDER:. python -P tests/interface/surface.py FOLDER > tests/interface/released/COMMIT.json
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import shutil
import sys
import tempfile
import typing
import warnings
from pathlib import Path
from unittest import mock

import typer

import concap_scale as cs
from concap_scale import cli
from tests.frozen import frozen_folder

FROZEN = frozen_folder("format-1")
MODEL = "--model inputs/model.py:build --data inputs/points.npy"
COMMAND_LINES = [
    f"run {MODEL} --targets inputs/targets.npy --limit 48 --out a",
    f"run {MODEL} --limit 48 --no-keep-concepts --out b",
    f"plan {MODEL} --device cuda --workers 2",
    f"submit {MODEL} --out queued --dry-run",
    "entropy --labels finished/labels --solver lanczos --max-passes 1",
    "entropy --matrix absent.npy",
    "resume a",
    "status a",
    "verify a",
    "compare a b --group x --group x",
    "sweep a --sizes 24 --repeats 2",
    "patterns a",
    "examples a",
    "weightspace thresholds --machine parity",
]
PACKAGES = ("concap_scale", "concap_scale.analysis")
# The manual also names these, in other modules.
DOCUMENTED = {
    "concap_scale.analysis.plots": [
        "against_scatter",
        "layer_profile",
        "mds_map",
        "divergence_matrix",
        "sweep_curves",
        "training_curves",
        "pattern_entropies",
        "save_figure",
    ],
    "concap_scale.weightspace": [
        "Machine",
        "thresholds",
        "storage",
        "spectrum",
        "learning",
        "large_k_laws",
        "experiment",
    ],
    "concap_scale.weightspace.plots": ["paper_figure"],
}


def parameters(function):
    """Each named parameter, in order, with whether it can be given by position and whether it is required."""
    return [
        [p.name, p.kind != p.KEYWORD_ONLY, p.default is p.empty]
        for p in inspect.signature(function).parameters.values()
        if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]


def keywords(function):
    """The keys of `**options: Unpack[SomeTypedDict]`."""
    options = inspect.signature(function).parameters.get("options")
    unpacked = typing.get_args(options.annotation) if options else ()
    return sorted(unpacked[0].__annotations__) if unpacked and typing.is_typeddict(unpacked[0]) else []


def exported():
    """The public names, by the module that they are imported from."""
    return {package: list(importlib.import_module(package).__all__) for package in PACKAGES} | DOCUMENTED


def calls(names):
    found = {}
    for module, listed in names.items():
        found |= {f"{module}.{name}": getattr(importlib.import_module(module), name) for name in listed}
    for name, owner in list(found.items()):
        if is_our_class(owner):
            members = inspect.getmembers(owner, is_function)
            found |= {f"{name}.{key}": member for key, member in members if key == "__init__" or key[0] != "_"}
    return found


def is_function(value):
    """Class methods and cached functions count too."""
    return not inspect.isclass(value) and inspect.isfunction(inspect.unwrap(getattr(value, "__func__", value)))


def is_our_class(value):
    return inspect.isclass(value) and value.__module__.startswith("concap")


def attributes(owner):
    fields = [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
    return sorted(
        {
            *fields,
            *(
                name
                for base in owner.__mro__
                if base.__module__.startswith("concap")
                for name in vars(base)
                if name[0] != "_"
            ),
        }
    )


def flags(command, path="concap"):
    found = {path: sorted(name for p in command.params for name in (*p.opts, *p.secondary_opts))}
    for name, inner in getattr(command, "commands", {}).items():
        found |= flags(inner, f"{path} {name}")
    return found


def keys(value, path=""):
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in {f"{path}.{key}", *keys(item, f"{path}.{key}")}}
    return {found for item in value for found in keys(item, path)} if isinstance(value, list) else set()


def outcome(line):
    """The exit status of a command, and every key of its JSON."""
    with (
        mock.patch("sys.argv", ["concap", *line.split(), "--json"]),
        mock.patch("signal.signal"),
        warnings.catch_warnings(),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            cli.main()
        except SystemExit as stop:
            return [stop.code, sorted(keys(json.loads(printed.getvalue() or "{}")))]


def describe(folder):
    names, commands = exported(), flags(typer.main.get_command(cli.app))
    named = calls(names)
    functions = {name: call for name, call in named.items() if is_function(call)}
    with contextlib.chdir(shutil.copytree(FROZEN, folder / "copy")):
        outcomes = {line: outcome(line) for line in COMMAND_LINES if f"concap {line.split()[0]}" in commands}
        result = cs.open_run("finished").result
    returned = {"spectrum": result.spectrum, "renyi": result.renyi(2), "per_class": result.per_class[0]}
    classes = {name: owner for name, owner in named.items() if is_our_class(owner)}
    classes |= {f"Result.{name}": type(value) for name, value in returned.items()}
    return {
        "names": names,
        "parameters": {name: parameters(call) for name, call in functions.items()},
        "keywords": {name: keywords(call) for name, call in functions.items() if keywords(call)},
        "attributes": {name: attributes(owner) for name, owner in classes.items()},
        "flags": commands,
        "outcomes": outcomes,
    }


def shown_in(manual, described):
    """Leave out the names that the manual never mentions, and the constructors that it never calls."""
    words = set(re.findall(r"\w+", manual)) | {name for names in DOCUMENTED.values() for name in names}

    def is_shown(path):
        owner, name = path.split(".")[-2:]
        return f"{owner}(" in manual if name == "__init__" else name in words and (owner in words or owner == "plots")

    kept = {
        part: {name: found for name, found in described[part].items() if is_shown(name)}
        for part in ("parameters", "keywords", "attributes")
    }
    for part, owners in (("names", described["names"]), ("attributes", kept["attributes"])):
        kept[part] = {owner: [name for name in names if name in words] for owner, names in owners.items()}
    return described | kept


if __name__ == "__main__":
    pages = [page for page in Path(sys.argv[1]).rglob("*.md") if page.name != "development.md"]
    manual = "\n".join(page.read_text() for page in pages)
    with tempfile.TemporaryDirectory() as scratch:
        for part, entries in (described := shown_in(manual, describe(Path(scratch)))).items():
            lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
            described[part] = f' "{part}": {{\n{lines}\n }}'
    sys.stdout.write("{\n" + ",\n".join(described.values()) + "\n}\n")
