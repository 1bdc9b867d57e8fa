"""A scheduler and two workers on three hosts, and the faults that a network brings. test_hosts.py runs this file
inside namespaces of its own, so no address here exists outside them. It prints what happened, as JSON."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np

import concap_scale as cs
from concap_scale.cluster import scheduler

ADDRESS = "tcp://192.0.2.1:8786"
NETWORK = """
mount -t tmpfs none /run
ip link set lo up
ip link add switch type bridge
ip address add 192.0.2.1/24 dev switch
ip link set switch up
for host in 2 3; do
    ip netns add host$host
    ip link add cable$host type veth peer name eth0 netns host$host
    ip link set cable$host master switch up
    ip -n host$host address add 192.0.2.$host/24 dev eth0
    ip -n host$host link set eth0 up
    ip -n host$host link set lo up
done
"""
OPTIONS = {"similarity": "implicit", "solver": "lanczos", "tol": 0.01, "device": "cpu", "memory": "8GB"}


def inputs():
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(10, 6)) + 0.5 * rng.normal(size=(1024, 10, 6))
    concepts = {"weights": weights.astype(np.float32), "bias": np.zeros((1024, 10))}
    return {"concepts": concepts, "data": rng.normal(size=(1024, 6)).astype(np.float32)}


def start(*command, on=()):
    options = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with open("dask.log", "a") as log:  # noqa: PTH123
        return subprocess.Popen([*on, sys.executable, "-m", "dask", *command, *options], stdout=log, stderr=log)


def at(stage, done, action):
    return lambda event: action() if (event.stage, event.done) == (stage, done) else None


def main():
    subprocess.run(["bash", "-ec", NETWORK], check=True)
    os.environ["DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP"] = "11s"  # the least that Dask takes; 30 s by default
    head = start("scheduler", "--host", "192.0.2.1")
    for host in 2, 3:
        worker = "worker", ADDRESS, "--host", f"192.0.2.{host}", "--nthreads", "1", "--no-nanny"
        start(*worker, on=["ip", "netns", "exec", f"host{host}"])

    from distributed import Client

    with Client(ADDRESS, timeout=120, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)

        def hosts():
            return sorted(worker["host"] for worker in scheduler.list_workers(client).values())

        report = {"hosts at first": hosts()}
        unplug = at("labels", 4, lambda: subprocess.run(["ip", "link", "set", "cable3", "down"], check=True))
        report["bits"] = cs.entropy(**inputs(), out="cut", scheduler=ADDRESS, progress=unplug, **OPTIONS).bits
        report["hosts after the cut"] = hosts()

    def freeze():
        head.send_signal(signal.SIGSTOP)
        scheduler.LOOK_SECONDS, scheduler.SILENCE_SECONDS = 0.2, 1
        report["frozen at"] = time.monotonic()

    try:
        cs.entropy(**inputs(), out="frozen", scheduler=ADDRESS, progress=at("labels", 4, freeze), **OPTIONS)
    except cs.ConcapError as error:
        report |= {"error": str(error), "seconds to stop": time.monotonic() - report["frozen at"]}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
