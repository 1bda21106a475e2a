"""An env's numeric parameters, and copies of the env that have other values for them.

Setting an attribute is not enough, since `__init__` may have computed others from it. So `__init__` is run again, with
the arguments that the env keeps as attributes of the same names, to see what else changes.
"""

import ast
import copy
import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import cloudpickle
import jax
import numpy as np

from tandemrl._errors import InputError
from tandemrl.jaxenvs.core import Env

_FIXED = ("observation_space", "action_space", "max_episode_steps", "num_agents")
"""What all the envs of a batch share."""
_ABSENT = object()


def parameters_of(env: Env) -> dict[str, Any]:
    """The env's public attributes that hold one number, and such fields of its `params`, if it has those."""
    names = [name for name in dir(env) if not name.startswith("_") and name not in _FIXED]
    candidates = _params_of(env) | {name: inspect.getattr_static(env, name, None) for name in names}
    return {name: value for name, value in candidates.items() if _is_number(value)}


def as_attributes(env: Env, values: Mapping[str, Any]) -> dict[str, Any]:
    """New values of parameters, as new values of the attributes that hold them."""
    fields = {name: value for name, value in values.items() if name in _params_of(env) and not hasattr(env, name)}
    attributes = {name: value for name, value in values.items() if name not in fields}
    if fields:
        params = vars(env)["params"]
        is_tuple = isinstance(params, tuple)
        attributes["params"] = params._replace(**fields) if is_tuple else dataclasses.replace(params, **fields)
    return attributes


def dependents(env: Env, attributes: Mapping[str, Any]) -> set[str]:
    """The other attributes that change if the env is built with these. It raises if a space or the limit is one."""
    name = type(env).__name__
    for attribute in attributes:
        _refuse_class_constants(type(env), attribute)
        _refuse_renamed_argument(env, attribute)
    usual = _built(env, {attribute: getattr(env, attribute) for attribute in attributes})
    changed = _built(env, attributes)
    for fixed in _FIXED:
        if getattr(usual, fixed) != getattr(changed, fixed):
            raise InputError(f"It sets {name}.{fixed}, which must be the same in every episode.")
    others = (vars(usual).keys() | vars(changed).keys()) - {*attributes, *_FIXED, "render"}  # which is never traced
    found = {other for other in others if not _same(vars(usual).get(other), vars(changed).get(other))}
    for attribute in sorted({*found, *attributes}):
        if not _same(getattr(usual, attribute, None), getattr(env, attribute, None)):
            raise InputError(
                f"Building {name} again gives another self.{attribute}, so it is not known what follows from the new "
                "value. Keep each argument of __init__, unchanged, in an attribute of the same name."
            )
    return found


def with_attributes(env: Env, attributes: Mapping[str, Any], dependent: Collection[str]) -> Env:
    """A copy of the env with these attributes, which may be traced, and with the `dependent` ones computed anew."""
    changed = copy.copy(env)
    for name in vars(env).keys() - {"env", *_FIXED}:
        if isinstance(getattr(type(env), name, None), functools.cached_property):
            del vars(changed)[name]
    vars(changed).update(attributes)
    if dependent:
        try:
            with jax.ensure_compile_time_eval():  # Whatever does not follow from a traced value stays concrete.
                built = _built(env, attributes)
        except InputError as error:
            names = ", ".join(f"self.{name}" for name in sorted(dependent))
            raise InputError(
                f"{type(env).__name__}.__init__ computes {names} from it, and cannot run under jax.jit. Compute that "
                "in reset and step instead, with jax.numpy. A value that sets a shape cannot vary at all."
            ) from error
        # `built` stands in for the copy, since one of its attributes may hold a method that is bound to it.
        vars(built).update({name: value for name, value in vars(changed).items() if name not in dependent})
        return built
    return changed


def _built(env: Env, attributes: Mapping[str, Any]) -> Env:
    """What the env's `__init__` makes if these attributes have these values."""
    cls = type(env)
    arguments = _arguments(env, attributes)
    # An attribute that is no argument is held at its value, whatever `__init__` assigns to it.
    held = {name: value for name, value in attributes.items() if name not in arguments.arguments}
    holders = {name: property(lambda self, name=name: held[name], lambda self, value: None) for name in held}  # type: ignore[misc]
    built: Env = object.__new__(type(cls)(cls.__name__, (cls,), holders) if held else cls)  # type: ignore[misc]
    try:
        cls.__init__(built, *arguments.args, **arguments.kwargs)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{cls.__name__}.__init__ raised {type(error).__name__}: {error}") from error
    object.__setattr__(built, "__class__", cls)
    vars(built).update(held)
    return built


def _arguments(env: Env, attributes: Mapping[str, Any]) -> inspect.BoundArguments:
    """The arguments of the env's `__init__`: from `attributes`, or else from the env's own, or else the defaults."""
    signature = inspect.signature(env.__init__)  # type: ignore[misc]
    arguments = signature.bind_partial()
    arguments.apply_defaults()
    for name in signature.parameters:
        value = attributes.get(name, getattr(env, name, _ABSENT))
        if value is not _ABSENT:
            arguments.arguments[name] = value
        elif name not in arguments.arguments:
            raise InputError(
                f"{type(env).__name__} cannot be built again with the new value, since it does not keep the argument "
                f"{name} of its __init__. Add self.{name} = {name}."
            )
    return arguments


def _refuse_renamed_argument(env: Env, attribute: str) -> None:
    """Raises if `attribute` comes from an argument of another name, from which other attributes come too."""
    for name, default in _arguments(env, {}).arguments.items():
        if hasattr(env, name) or not _is_number(default):
            continue
        try:
            usual, changed = vars(_built(env, {})), vars(_built(env, {name: default + 1}))
        except InputError:
            continue
        followers = {other for other in usual if not _same(usual[other], changed.get(other))}
        if {attribute} < followers:
            raise InputError(
                f"{type(env).__name__}.__init__ computes both it and self.{min(followers - {attribute})} from its "
                f"argument {name}. Add self.{name} = {name}, and randomise that."
            )


def _refuse_class_constants(cls: type, attribute: str) -> None:
    """Raises if a class body computes a constant from `attribute`. Unlike `__init__`, it cannot be run again."""
    for base in cls.__mro__:
        if attribute not in vars(base):
            continue
        try:
            body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body  # type: ignore[attr-defined]
        except (OSError, TypeError, SyntaxError):
            continue
        for statement in body:
            value = statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None
            if value and any(isinstance(node, ast.Name) and node.id == attribute for node in ast.walk(value)):
                raise InputError(
                    f"The body of {base.__name__} uses it in `{ast.unparse(statement)}`, which is computed only once. "
                    "If that is a number, compute it in __init__ or in a property."
                )


def _params_of(env: Env) -> dict[str, Any]:
    """The fields of `env.params`, if that is a dataclass or a named tuple, as gymnax's are."""
    params = vars(env).get("params")
    if dataclasses.is_dataclass(params):
        return {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    return params._asdict() if isinstance(params, tuple) and hasattr(params, "_asdict") else {}


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return value.shape == () and value.dtype in (np.float32, np.float64, np.int32, np.int64)
    return isinstance(value, Real) and not isinstance(value, bool)


def _same(first: Any, second: Any) -> bool:
    """Whether two objects of any kind hold the same data. Functions are compared with what they close over."""
    if first is second:
        return True
    try:
        return cloudpickle.dumps(first) == cloudpickle.dumps(second)
    except Exception:  # What cannot be pickled, such as an open file, is taken to differ.
        return False
