import random

import pytest

from tandemrl.experiments.storage.metrics import EPISODES, LENGTH, RETURN, MetricsLog, read_rows


def test_lines_add_up_to_every_episode(tmp_path):
    log = MetricsLog(tmp_path / "m.jsonl", 70_000)
    generator = random.Random(0)
    returns = []
    for step in range(7, 70_008, 7):
        ended = [generator.random() for _ in range(generator.choice([0, 0, 1, 9]))]
        returns += ended
        log.add(step, {EPISODES: len(ended), RETURN: sum(ended) / len(ended), LENGTH: 3} if ended else {"loss": 2})
    log.flush()
    rows = read_rows(tmp_path / "m.jsonl")
    steps = [row["step"] for row in rows]
    assert len(rows) == 200 and steps == sorted(set(steps)) and steps[-1] == 70_007
    assert sum(row[EPISODES] for row in rows) == len(returns)
    assert sum(row[EPISODES] * row[RETURN] for row in rows) == pytest.approx(sum(returns))
    assert {(row[LENGTH], row["loss"]) for row in rows} == {(3, 2)}


def test_the_file_stays_valid_json_and_a_half_written_line_is_skipped(tmp_path):
    path = tmp_path / "m.jsonl"
    MetricsLog(path, 10).add(1, {"loss": float("nan")})
    path.write_text(path.read_text() + '{"step": 2, "lo')
    assert [row["loss"] for row in read_rows(path)] == [None]
