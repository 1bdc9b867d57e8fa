"""python -m bench [PART...]: measure, and write bench/results/PART.json."""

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
WITHOUT_VNNI = {"NUMBA_CPU_FEATURES": "+avx2,+fma,+avx512f,+avx512bw,+avx512dq,+avx512vl,-avx512vnni"}
MASKS = {"avx2": ONLY_AVX2, "no-vnni": WITHOUT_VNNI}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all by default")
    parser.add_argument("--model", help="for 1 x 28 x 28 inputs in [-1, 1]; by default a 2CONV is trained")
    parser.add_argument("--weights")
    for mask, text in (("avx2", "use nothing newer than AVX2"), ("no-vnni", "use AVX-512 without VNNI")):
        parser.add_argument(
            f"--{mask}", dest="mask", action="store_const", const=mask, help=f"{text}: PART-{mask}.json"
        )
    options = parser.parse_args()
    if options.mask and not MASKS[options.mask].items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | MASKS[options.mask])
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")

    def network():
        from bench import networks

        return harness.Network(options.model, options.weights) if options.model else networks.trained(networks.conv)

    for part in options.parts or PARTS:
        print(f"== {part}", file=sys.stderr)
        module = importlib.import_module(f"bench.{part}")
        if reason := getattr(module, "unavailable", lambda: None)():
            print(f"skipped: {reason}", file=sys.stderr)
            continue
        takes_network = "network" in inspect.signature(module.measure).parameters
        name = f"{part}-{options.mask}" if options.mask else part
        harness.save(name, module.measure(network()) if takes_network else module.measure())


if __name__ == "__main__":
    main()
