"""`concap doctor`: what this node can run."""

import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from concap_scale.cli.flags import Json
from concap_scale.cli.output import print_json
from concap_scale.tables import human_bytes

if TYPE_CHECKING:
    from concap_scale.doctor import Diagnosis


def doctor(json: Json = False) -> None:
    """Show this node's devices and versions, test its kernels, and say what to install. Exit status 1 on a problem."""
    from concap_scale.doctor import diagnose

    found = diagnose()
    if json:
        print_json(asdict(found))
    else:
        _print_diagnosis(found)
    if found.problems:
        raise typer.Exit(1)


def _print_diagnosis(found: "Diagnosis") -> None:
    # A NUL stands for the space before each version, so that no line breaks there.
    versions = ", ".join(f"{name}\0{version}" for name, version in found.versions.items())
    print(textwrap.fill(versions, 100, break_on_hyphens=False).replace("\0", " "))
    print(f"\nCPU: {found.cores} core(s), {human_bytes(found.memory)} of memory to use")
    if found.driver:
        print(f"NVIDIA driver {found.driver}, for CUDA up to {found.driver_cuda}")
    for gpu in found.gpus:
        facts = [gpu.name, gpu.memory and human_bytes(gpu.memory), gpu.capability and "sm_{}{}".format(*gpu.capability)]
        print(f"GPU {gpu.id}: {', '.join(str(fact) for fact in facts if fact) or 'present'}")
    if not found.gpus:
        print("No GPU is visible.")
    for report in found.workers:
        route = report.route or "cannot work"
        print(f"\n{route}" if report.device == "cpu" else f"\nWorker {report.worker}: {route}")
        for check in report.checks:
            print(f"  {'ok' if check.passed else 'FAILED':<7}{check.name:<15}{check.detail}")
    print("\n" + ("\n".join(found.problems) or "No problems found."))
    if found.install:
        print("\nTo use the GPUs:" if found.gpus else "\nTo use this environment on a node with GPUs:")
        print("\n".join(f"  {command}" for command in found.install))
