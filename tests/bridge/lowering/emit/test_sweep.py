"""A seeded sample of `sweep.py`, which compares the rules with eager torch on torch's own test databases."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SWEEP = Path(__file__).with_name("sweep.py")
COUNT = 60


@pytest.mark.slow
def test_each_op_agrees_with_torch_or_the_manual_says_why_not():
    run = subprocess.run([sys.executable, SWEEP, "--pick", str(COUNT)], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert sum(map(int, re.findall(r"agrees (\d+)", run.stdout))) > COUNT / 2
