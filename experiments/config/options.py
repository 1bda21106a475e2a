"""Options: reading their names, types and help from a dataclass, and converting values as people type them."""

import ast
import dataclasses
import inspect
import math
import numbers
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

from tandemrl._errors import InputError, refuse_file_as_module, unknown

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "dict": "a table of names and values",
}
_TO_MLFLOW = "Runs are tracked in MLflow, not Weights & Biases:"
_NO_HUB = "Nothing is uploaded to the Hugging Face Hub. --save-model writes the file, and MLflow stores the policy."
_REPLACED = {
    "wandb_project_name": f"{_TO_MLFLOW} set MLFLOW_EXPERIMENT_NAME to name the experiment.",
    "wandb_entity": f"{_TO_MLFLOW} set MLFLOW_TRACKING_URI to choose your team's server.",
    "upload_model": _NO_HUB,
    "hf_entity": _NO_HUB,
    **dict.fromkeys(("minibatch_size", "num_iterations"), "It follows from the other flags, as it does in CleanRL."),
}


@dataclass(frozen=True, kw_only=True)
class Option:
    """One setting, which can be given as a flag, as a key in a config file, or as a keyword in Python."""

    name: str
    kind: str
    """int, float, bool, str or dict. Values of any other kind are passed on unchecked."""
    default: Any = None
    help: str = ""
    choices: tuple[Any, ...] = ()
    optional: bool = False
    many: bool = False
    """Whether the value is a tuple of `kind`."""

    @property
    def flag(self) -> str:
        """The option's name on the command line."""
        return "--" + self.name.replace("_", "-")

    def convert(self, value: Any) -> Any:
        """`value`, from a flag, a TOML file or Python, in this option's type."""
        value = as_builtin(value)
        if self.optional and (value is None or (isinstance(value, str) and value.lower() == "none")):
            return None
        if not self.many:
            return self._convert_one(value)
        items: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
        if all(isinstance(item, str) for item in items) and self.kind != "str":
            items = " ".join(items).strip("[]() ").replace(",", " ").split()
        if self.optional and [str(item).lower() for item in items] == ["none"]:
            return None
        return tuple(self._convert_one(item) for item in items)

    def _convert_one(self, value: Any) -> Any:
        if self.choices:
            for choice in self.choices:
                if str(choice).lower() == str(value).lower():
                    return choice
            raise unknown(self.name, value, map(str, self.choices))
        if self.name == "network" and callable(value):
            return value
        if self.name in ("network", "sampler") and isinstance(value, str):
            refuse_file_as_module(value)
        if self.name == "env_id" and (callable(value) or hasattr(value, "step")):
            raise InputError(
                "env_id takes a name, not the env itself, since the run's config.toml has to record it. Give "
                "'module:name' of a class or function that returns the env. Or call tandemrl.register('Mine-v0', ...) "
                "with that class or function, and give 'Mine-v0'."
            )
        try:
            return _as_kind(self.kind, value)
        except (ValueError, InvalidOperation, OverflowError):
            raise InputError(f"{self.name} must be {_EXPECTED[self.kind]}, not {value!r}.") from None


def as_builtin(value: Any) -> Any:
    """`value` with Python's own types for any other mapping, sequence or array in it, such as Hydra's or NumPy's."""
    if isinstance(value, Mapping):
        return {key: as_builtin(item) for key, item in value.items()}
    if isinstance(value, Set | Sequence | ValuesView | Iterator) and not isinstance(value, str | bytes):
        if hasattr(type(value), "_fields"):
            return value
        return (tuple if isinstance(value, tuple) else list)(map(as_builtin, value))
    return value.tolist() if hasattr(type(value), "tolist") else value


def _as_kind(kind: str, value: Any) -> Any:
    """`value` as the type that `kind` names. It raises ValueError if that would change its meaning."""
    numeric = isinstance(value, str | numbers.Real) and not isinstance(value, bool)
    if kind == "int" and numeric:
        exact = Decimal(str(value))
        if exact == exact.to_integral_value() and abs(exact) < 2**63:
            return int(exact)
    elif kind == "float" and numeric and not math.isnan(float(value)):
        return float(value)
    elif kind == "bool" and str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    elif kind == "str" and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    elif kind == "dict" and isinstance(value, dict):
        table = {str(key).replace("-", "_"): item for key, item in value.items()}
        if len(table) == len(value):
            return table
    elif kind not in _EXPECTED:
        return parse_literal(value) if isinstance(value, str) else value
    raise ValueError(value)


def replaced_option(name: str) -> InputError | None:
    """The error that says what to do instead, if `name` is an option of CleanRL's that tandemrl does not have."""
    advice = _REPLACED.get(name.removeprefix("no_"))
    return InputError(f"Leave out CleanRL's --{name.replace('_', '-')}. {advice}") if advice else None


def parse_literal(text: str) -> Any:
    """The number, boolean or sequence that `text` spells, or else `text`."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def options_in_source(source: bytes) -> dict[str, Option] | None:
    """The options of the `Config` class in `source`, read without running it.

    Returns None if the class has a base or a computed default, since only running the source can tell those.
    """
    classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef) and node.name == "Config"]
    if len(classes) != 1 or classes[0].bases:
        return None
    options = {}
    for name, (node, help) in _fields(classes[0]).items():
        try:
            default = ast.literal_eval(node.value or "")
        except (ValueError, SyntaxError):
            return None
        options[name] = _option(name, node.annotation, default, help)
    return options


def options_in_class(config: type) -> dict[str, Option]:
    """The options of a dataclass: one for each field, inherited ones included."""
    helps: dict[str, str] = {}
    for base in reversed(config.__mro__[:-1]):
        try:
            node = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        except (OSError, TypeError):
            continue
        if isinstance(node, ast.ClassDef):
            helps |= {name: help for name, (_, help) in _fields(node).items() if help}
    options = {}
    for field in dataclasses.fields(config):
        if not field.init:
            continue
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if default is dataclasses.MISSING:
            raise InputError(f"Config.{field.name} needs a default value.")
        text = field.type if isinstance(field.type, str) else inspect.formatannotation(field.type)
        try:
            annotation = ast.parse(text, mode="eval").body
        except SyntaxError:
            annotation = ast.Name("Any")
        options[field.name] = _option(field.name, annotation, default, helps.get(field.name, ""))
    return options


def _fields(config: ast.ClassDef) -> dict[str, tuple[ast.AnnAssign, str]]:
    """Each field of a class by name: its statement, and the docstring under it."""
    fields = {}
    for node, below in zip(config.body, [*config.body[1:], None], strict=True):
        if not (isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)):
            continue
        if "ClassVar" not in ast.unparse(node.annotation):
            text = below.value.value if isinstance(below, ast.Expr) and isinstance(below.value, ast.Constant) else ""
            fields[node.target.id] = node, " ".join(str(text).split())
    return fields


def _option(name: str, annotation: ast.expr, default: Any, help: str) -> Option:
    """The option for a field, judged by the names and constants in its type annotation."""
    nodes = list(ast.walk(annotation))
    names = [node.id for node in nodes if isinstance(node, ast.Name)]
    names += [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    constants = [node.value for node in nodes if isinstance(node, ast.Constant)]
    many = isinstance(default, tuple | list) or "tuple" in names or "list" in names
    # With an alias for a type, the default shows the kind.
    example = default[0] if many and default else default
    kind = next((kind for kind in ("dict", "str", "float", "int", "bool") if kind in names), type(example).__name__)
    return Option(
        name=name,
        kind=kind,
        default=default,
        help=help,
        choices=tuple(value for value in constants if value is not None) if "Literal" in names else (),
        optional=default is None or None in constants or "Optional" in names,
        many=many,
    )
