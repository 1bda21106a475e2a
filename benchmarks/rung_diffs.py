"""The porting guide's diffs, made from the scripts in examples/porting/ so that they cannot drift from them."""

import difflib
import re

from venvs import ROOT

EXAMPLES = ROOT / "examples" / "porting"
RUNGS = {2: ("1_envs", "2_collector"), 3: ("2_collector", "3_jit")}


def diff(before: str, after: str) -> str:
    """What changes from one script to the next, below their imports, as a Markdown block."""
    texts = ((EXAMPLES / f"{name}.py").read_text(encoding="utf-8") for name in (before, after))
    old, new = (list(filter(None, text.partition("import tandemrl\n")[2].splitlines())) for text in texts)
    _, _, _, *lines = difflib.unified_diff(old, new, n=1, lineterm="")  # The first three name files and line numbers.
    return "\n".join(["```diff", *(re.sub(r"^@@.*", " ...", line) for line in lines), "```"])


def regions() -> dict[str, str]:
    """The diff of DQN's second and third rung, by the name of its region."""
    return {f"dqn-rung{rung}": diff("dqn" + before, "dqn" + after) for rung, (before, after) in RUNGS.items()}
