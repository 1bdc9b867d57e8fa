"""Peak memory and processor time of reading a Parquet file, at a usual size and at ten times that.

Each file is one row group, as pandas writes it, which is the hardest case for bounded memory. The peer is pyarrow
reading the whole file.
"""

import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROWS, COLUMNS, FACTOR = 40_000, 256, 10
BLOCK_ROWS = 4096


def unavailable():
    return None if importlib.util.find_spec("pyarrow") else "pyarrow is not installed"


def write(path, n_rows):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    columns = {f"x{c}": rng.random(n_rows, np.float32) for c in range(COLUMNS)}
    pq.write_table(pa.table(columns | {"label": rng.integers(0, 10, n_rows)}), path, row_group_size=n_rows)


def read_as_a_run_does(path):
    from concap_scale.data.points import open_points

    with open_points(path) as points:
        points.scan()
        return sum(len(points.read(start, start + BLOCK_ROWS)) for start in range(0, points.shape[0], BLOCK_ROWS))


def read_whole(path):
    import pyarrow.parquet as pq

    return len(pq.read_table(path, use_threads=False))


def in_a_child(reader, path):
    return json.loads(subprocess.check_output([sys.executable, "-m", "bench.parquet", reader.__name__, path]))


def measure():
    sizes = []
    for n_rows in (ROWS, FACTOR * ROWS):
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder) / "table.parquet", n_rows)
            found = in_a_child(read_as_a_run_does, path)
            whole = in_a_child(read_whole, path)["peak_bytes"]
            sizes.append(found | {"file_bytes": path.stat().st_size, "peak_bytes_reading_whole": whole})
    small, large = sizes
    ratios = {f"{name}_ratio": large[name] / small[name] for name in ("peak_bytes", "process_seconds")}
    return {"columns": COLUMNS, "sizes": sizes} | ratios


def main(reader, path):
    for module in ("pandas", "pyarrow.parquet", "concap_scale.data.points"):  # The time of imports is left out.
        if importlib.util.find_spec(module.partition(".")[0]):
            importlib.import_module(module)
    start = time.process_time()
    n_rows = globals()[reader](path)
    seconds = time.process_time() - start
    status = Path("/proc/self/status").read_text().splitlines()
    peak = 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    print(json.dumps({"rows": n_rows, "process_seconds": seconds, "peak_bytes": peak}))


if __name__ == "__main__":
    main(*sys.argv[1:])
