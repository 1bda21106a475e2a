"""Run by test_ray.py in a network namespace: a cluster of two nodes, of which one is killed during a study.

The arguments are those of the `tandemrl tune` command.
"""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))
from studies import command, logged, schedules, started, trial_records, wait_for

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


def time_to_kill():
    """Whether both nodes have trained, and are at work again."""
    if "--scheduler=pbt" in sys.argv:
        return any(len(schedule) >= 9 for schedule in stable_schedules())
    running = any(record["state"] == "RUNNING" and len(record["curve"]) == 1 for record in trial_records("s"))
    return logged("s", "process/node") == {1, 2} and running


def stable_schedules():
    try:
        return schedules("s")
    except FileNotFoundError:  # A generation is being committed.
        return []


with node(HEAD, 1) as head:
    await_node(head)
    with node([*BLIND, *START, f"--address={ADDRESS}"], 2) as second:
        await_node(second)
        with started(command(*sys.argv[1:], "--study-dir=s", "--pause=0.2", f"--ray={ADDRESS}")) as driver:
            wait_for(time_to_kill, driver)
            os.killpg(second.pid, signal.SIGKILL)
            sys.exit(driver.wait(300))
