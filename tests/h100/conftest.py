"""These tests compile as the benchmark of launches does, with its modules."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
