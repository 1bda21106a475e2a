import gc

import psutil

from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.settings import resolve
from tandemrl.experiments.runs.run import Run


def test_memory_is_flat_over_ten_million_steps(tmp_path):
    """Keeping 4 bytes of each step, or 16 kB of each rollout, would take 32 MB."""
    work = {"total_timesteps": 10e6, "num_envs": 256, "num_steps": 16, "train_frequency": 2048, "hidden_sizes": 8}
    sizes = []
    with Run(
        resolve(find_agent("dqn"), work | {"env_id": "CartPole-v1", "jit": True, "device": "cpu", "preset": None})
    ) as run:
        run.create(tmp_path / "run")
        for step in (2e6, 10e6):
            run.advance(step)
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss)
    assert run.progress.updates > 4800 and sizes[1] - sizes[0] < 20e6
