"""python -m bench [PART...]: measure, write bench/results/PART.json, and draw the plots from those files."""

import argparse
import importlib
import inspect
import os
import sys

from bench import harness

FIRST = ["kernels", "whole", "sizes"]  # later parts read the runs that these leave
PARTS = FIRST + sorted(
    file.stem
    for file in harness.BENCH.glob("[a-z]*.py")
    if file.stem not in FIRST and "\ndef measure(" in file.read_text()
)
# Holds Numba, OpenBLAS, NumPy, torch, oneDNN and MKL to AVX2. Each reads its setting when it is imported.
ONLY_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}, or plots; all by default")
    parser.add_argument("--model", help="for 1 x 28 x 28 inputs in [-1, 1]; by default a 2CONV is trained")
    parser.add_argument("--weights")
    parser.add_argument("--avx2", action="store_true", help="use nothing newer than AVX2, and write PART-avx2.json")
    options = parser.parse_args()
    if options.avx2 and not ONLY_AVX2.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | ONLY_AVX2)
    if unknown := set(options.parts) - {*PARTS, "plots"}:
        parser.error(f"there is no part {unknown.pop()}")

    def network():
        from bench import networks

        return harness.Network(options.model, options.weights) if options.model else networks.trained(networks.conv)

    for part in options.parts or [*PARTS, "plots"]:
        print(f"== {part}", file=sys.stderr)
        module = importlib.import_module(f"bench.{part}")
        if part == "plots":
            module.draw()
            continue
        if reason := getattr(module, "unavailable", lambda: None)():
            print(f"skipped: {reason}", file=sys.stderr)
            continue
        takes_network = "network" in inspect.signature(module.measure).parameters
        harness.save(part + "-avx2" * options.avx2, module.measure(network()) if takes_network else module.measure())


if __name__ == "__main__":
    main()
