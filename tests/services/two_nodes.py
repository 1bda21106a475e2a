"""Run by test_ray.py in a network namespace: a cluster of two nodes, of which one is killed during a study."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))
from studies import QUICK, command, flags, logged, started, trial_records, wait_for

assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
assert not subprocess.run(["ip", "route"], capture_output=True, check=True).stdout
ADDRESS, START = "127.0.0.2:6399", [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1"]
START += ["--object-store-memory=100000000", "--disable-usage-stats"]
HEAD = [*START, "--head", "--port=6399", "--include-dashboard=false"]
# The second node finds an empty folder where the driver has the agent, the env and the study.
BLIND = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', os.getcwd()]


def node(words, number):
    environment = os.environ | {"TOY_NODE": str(number), "PYTHONUNBUFFERED": "1"}
    words = [*words, f"--node-ip-address=127.0.0.{number + 1}"]  # Ray would swap 127.0.0.1 for an outward address.
    return started(words, cwd="/", env=environment, start_new_session=True, stdout=subprocess.PIPE)


def await_node(process):
    assert any("Ray runtime started" in line for line in process.stdout)


def running():
    return sum(record["state"] == "RUNNING" and len(record["curve"]) == 1 for record in trial_records("s"))


with node(HEAD, 1) as head:
    await_node(head)
    with node([*BLIND, *START, f"--address={ADDRESS}"], 2) as second:
        await_node(second)
        options = {"trials": 10, "pruner": "none", "evaluations": 3, "pause": 0.2, "space": "space.toml"}
        tune = command("tune", "mine.py", "--env-id=probes:Payer", "--no-track", "--study-dir=s", f"--ray={ADDRESS}")
        with started([*tune, *flags(**QUICK, **options)]) as driver:
            wait_for(lambda: logged("s", "process/node") == {1, 2} and running(), driver)
            os.killpg(second.pid, signal.SIGKILL)
            sys.exit(driver.wait(300))
