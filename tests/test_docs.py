"""Runs the snippets of each page in order, in one folder and one namespace, with every run and study cut short."""

import re
import runpy
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium
import pytest
import torch
from tensordict import TensorDict
from torch import nn

import tandemrl
from tandemrl.experiments import api
from tandemrl.experiments.cli import dispatch as cli
from tandemrl.experiments.cli import train
from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.config import settings
from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.toml_files import read_toml
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS
from tandemrl.experiments.tuning import study
from tandemrl.experiments.tuning.options import TuneOptions
from tandemrl.experiments.tuning.space import read_space

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
QUICK = "environments", "jit", "other-environments"
"""The other pages train agents or compile much, so they are left to `make test-slow`."""
SERVICES = (
    r"--ray|--tensorboard|^torchrun|^tandemrl ui|playground:|jaxmarl:|pgx:|--opponent|^tandemrl export runs/walker"
)
"""Other tests run such commands. Here their flags are only read."""


def before_agents():
    envs = tandemrl.make_vec("CartPole-v1", 4)
    return {"collector": tandemrl.Collector(envs, lambda obs: (obs[:, 2] > 0).long(), mode="stepwise")}


def before_jit():
    net, replay = nn.Linear(4, 1), tandemrl.ReplayBuffer(8)
    replay.add(batch := TensorDict({"obs": torch.rand(8, 4), "target": torch.rand(8, 1)}, 8))
    return {"net": net, "optimizer": torch.optim.Adam(net.parameters()), "replay": replay, "batch": batch}


def before_porting():
    common = runpy.run_path(str(ROOT / "examples" / "porting" / "common.py"))

    class Agent(common["Agent"]):
        def act(self, obs):
            return super().act(obs) | {"action": torch.zeros(len(obs), 1)}

    layers = nn.Sequential(nn.Linear(4, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 2))
    torch.save(nn.ModuleDict({"network": layers}).state_dict(), "dqn.cleanrl_model")
    args = type("Args", (), {"env_id": "Pendulum-v1", "num_envs": 2, "gamma": 0.99, "seed": 1})
    minibatches = {name: torch.rand(2, 8) for name in ("log_prob", "advantage", "value")}
    minibatches |= {"obs": torch.rand(2, 8, 3), "action": torch.randint(2, (2, 8))}
    return {"args": args, "agent": Agent(3, 2), "minibatches": minibatches}


ASSUMED = {
    "agents": before_agents,
    "jit": before_jit,
    "porting": before_porting,
    "writing-an-env": lambda: runpy.run_path(str(ROOT / "examples" / "numpy_to_jax.py")),
}
"""What a page takes its reader to have."""


@pytest.fixture
def short(monkeypatch, inline_workers, no_pictures):
    """Returns the names of the agents whose runs are tracked."""
    tracked, resolve = set(), settings.resolve

    def few_steps(agent, given):
        whole = resolve(agent, given)
        run = replace(whole.run, track=agent.name in tracked, eval_episodes=2)
        return replace(whole, run=run, values=whole.values | {"total_timesteps": 1024})

    few_trials = {"trials": 2, "evaluations": 2, "finalists": 1, "test_seeds": 1}
    for module in (train, api, study):
        monkeypatch.setattr(module, "resolve", few_steps)
    monkeypatch.setattr(study, "TuneOptions", lambda **options: TuneOptions(**options | few_trials))
    monkeypatch.syspath_prepend(ROOT / "examples")
    return tracked


def run_command(line):
    line = re.sub(r"(timesteps) \d+", r"\1 2048", line).replace("--seeds 1 2 3 4 5", "--seeds 1")
    program, *words = shlex.split(line, comments=True)
    if program == "make":
        assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
    elif re.search(SERVICES, line):
        only_read(words[words.index("tandemrl") + 1 :] if program == "torchrun" else words)
    elif program not in ("source", "ray", "pip"):
        assert program == "tandemrl"
        cli.dispatch(words)


def only_read(words):
    def read_and_stop(parser, arguments, read=Parser.read):
        raise SystemExit(read(parser, arguments))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Parser, "read", read_and_stop)
        cli.dispatch(words)


@pytest.mark.filterwarnings("ignore:.*(--learning-starts|too few to learn from)")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow)
        for name, page in PAGES.items()
        if BLOCK.search(page.read_text())
    ],
)
def test_the_snippets_run(name, short):
    names = {"tandemrl": tandemrl, "torch": torch, "nn": nn, "F": nn.functional, "gymnasium": gymnasium}
    names |= ASSUMED.get(name, dict)()
    for language, text in BLOCK.findall(PAGES[name].read_text()):
        short.clear()
        if text.startswith("import wandb"):  # tests/services/test_wandb.py runs it.
            continue
        if language == "python":
            short.update(["ppo_rnn"] * (name == "deploying"))  # That page loads the model from MLflow.
            if file := re.match(r"# (\w+\.py)\n", text):
                Path(file[1]).write_text(text)
                sys.path.append(str(Path.cwd()))
            exec(compile(text, PAGES[name], "exec"), names)
        elif language == "toml":
            Path("space.toml").write_text(text)
            assert read_space(find_agent("dqn"), read_toml(Path("space.toml")), "space.toml").dimensions
        elif language not in ("text", "diff"):
            assert language == "sh"
            for line in text.splitlines():
                run_command(line)


@pytest.mark.parametrize("name", PAGES)
def test_every_link_has_its_target(name):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", BLOCK.sub("", PAGES[name].read_text())):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("agent", BUILTIN_AGENTS)
def test_an_agents_page_has_its_options_and_their_defaults(agent):
    def defaults(name):
        return dict(re.findall(r"^\| `(--[\w-]+)` \| ([\w.,-]+) \|", PAGES[name].read_text(), re.MULTILINE))

    own = defaults(agent)
    linked = re.findall(r"\]\((\w+)\.md#options\)", PAGES[agent].read_text())
    shown = {flag: text for name in linked for flag, text in defaults(name).items()} | own
    shared = PAGES["agents"].read_text().partition("## Options")[2].partition("## ")[0]
    options = {option.flag: option for option in find_agent(agent).options.values()}
    for flag, option in options.items():
        if not re.search(f"`{flag}[` ]", shared):
            text = shown[flag].replace(",", "")
            assert option.convert({"on": True, "off": False}.get(text, text)) == option.default
    assert own.keys() <= options.keys()
