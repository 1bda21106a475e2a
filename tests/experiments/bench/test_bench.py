import json
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import torch

import tandemrl
from tandemrl._errors import InputError
from tandemrl.experiments.bench import gymnasium_peer, report, sides
from tandemrl.experiments.cli import bench
from tandemrl.experiments.cli.dispatch import dispatch


def run(*arguments):
    dispatch(["bench", *map(str, arguments)])


def test_the_parser_and_async_workers_import_neither_torch_nor_jax():
    code = (
        "import sys, tandemrl.experiments.cli.bench, tandemrl.experiments.bench.gymnasium_peer as peer;"
        "peer.make_env('Doors-v0').reset();"
        "assert not {'torch', 'jax', 'mlflow', 'optuna'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_numpy_doors_equals_ours():
    ours = tandemrl.make_vec("Doors-v0", num_envs=256, device="cpu")
    peers = [gymnasium_peer.make_env("Doors-v0") for _ in range(ours.num_envs)]
    assert peers[0].observation_space == ours.single_observation_space
    assert peers[0].action_space == ours.single_action_space
    starts = ours.reset(seed=0)[0].numpy()
    for peer, start in zip(peers, starts, strict=True):
        peer.reset(seed=0)
        peer.unwrapped.agent, peer.unwrapped.goal = (divmod(start.tolist().index(cell), 15) for cell in (1, 3))

    rng, playing, endings = np.random.default_rng(0), set(range(ours.num_envs)), set()
    while playing:
        actions = rng.choice(5, ours.num_envs, p=[0.04, 0.18, 0.04, 0.18, 0.56])
        _, reward, terminated, truncated, info = ours.step(actions)
        for index in sorted(playing):
            peer_obs, peer_reward, *ended, _ = peers[index].step(actions[index])
            assert np.array_equal(peer_obs, info["final_obs"][index].numpy())
            assert peer_reward == pytest.approx(reward[index].item(), abs=1e-5)
            assert ended == [terminated[index].item(), truncated[index].item()]
            if any(ended):
                playing.remove(index)
                endings.add(tuple(ended))
    assert {(True, False), (False, True)} <= endings


@pytest.mark.parametrize("env_id", bench.ENV_IDS)
@pytest.mark.slow
def test_the_handwritten_scan_does_the_collectors_work(env_id):
    policy = sides.make_policy(env_id, torch.device("cpu"))
    envs = tandemrl.make_vec(env_id, num_envs=4, device="cpu")
    envs.reset(seed=0)
    fused = sides.fused(envs, 40, policy, epsilon=0.0)[1].rollout()
    scanned = sides.scanned(env_id, 4, 40, policy, epsilon=0.0).rollout()
    assert (fused["terminated"] | fused["truncated"]).any()
    assert set(scanned) == set(fused.keys())
    for key, value in scanned.items():
        np.testing.assert_allclose(value, fused[key].numpy(), atol=1e-5, err_msg=key)


def test_a_stepped_side_takes_the_steps_that_it_is_credited_with():
    envs, taken = gymnasium_peer.make_sync("CartPole-v1", 3), []
    step = envs.step
    envs.step = lambda actions: taken.append(actions) or step(actions)
    for side in sides.stepped("sync", envs, 5, lambda obs: np.zeros(3, int), np.ones((8, 3), int)):
        taken.clear()
        side.rollout()
        assert np.array_equal(taken, np.full((side.steps, 3), 0 if side.policy else 1))


def test_async_is_left_out_where_it_does_not_fit(monkeypatch):
    monkeypatch.setattr(gymnasium_peer, "async_limit", lambda: 1)
    with ExitStack() as cleanup:
        built = sides.build("CartPole-v1", 2, torch.device("cpu"), cleanup)
    assert {side.name for side in built} == set(report.SIDES) - {"async"}


@pytest.mark.slow
def test_a_run_prints_and_writes_every_side(tmp_path, capsys, device):
    run("--env-id", "CartPole-v1", "--num-envs", 2, "--device", device, "--quick", "--out", tmp_path)
    results = json.loads((tmp_path / "bench.json").read_text())
    expected = {(side, policy) for side in report.SIDES for policy in (True, False)} - {("scan", False)}
    assert {(point["side"], point["policy"]) for point in results["points"]} == expected
    assert all(point["rate"] > 0 and point["steps"] == 64 for point in results["points"])
    assert results["ratios"] == []
    assert (tmp_path / "throughput.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    assert all(name in printed for name in report.SIDES.values())


def test_ratios_compare_like_with_like():
    rates = {("fused", True): 300, ("sync", True): 10, ("scan", True): 400, ("step", False): 240, ("sync", False): 20}
    points = [
        {"env_id": env_id, "num_envs": num_envs, "side": side, "policy": policy, "rate": rate**power}
        for env_id, num_envs, power in (("CartPole-v1", 256, 1), ("CartPole-v1", 4, 2), ("Doors-v0", 256, 3))
        for (side, policy), rate in rates.items()
    ]
    assert [r["ratio"] for r in report.ratios(points)] == [30, 0.75, 12]


def test_the_tables_show_ratios_and_no_verdicts():
    setup = {"device": "CPU", "cores": 2, "versions": {}}
    ratio = {"side": "fused", "against": "sync", "policy": True, "ratio": 30.0}
    table = report.tables({"setup": setup, "points": [], "ratios": [ratio]}).splitlines()[-3:]
    cells = [[cell.strip() for cell in line.strip("|").split("|")] for line in table]
    assert cells[0] == ["CartPole-v1, 256 envs", "Ratio"]
    assert cells[2] == ["Fused / Gym sync, 120-84 policy", "30.00×"]


def test_bad_input_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InputError, match="--num-envs"):
        run("--num-envs", 0, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="--out"):
        run("--out", tmp_path / "file")
