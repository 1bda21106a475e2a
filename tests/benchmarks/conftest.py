"""The benchmarks are scripts that import one another by their bare names, so their folder goes on the path."""

import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benchmarks"))


@pytest.fixture
def checkout(tmp_path):
    """A copy of the README, the manual and the records, which a test may rewrite."""
    shutil.copy(ROOT / "README.md", tmp_path)
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copytree(ROOT / "benchmarks" / "results", tmp_path / "results")
    return tmp_path
