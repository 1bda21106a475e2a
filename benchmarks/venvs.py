"""Install each peer in a virtual environment of its own under .peers/, from a pinned requirements file."""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
PEERS = ROOT / ".peers"


def python(name: str) -> Path:
    """The interpreter of one environment, installed first if its requirements are new or have changed."""
    requirements = HERE / "requirements" / f"{name}.txt"
    folder = PEERS / name
    interpreter = folder / "bin" / "python"
    installed = folder / "installed.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        print(f"Installing {name} in {folder}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([interpreter, "-m", "pip", "install", "--quiet", "--compile", "-r", requirements], check=True)
        installed.write_text(requirements.read_text())
    return interpreter


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(path.stem for path in (HERE / "requirements").glob("*.txt")):
        print(python(name))
