"""The benchmark of single calls compares equal work, and its figures reach the manual."""

import calls
import pytest
import tables
import torch
from records import Records

CPU = torch.device("cpu")


def test_the_sides_of_the_update_make_the_same_updates(monkeypatch):
    monkeypatch.setattr(calls, "SCAN_ROWS", 3)
    eager, *compiled = (torch.stack(list(side.call())) for side in calls.updates(CPU).values())
    assert len(compiled) == 2
    for losses in compiled:
        torch.testing.assert_close(losses, eager)


def test_a_row_is_a_ratio_to_the_first_side_with_its_compiling_apart(checkout, monkeypatch):
    clock = [0.0]

    def side(first, later, count=1):
        durations = iter([first, *[later] * 3])
        return calls.Side(lambda: clock.append(clock[-1] + next(durations)), count)

    monkeypatch.setattr("time.perf_counter", lambda: clock[-1])
    monkeypatch.setitem(
        calls.WORKS, "update", lambda device: {"slow": side(0.003, 0.003), "fast": side(2.004, 0.004, 4)}
    )
    monkeypatch.setitem(calls.WORKS, "collect", lambda device: {"long": side(1, 0.01), "short": side(1, 0.0005)})
    records = Records(checkout / "results")
    for work in ("update", "collect"):
        records.put(calls.compare(work, CPU, rounds=3, seconds=0))
    assert records.one("calls", side="fast").figures["times"] == pytest.approx(3)
    tables.write_pages(records, checkout)
    page = (checkout / "docs" / "benchmarks.md").read_text()
    assert "| fast | 1,000 | 3.00× as fast | 2.0 |" in page
    assert "| short | 500 | 5.0% of the time | 1.0 |" in page
