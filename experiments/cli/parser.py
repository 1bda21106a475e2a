"""An argparse parser that takes flags as people type them, and answers a mistake with one message."""

import argparse
import re
from collections.abc import Iterable
from typing import Any, NoReturn

from tandemrl._errors import InputError, unknown
from tandemrl.experiments.config.options import Option, parse_literal, replaced_option

_METAVARS = {"int": "N", "float": "X", "dict": "K=V"}
_NAMED_METAVARS = {
    **dict.fromkeys(("config", "space"), "FILE"),
    **dict.fromkeys(("run_dir", "study_dir", "init_from", "opponent"), "DIR"),
    **dict.fromkeys(("preset", "study_name", "sampler"), "NAME"),
    "network": "MODULE:CLASS",
    "env_id": "ID",
    "randomize": "K=LOW:HIGH",
    **dict.fromkeys(("checkpoint_every", "eval_every"), "STEPS"),
    "storage": "URL",
    "ray": "ADDRESS",
}
_OTHER_NAMES = {
    "--lr": "--learning-rate",
    "--cuda": "--device",
    "--env": "--env-id",
    "--steps": "--total-timesteps",
    "--frame-skip": "--action-repeat",
}


class Parser(argparse.ArgumentParser):
    """An `ArgumentParser` that raises `InputError`, and takes underscores in flags and `--flag true` as well."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"allow_abbrev": False, **kwargs})

    def error(self, message: str) -> NoReturn:
        """Raises, where argparse would print its usage and exit."""
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def read(self, arguments: list[str]) -> argparse.Namespace:
        """Parses `arguments`. An unknown flag gets an error that suggests the nearest one."""
        tokens = _normalize(arguments)
        flags = [flag for action in self._actions for flag in action.option_strings if flag.startswith("--")]
        for name in (token.partition("=")[0] for token in tokens if token.startswith("--") and token != "--"):
            if name not in flags and not {"-h", "--help"} & set(tokens):
                if (meant := _OTHER_NAMES.get(name)) in flags:
                    raise InputError(f"Unknown flag {name!r}. Did you mean {meant!r}?")
                raise replaced_option(name[2:].replace("-", "_")) or unknown("flag", name, flags)
        tokens = _switches(tokens, flags)
        parsed, extra = self.parse_known_args(tokens)
        if extra:
            self.error(self._describe_extra(extra, tokens, flags))
        return parsed

    def takes_value(self, name: str) -> bool:
        """Whether there is a flag for the option `name`, and it is no switch."""
        return any(action.dest == name and action.nargs != 0 for action in self._actions)

    def _describe_extra(self, extra: list[str], tokens: list[str], flags: list[str]) -> str:
        """What is wrong with arguments that no flag takes, and what was probably meant."""
        words = " ".join(extra)
        given = [token.partition("=")[0] for token in tokens]
        if "--env-id" in flags and "--env-id" not in given and len(extra) == 1 and extra[0][:1].isalpha():
            return f"unexpected argument {words!r}. To name the environment, write --env-id {words}"
        single = {flag for action in self._actions if action.nargs is None for flag in action.option_strings}
        for index, flag in enumerate(tokens):
            if flag in single and tokens[index + 2 : index + 2 + len(extra)] == extra:
                values = f"{tokens[index + 1]} {words}"
                several = f". For several, write {flag}s {values}" if f"{flag}s" in flags else ""
                return f"{flag} takes one value, not {values}{several}"
        return f"unrecognized arguments: {words}"

    def add_options(self, title: str, options: Iterable[Option], description: str | None = None) -> None:
        """Adds a flag for each option. Values stay as text, and a flag that is not given stays out of the result."""
        group = self.add_argument_group(title, description)
        for option in options:
            settings: dict[str, Any] = {"metavar": _NAMED_METAVARS.get(option.name, _METAVARS.get(option.kind))}
            if option.kind == "bool" and not option.many:
                settings = {"action": argparse.BooleanOptionalAction}
            elif option.kind == "dict":
                settings |= {"action": _Pairs, "nargs": "*" if option.optional else "+"}
            elif option.many:
                settings["nargs"] = "*"
            if option.choices:
                settings["metavar"] = "{" + ",".join(map(str, option.choices)) + "}"
            help = _help(option).replace("%", "%%")
            group.add_argument(option.flag, dest=option.name, default=argparse.SUPPRESS, help=help, **settings)


class _Pairs(argparse.Action):
    """Collects NAME=VALUE arguments in a dict."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        pairs = vars(namespace).setdefault(self.dest, {})
        for pair in values:
            key, equals, text = pair.partition("=")
            if not (key and equals):
                raise InputError(f"{flag} takes NAME=VALUE pairs, not {pair!r}.")
            pairs[key] = parse_literal(text)


def _help(option: Option) -> str:
    if option.default in (None, "", {}):
        return option.help
    default = " ".join(map(str, option.default)) if option.many else option.default
    if isinstance(default, bool):
        default = "on" if default else "off"
    return f"{option.help} (default: {default})"


def _switches(tokens: list[str], flags: list[str]) -> list[str]:
    """Rewrites `--track True` as `--track` and `--cuda=False` as `--no-cuda`. CleanRL's older scripts take those."""
    read: list[str] = []
    for token in tokens:
        name, equals, value = token.partition("=")
        for part in (name, value) if equals and f"--no-{name[2:]}" in flags else (token,):
            follows_switch = bool(read) and f"--no-{read[-1][2:]}" in flags
            if not (follows_switch and part.lower() in ("true", "false")):
                read.append(part)
            elif part.lower() == "false":
                read[-1] = f"--no-{read[-1][2:]}"
    return read


def _normalize(arguments: list[str]) -> list[str]:
    """Spells flags with hyphens, and ties a value such as -1e-3, which argparse takes for a flag, to its flag."""
    tokens: list[str] = []
    for token in arguments:
        if token.startswith("--"):
            name, equals, value = token.partition("=")
            tokens.append(name.replace("_", "-") + equals + value)
        elif re.fullmatch(r"-([\d.]+e[-+]?\d+|inf)", token, re.I) and tokens and re.fullmatch(r"--[\w-]+", tokens[-1]):
            tokens[-1] += f"={token}"
        else:
            tokens.append(token)
    return tokens
