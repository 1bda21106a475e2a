import os
import subprocess
import sys

from tandemrl.bridge.interop import compile_cache

COMPILE = """
import jax
from tandemrl.bridge.interop.devices import use_compilation_cache
use_compilation_cache()
assert jax.jit(lambda x: x * 2 + 1)(1.0) == 3
"""


def test_an_entry_that_was_cut_off_is_written_again(tmp_path):
    def compile_once():
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", COMPILE], env=env, check=True)

    compile_once()
    entry = max(tmp_path.glob("*-cache"))
    compile_cache.drop_damaged(tmp_path)
    entry.write_bytes(entry.read_bytes()[:100])
    compile_once()
    assert entry.stat().st_size > 100


def test_the_entries_that_were_used_last_are_kept(tmp_path):
    for day in range(5):
        with open(tmp_path / f"{day}-cache", "wb") as file:
            file.truncate(compile_cache.MOST_BYTES // 3)  # sparse
        os.utime(file.name, (day * 86_400 if day else 10 * 86_400, 0))
    (tmp_path / "other").touch()
    compile_cache.drop_oldest(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["0-cache", "3-cache", "4-cache", "other"]
