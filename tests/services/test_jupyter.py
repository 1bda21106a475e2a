"""A run in a real Jupyter kernel."""

import sys

import pytest

jupyter_client = pytest.importorskip("jupyter_client")

CELL = """
import tandemrl
tandemrl.train("dqn", "CartPole-v1", total_timesteps=30_000, eval_every=10_000, track=False, device="cpu")
print("and my own print")
"""


@pytest.mark.slow
def test_the_progress_is_one_line_that_is_redrawn(tmp_path):
    kernel = jupyter_client.KernelManager(ip="127.0.0.1")
    kernel.kernel_spec.argv[0] = sys.executable
    kernel.start_kernel(cwd=tmp_path)
    client = kernel.client()
    messages = []
    try:
        client.start_channels()
        client.wait_for_ready(120)
        reply = client.execute_interactive(CELL, timeout=300, output_hook=messages.append)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    streams = [message["content"] for message in messages if message["msg_type"] == "stream"]
    text = "".join(stream["text"] for stream in streams if stream["name"] == "stdout")
    [bar] = [line for line in text.split("\n") if "steps/s" in line]
    assert bar.count("\r") > 3 and "100%" in bar.rpartition("\r")[2] and "\x1b" not in text
    assert text.endswith("and my own print\n")
