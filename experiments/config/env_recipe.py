"""Which env a run's options describe: an id, its arguments, and the wrappers around it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tandemrl._errors import InputError
from tandemrl.experiments.config.options import parse_literal
from tandemrl.jaxenvs.parameters import integer, interval

Ranges = dict[str, tuple[float, float]]


@dataclass(frozen=True)
class EnvRecipe:
    """All that is needed to build an env, as plain data. The last five fields are the options of those names."""

    env_id: str
    kwargs: dict[str, Any]
    frame_stack: int = 1
    action_repeat: int = 1
    randomize: Ranges = field(default_factory=dict)
    shapes_only: bool = False
    self_play: bool = False

    def __post_init__(self) -> None:
        integer("frame_stack", self.frame_stack, minimum=1)
        integer("action_repeat", self.action_repeat, minimum=1)

    def for_scoring(self, env_id: str | None, kwargs: dict[str, Any] | None) -> "EnvRecipe":
        """The env that a run on this one is scored on, given its `eval_env_id` and `eval_env_kwargs`.

        Another env shares only the wrappers. The same one draws the parameters that it is given no value for.
        """
        if env_id and env_id != self.env_id:
            return replace(self, env_id=env_id, kwargs=kwargs or {}, randomize={})
        ranges = {name: ends for name, ends in self.randomize.items() if name not in (kwargs or {})}
        return replace(self, kwargs=self.kwargs if kwargs is None else kwargs, randomize=ranges)

    def __str__(self) -> str:
        """Its id, with its arguments and ranges."""
        arguments = self.kwargs | {name: ":".join(map(str, ends)) for name, ends in self.randomize.items()}
        return " ".join([self.env_id, *(f"{key}={value}" for key, value in sorted(arguments.items()))])


def as_ranges(given: Mapping[str, Any]) -> Ranges:
    """The value of `randomize`, from ranges written as "8:12", [8, 12] or {low = 8, high = 12}. "none" drops one."""
    ranges = {}
    for name, value in sorted(given.items()):
        if str(value).lower() == "none":
            continue
        ends = value
        if isinstance(value, str):
            ends = [parse_literal(end.strip()) for end in value.split(":")]
        elif isinstance(value, Mapping) and value.keys() == {"low", "high"}:
            ends = value["low"], value["high"]
        if not isinstance(ends, tuple | list) or len(ends) != 2:
            raise InputError(
                f"randomize needs a range for {name}, not {value!r}. Write {name}=LOW:HIGH in a flag, and "
                "[LOW, HIGH] in a config file or in Python."
            )
        ranges[name] = interval(name, ends)
    return ranges
