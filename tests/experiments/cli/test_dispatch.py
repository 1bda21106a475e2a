import json
import os
import re
import subprocess
import sys

import pytest

from tandemrl.experiments.cli import dispatch as cli
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS

LIGHT = """
import json, sys
from tandemrl.experiments.cli.dispatch import main
for arguments in json.loads(sys.argv[1]):
    try:
        main(arguments.split())
    except SystemExit as exit:
        print("exit", exit.code)
assert not {"torch", "jax", "mlflow", "matplotlib", "optuna"} & set(sys.modules)
"""


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("warnings.formatwarning", None)
    monkeypatch.setattr("gc.freeze", lambda: None)


def test_help_and_typos_import_nothing_heavy():
    helps = [f"{command} --help" for command in ("", *cli.COMMANDS, *(f"train {a}" for a in BUILTIN_AGENTS))]
    typos = ["train dqm", "train dqn --env-id Cart", "train dqn --sed 1", "train dqn --env-id Doors-v0 --preset x"]
    done = subprocess.run([sys.executable, "-c", LIGHT, json.dumps(helps + typos)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("exit 0"), done.stdout.count("exit 2")) == (len(helps), len(typos))
    assert "--learning-rate" in done.stdout and "cleanrl" in done.stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean 'train'?"),
        ("train", "Name an agent"),
        ("train dqm --env-id CartPole-v1", "Did you mean 'dqn'?"),
        ("train missing.py --env-id CartPole-v1", "no agent file missing.py"),
        ("train dqn", "Name an environment"),
        ("train dqn --env-id CartPole", "Did you mean 'CartPole-v1'?"),
        ("train dqn --env-id CartPole-v1 --preset cleanr", "Did you mean 'cleanrl'?"),
        ("train dqn --env-id CartPole-v1 --learning-rat 1", "Did you mean '--learning-rate'?"),
        ("train dqn --env-id CartPole-v1 --lr 1", "Did you mean '--learning-rate'?"),
        ("train dqn --env-id CartPole-v1 --seed x", "seed must be a whole number"),
        ("train dqn --env-id CartPole-v1 --gamma 1.5", "gamma"),
        ("train dqn --env-id CartPole-v1 --num-envs 0", "--num-envs must be above 0"),
        ("train dqn --env-id CartPole-v1 --eval-episodes 0", "eval_episodes"),
        ("train dqn --env-id CartPole-v1 --device gpu0", "gpu0"),
        ("train dqn --env-id CartPole-v1 --network nowhere:Net", "nowhere"),
        ("train dqn --env-id CartPole-v1 --config missing.toml", "missing.toml"),
        ("train dqn --env-id Doors-v0 --env-kwargs sise=9", "Did you mean 'size'?"),
        ("train dqn --env-id Doors-v0 --env-kwargs size", "NAME=VALUE"),
        ("train dqn --env-id Pendulum-v1", "ppo, ppo_rnn, ddpg, td3, sac, fast_td3"),
        ("train sac --env-id CartPole-v1", "dqn"),
        ("train dqn CartPole-v1", "write --env-id CartPole-v1"),
        ("tune dqn --seed 1 CartPole-v1 --jit", "write --env-id CartPole-v1"),
        ("train dqn --env-id CartPole-v1 --seed 1 2 3", "For several, write --seeds 1 2 3"),
        ("train dqn --gamma 0.9 0.99 --env-id CartPole-v1", "--gamma takes one value, not 0.9 0.99. See"),
        ("resume one two", "Unrecognized arguments: two"),
        ("train dqn --env-id myenv.py:Chase", "Name its module instead: myenv:Chase."),
        ("train dqn --env-id ./envs/myenv.py", "Name its module instead: envs.myenv:Class."),
        ("train dqn --env-id CartPole-v1 --network ../nets/net.py:Net", "net:Net, with ../nets on PYTHONPATH"),
        ("tune dqn --env-id CartPole-v1 --sampler mine.py:Sampler", "instead: mine:Sampler"),
        ("train dqn --env-id Chase-v0", "tandemrl.register is known only in the process that called it"),
        ("eval --random CartPole-v1", "--random --env-id CartPole-v1"),
        ("eval nowhere", "not a run folder"),
        ("eval", "Name a run folder"),
        ("eval --random", "--env-id"),
        ("eval --random --env-id Breakout", "Did you mean 'MinAtar/Breakout-v"),
        ("eval --random --env-id Doors-v0 --epsilon 0.1", "takes no --epsilon"),
        ("eval run --frame-stack 2", "its own --frame-stack"),
        ("eval run --epsilon 1.5", "between 0 and 1"),
        ("train pqn --env-id CartPole-v1 --num-minibatches 7", "must divide the 2048 transitions"),
        ("train dqn --preset cleanrl --wandb_project_name x", "MLFLOW_EXPERIMENT_NAME"),
        ("train dqn --preset cleanrl --upload-model", "--save-model"),
        ("train dqn --preset cleanrl --no-cuda --device cuda", "contradict"),
        ("train dqn --env-id probes:Counter --capture-video", "nothing to film"),
        ("train ppo --env-id CartPole-v1 --target-kl 0", "--target-kl must be above 0"),
        ("eval missing.cleanrl_model", "no model file"),
        ("eval run --agent dqn", "goes with a .cleanrl_model"),
        ("train dqn --env-id CartPole-v1 --seeds 1 1", "different whole numbers"),
        ("train dqn --env-id CartPole-v1 --seeds 1 2 --seed 3", "not both"),
        ("train dqn --env-id CartPole-v1 --jobs 2", "as in --seeds 1 2 3"),
        ("train dqn --env-id CartPole-v1 --buffer-size 1e12", "needs 54,000.0 GB"),
        ("train ppo --env-id CartPole-v1 --num-envs 1e10", "Lower --num-envs"),
        ("tune dqn --env-id CartPole-v1 --pruner hyper", "Did you mean 'hyperband'?"),
        ("resume nowhere", "not a run folder"),
        ("sync nowhere", "neither a run folder nor a study"),
        ("report .", "holds no run folder"),
        ("ui", "no MLflow store"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(command, message, tmp_path, capsys):
    with pytest.raises(SystemExit) as exit:
        cli.main(command.split())
    out, err = capsys.readouterr()
    assert exit.value.code == 2
    assert message in err and err.count("\n") == 1 and not out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train mine", "Did you mean the file mine.py?"),
        ("eval seeds", "Name one, such as seeds/seed-1."),
        ("resume seeds", "seeds/seed-1."),
        ("eval seeds/seed-1", "only Python can open the run"),
    ],
)
def test_a_near_miss_is_pointed_to_what_is_there(command, message, tmp_path, capsys):
    (tmp_path / "mine.py").touch()
    (tmp_path / "seeds" / "seed-1").mkdir(parents=True)
    (tmp_path / "seeds" / "seed-1" / "config.toml").write_text('agent = "dqn"\nenv_id = "Unregistered-v0"')
    with pytest.raises(SystemExit, match="2"):
        cli.main(command.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "files", "last_line"),
    [
        ("import json\ndef Env():\n    json.loads('')", ["faulty.py", "__init__.py", "decoder.py"], "JSONDecodeError"),
        ("def Env(:", ["faulty.py"], "SyntaxError"),
    ],
)
def test_a_traceback_begins_in_the_users_code(source, files, last_line, tmp_path, capsys):
    (tmp_path / "faulty.py").write_text(source)
    with pytest.raises(SystemExit, match="1"):
        cli.main(["eval", "--random", "--env-id", "faulty:Env"])
    sys.modules.pop("faulty", None)
    err = capsys.readouterr().err
    shown = [os.path.basename(path) for path in re.findall(r'File "(.*)"', err.split("During handling")[-1])]
    assert list(dict.fromkeys(shown)) == files and last_line in err.splitlines()[-1]


def test_a_fault_of_our_own_keeps_its_whole_traceback(monkeypatch):
    monkeypatch.setitem(cli.COMMANDS, "envs", divmod)
    with pytest.raises(TypeError, match="divmod"):
        cli.main(["envs"])


def test_envs_lists_the_agents_that_fit(capsys):
    cli.main(["envs"])
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "Discrete(2)" in lines["CartPole-v1"] and lines["CartPole-v1"].endswith("dqn, rainbow, pqn, ppo, ppo_rnn")
    assert lines["Pendulum-v1"].endswith("ppo, ppo_rnn, ddpg, td3, sac, fast_td3")


def test_random_play_scores_as_on_the_original_breakout(tmp_path, capsys):
    """The original's random policy scores 0.513, with a standard deviation of 0.76."""
    cli.dispatch(["eval", "--random", "--env-id", "minatar/breakout-v0", "--episodes=4000", "--json", "--gif=a.gif"])
    assert json.loads(capsys.readouterr().out)["mean"] == pytest.approx(0.513, abs=0.045)
    assert (tmp_path / "a.gif").read_bytes().startswith(b"GIF")


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        ("--env-id MinAtar/Freeway-v0 --max-steps 9", "0% terminated; 3 cut off at 9 steps)"),
        ("--env-id Pendulum-v1 --env-kwargs max_episode_steps=9", "(mean length 9.0, 0% terminated)"),
    ],
)
def test_eval_notes_the_episodes_that_it_cut_off_itself(flags, ending, capsys):
    cli.dispatch(["eval", "--random", "--episodes", "3", *flags.split()])
    out = capsys.readouterr().out
    assert "3 episodes of random play" in out and out.rstrip().endswith(ending)


def test_doctor_proves_sharing(capsys):
    cli.main(["doctor"])
    assert "torch to JAX shares memory, JAX to torch shares memory" in capsys.readouterr().out


def test_ui_serves_the_training_store_on_loopback_without_telemetry(tmp_path, monkeypatch):
    (tmp_path / "mlflow.db").touch()
    calls = []
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.setattr(os, "execve", lambda _, words, environment: calls.append((" ".join(words), environment)))
    cli.main(["ui", "--port", "5123"])
    [(command, environment)] = calls
    assert "--host 127.0.0.1 --port 5123" in command
    assert environment["MLFLOW_BACKEND_STORE_URI"] == "sqlite:///mlflow.db"
    assert environment["MLFLOW_DISABLE_TELEMETRY"] == "true"


@pytest.mark.parametrize(
    ("flags", "message"), [("--jit", "--jit cannot be combined with torchrun"), ("--seeds 1 2", "Use --jobs")]
)
def test_what_torchrun_cannot_do_is_refused(flags, message, monkeypatch, capsys):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match="2"):
        cli.main(f"train dqn --env-id CartPole-v1 {flags}".split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--device", "cpu"], ["--device=cpu"], ["--no-cuda"], ["--config", "cpu.toml"], []])
def test_a_run_on_the_cpu_hides_the_gpus_from_both_libraries(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    (tmp_path / "cpu.toml").write_text('device = "cpu"\n')
    seen = []

    def note(*args, **kwargs):
        seen.append((os.environ["CUDA_VISIBLE_DEVICES"], os.environ.get("JAX_PLATFORMS")))

    monkeypatch.setattr("tandemrl.experiments.api._run_here", note)
    cli.main(["train", "dqn", "--env-id", "CartPole-v1", *flags])
    note()
    assert seen == [("", "cpu") if flags else ("3", None), ("3", None)]


@pytest.mark.parametrize("command", ["report . --out figure.docx", "eval --random --env-id CartPole-v1 --gif film.mp4"])
def test_no_file_gets_another_format_than_its_suffix_says(command, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(command.split())
    assert "a name that ends in" in capsys.readouterr().err and not list(tmp_path.iterdir())
