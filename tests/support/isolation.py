"""Runs a command where no packet can leave, and from where no process can outlive it."""

import os
import subprocess

import pytest

_ROOT = [] if os.geteuid() == 0 else ["--map-root-user"]
_UNSHARE = ["unshare", *_ROOT, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def isolated(*words):
    """The command line. It has a loopback interface and nothing else. Skips the test where that cannot be had."""
    wrapper = [*_UNSHARE, "sh", "-c", 'ip link set lo up && "$@"', "isolated"]
    try:
        subprocess.run([*wrapper, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs `unshare` and `ip`, and the right to make a network namespace")
    return [*wrapper, *map(str, words)]
