"""Summarise the comparison's runs as entries of the records: one for each row, and one for each ratio."""

import math
from collections.abc import Collection, Sequence
from statistics import median
from typing import Any

from cases import BASE, JIT, PLAIN, STEPPING, Case
from journal import Journal, Run
from records import Entry, Records, derived, from_runs, spread

FASTEST_PEER = "the fastest peer"
SUBJECTS = (JIT, PLAIN, STEPPING, BASE)
"""The sides that a table's others are compared with."""
COMPARED_FIGURES = {
    "dqn": ["wall"],
    "rejax": ["train"],
    "sac": ["wall"],
    "rltools": ["train", "wall"],
    "envs": ["rate"],
    "minatar": ["rate"],
    "scaling": ["train"],
    "gpu-rejax": ["train"],
    "gpu-dqn": ["train", "wall"],
    "gpu-sac": ["train", "wall"],
    "gpu-envs": ["rate"],
}


def record(journal: Journal, records: Records, cases: Sequence[Case], tables: Collection[str]) -> None:
    """Put in `records` the rows that `cases` have completed in `tables`, and the ratios that rest on those rows.

    A row with runs missing keeps its old entry. A ratio is replaced only if this machine's journal holds the recorded
    runs of both sides, so none ever divides one machine's time by another's.
    """
    for table in tables:
        records.put(entry for case in cases for entry in entries(journal, case, table))
        measured_here = [entry for case in journal.cases for entry in entries(journal, case, table)]
        found = solved_ratios(journal, measured_here) if table == "solved" else ratios(measured_here)
        records.put(ratio for ratio in found if records.is_current(ratio))


def entries(journal: Journal, case: Case, table: str) -> list[Entry]:
    """The case's rows of the table, or none while it has runs missing."""
    if table not in case.tables or not journal.is_complete(case, table):
        return []
    runs = [{name: x for name, x in run.items() if name != "curves"} for run in journal.runs(case, table)]
    if case.job == "throughput":
        return throughput_entries(table, runs[0])
    if case.job == "envs":
        return [stepping_entry(table, env_id, case.side, runs) for env_id in case.settings["env_ids"]]

    figures: dict[str, Any] = {"runs": len(runs), "num_envs": runs[0]["num_envs"], "num_steps": runs[0]["num_steps"]}
    figures |= {name: median(run[name] for run in runs) for name in ("steps", "updates", "peak_mb")}
    if table == "solved":
        times = journal.solve_times(case)
        figures["seconds"] = spread(times)
        figures["solved"] = sum(map(math.isfinite, times))
        figures["skipped"] = case.tables[table] - len(runs)
        figures["returns"] = [run["return"] for run in runs]
    else:
        reported = [name for name in ("wall", "train", "compile", "return") if name in runs[0]]
        figures |= {name: spread([run[name] for run in runs]) for name in reported}
    return [from_runs(table, {"env": case.env_id, "side": case.side}, figures, runs)]


def stepping_entry(table: str, env_id: str, side: str, runs: Sequence[Run]) -> Entry:
    """One library's rate on one env, in millions of steps a second. Each run has stepped several envs."""
    own = [_origin(run) | run["envs"][env_id] for run in runs]
    figures = {"rate": spread([run["rate"] / 1e6 for run in own]), "compile": median(run["compile"] for run in own)}
    return from_runs(table, {"env": env_id, "side": side}, figures, own)


def throughput_entries(table: str, run: Run) -> list[Entry]:
    """The points of `tandemrl bench`, as one row for each env, policy and env count. Rates are in thousands."""
    rows: dict[tuple[str, bool, int], list[dict[str, Any]]] = {}
    for point in run["bench"]["points"]:
        rows.setdefault((point["env_id"], point["policy"], point["num_envs"]), []).append(point)
    found = []
    for (env_id, policy, num_envs), points in rows.items():
        row = {"env": env_id, "policy": "120-84 policy" if policy else "no policy", "envs": str(num_envs)}
        figures = {
            point["side"]: {"rate": point["rate"] / 1e3, "compile": point["compile_seconds"]} for point in points
        }
        found.append(from_runs(table, row, figures, [_origin(run) | {"points": points}]))
    return found


def ratios(table_entries: Sequence[Entry]) -> list[Entry]:
    """How many times faster each of our sides is than each other side that did the same work."""
    subjects = [entry for entry in table_entries if entry.row.get("side") in SUBJECTS]
    found = []
    for ours in subjects:
        for figure in COMPARED_FIGURES.get(ours.table, []):
            for peer in _rivals(ours, table_entries):
                times = _median(peer, figure) / _median(ours, figure)
                if figure == "rate":
                    times = 1 / times
                row = {"table": ours.table, **ours.row, "against": peer.row["side"], "figure": figure}
                found.append(derived("ratios", row, {"times": times}, [ours, peer]))
    return found


def solved_ratios(journal: Journal, table_entries: Sequence[Entry]) -> list[Entry]:
    """How many times sooner we solve each env than the fastest peer does. It is None if no peer solves the env."""
    found = []
    for ours in (entry for entry in table_entries if entry.row["side"] == JIT):
        peers = _rivals(ours, table_entries)
        if len(peers) < len(journal.solve_peers(ours.row["env"])):
            continue
        fastest = min(peers, key=lambda peer: _median(peer, "seconds"))
        theirs = _median(fastest, "seconds")
        times = theirs / _median(ours, "seconds") if math.isfinite(theirs) else None
        row = {"table": ours.table, **ours.row, "against": FASTEST_PEER, "figure": "seconds"}
        found.append(derived("ratios", row, {"times": times, "peer": fastest.row["side"]}, [ours, *peers]))
    return found


def _rivals(ours: Entry, table_entries: Sequence[Entry]) -> list[Entry]:
    """The rows on the same env, other than tandemrl's own."""
    same_env = [entry for entry in table_entries if entry.row["env"] == ours.row["env"] and entry is not ours]
    return [entry for entry in same_env if not entry.row["side"].startswith("tandemrl")]


def _median(entry: Entry, figure: str) -> float:
    value = entry.figures[figure]["median"]
    return math.inf if value is None else value


def _origin(run: Run) -> Run:
    return {name: run[name] for name in ("seed", "machine", "versions", "date")}
