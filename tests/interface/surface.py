"""Describes the public surface: signatures, attributes, flags, JSON keys and exit statuses.

`release.json` is what `python -m tests.interface.surface` printed under release 0.1.0 (commit 9b137be).
"""

import contextlib
import dataclasses
import inspect
import io
import json
import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import typer

import concap_scale as cs
from concap_scale import analysis, cli, weightspace
from concap_scale.analysis import plots
from concap_scale.kernels import cuda

FROZEN = Path(__file__).parents[2] / "storage" / "format-1"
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
    "weightspace thresholds --machine parity",
]
PLOTS = ["mds_map", "divergence_matrix", "sweep_curves", "training_curves", "pattern_entropies", "save_figure"]


def parameters(function):
    """Each named parameter, in order, with whether it can be given by position and whether it is required."""
    return [
        [p.name, p.kind != p.KEYWORD_ONLY, p.default is p.empty]
        for p in inspect.signature(function).parameters.values()
        if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]


def calls():
    found = {f"plots.{name}": getattr(plots, name) for name in PLOTS}
    for module in (cs, analysis, weightspace, cuda):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for name, owner in list(found.items()):
        if inspect.isclass(owner):
            members = inspect.getmembers(owner, inspect.isfunction)
            found |= {f"{name}.{key}": member for key, member in members if key == "__init__" or key[0] != "_"}
    return found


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
    named = calls()
    with contextlib.chdir(shutil.copytree(FROZEN, folder / "copy")):
        outcomes = {line: outcome(line) for line in COMMAND_LINES}
        result = cs.open_run("finished").result
    returned = {"spectrum": result.spectrum, "renyi": result.renyi(2), "per_class": result.per_class[0]}
    classes = {name: owner for name, owner in named.items() if inspect.isclass(owner)}
    classes |= {f"Result.{name}": type(value) for name, value in returned.items()}
    return {
        "parameters": {name: parameters(call) for name, call in named.items() if inspect.isfunction(call)},
        "attributes": {name: attributes(owner) for name, owner in classes.items()},
        "flags": flags(typer.main.get_command(cli.app)),
        "outcomes": outcomes,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part, entries in (described := describe(Path(scratch))).items():
            lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
            described[part] = f' "{part}": {{\n{lines}\n }}'
    sys.stdout.write("{\n" + ",\n".join(described.values()) + "\n}\n")
