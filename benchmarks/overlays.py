"""Install pinned packages in a folder under .peers/ that goes before .venv on the path, and print that folder.

An overlay holds only what .venv lacks or has in another version, so packages whose pins conflict can each have one.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from venvs import HERE, PEERS


def overlay(name: str) -> Path:
    """The folder of one overlay, installed first if its requirements are new or have changed."""
    requirements = HERE / "requirements" / "overlays" / f"{name}.txt"
    folder = PEERS / "overlays" / name
    installed = folder / "installed.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        print(f"Installing {name} in {folder}", file=sys.stderr, flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        install = ["install", "--quiet", "--no-deps", "--target", folder, "-r", requirements]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True, stdout=sys.stderr)
        installed.write_text(requirements.read_text())
    return folder


if __name__ == "__main__":
    print(overlay(sys.argv[1]))
