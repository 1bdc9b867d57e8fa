"""The manual's recipe for several hosts, as it is written, on loopback and with `dask worker`."""

import contextlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
import torch
from distributed import Security

import concap_scale as cs
from tests.cluster.support import NETWORK, assert_on_loopback, listeners, wait_for

PAGE = Path(__file__).parents[2] / "docs" / "clusters.md"

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")


def read_recipe(shared):
    """The script that makes the keys, and the lines that use them."""
    section = PAGE.read_text().split("## A cluster of your own")[1].replace("/shared", str(shared))
    keys, commands = re.findall(r"```\n(.*?)```", section, re.DOTALL)[:2]
    return keys, commands.replace("dask cuda worker", "dask worker").splitlines()


def start(shared, line):
    export = read_recipe(shared)[1][0]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return psutil.Popen(["bash", "-ec", f"{export}\nexec {line}"], cwd=shared, env=os.environ | {"PATH": path})


def stop(process):
    for member in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module")
def servers(shared):
    keys, (_, scheduler, worker, _) = read_recipe(shared)
    subprocess.run(["bash", "-ec", keys], check=True)
    with contextlib.ExitStack() as stack:
        servers = [start(shared, f"{scheduler} --host 127.0.0.1 --port 0"), start(shared, f"{worker} --host 127.0.0.1")]
        for server in servers:
            stack.callback(stop, server)
        wait_for(lambda: (shared / "dask.json").exists() and (shared / "dask.json").read_text().endswith("}"))
        yield servers


def test_the_recipe_gives_the_run_of_one_process(shared, servers):
    (shared / "net.py").write_text(NETWORK)
    network = runpy.run_path(str(shared / "net.py"))["build"]()
    torch.save(network.state_dict(), shared / "net.pt")
    np.save(shared / "x.npy", np.random.default_rng(0).normal(size=(64, 6)).astype(np.float32))
    assert start(shared, read_recipe(shared)[1][-1]).wait(300) == 0
    alone = cs.capacity(network, shared / "x.npy", device="cpu", workers=1)
    assert cs.open_run(shared / "run.zarr").result.bits == pytest.approx(alone.bits, abs=1e-6)
    assert_on_loopback(listeners(*servers), at_least=3)


def test_a_client_without_the_keys_is_told_what_it_needs(shared, servers, tmp_path):
    address = json.loads((shared / "dask.json").read_text())["address"]
    plain, theirs, other = address.replace("tls:", "tcp:"), str(shared / "keys" / "cert.pem"), Security.temporary()
    own = {"tls.client.cert": other.tls_client_cert, "tls.client.key": other.tls_client_key}
    np.save(tmp_path / "labels.npy", [[0, 1, 1], [1, 1, 0]])
    for scheduler, settings, message in [
        (shared / "dask.json", {}, "needs TLS keys, and this process has none"),
        (address, own | {"tls.ca-file": other.tls_ca_file}, "was refused"),
        (address, own | {"tls.ca-file": theirs}, "was refused"),
        (address, own | {"tls.ca-file": str(tmp_path / "missing.pem")}, "cannot be read"),
        (plain, {}, "begins with tls://"),
        (plain, {"require-encryption": True}, "begins with tls://"),
    ]:
        with (
            dask.config.set({f"distributed.comm.{name}": value for name, value in settings.items()}),
            pytest.raises(cs.InputError, match=f"{message}.*Set DASK_CONFIG"),
        ):
            cs.entropy(labels=tmp_path / "labels.npy", out=tmp_path / "run", scheduler=scheduler)
    assert not (tmp_path / "run").exists()
