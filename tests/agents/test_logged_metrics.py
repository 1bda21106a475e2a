"""The manual explains the metrics that each agent logs."""

import json
import re
from pathlib import Path

import pytest
from training import AGENTS, ON_POLICY, REPLAY_AGENTS, SMALL

import tandemrl

PAGES = Path(__file__).parents[2] / "docs"


def explained(page):
    section = (PAGES / page).read_text().partition("## Logged metrics")[2].partition("\n## ")[0]
    return set(re.findall(r"`(\w+/\w+)`", section))


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.slow
def test_the_page_names_the_metrics_that_a_run_logs_and_no_others(agent, tmp_path, no_pictures):
    options = SMALL | {"learning_starts": 300} if agent in REPLAY_AGENTS else ON_POLICY | {"update_epochs": 1}
    env_id = "CartPole-v1" if agent in ("dqn", "pqn", "rainbow") else "Pendulum-v1"
    run = {"total_timesteps": 320, "eval_episodes": 1, "track": False, "device": "cpu", "run_dir": tmp_path / "run"}
    result = tandemrl.train(agent, env_id, preset="none", env_kwargs={"max_episode_steps": 5}, **run, **options)

    lines = (result.run_dir / "metrics.jsonl").read_text().splitlines()
    logged = {name for line in lines for name in json.loads(line)} - {"step"}
    own = explained(f"algorithms/{agent.removesuffix('_rnn')}.md")
    assert own <= logged <= own | explained("agents.md")
