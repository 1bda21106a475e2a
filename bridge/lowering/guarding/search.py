"""Finds the Python values that a function reads, from the code that really runs.

`tracing.py` reports each function just before its body runs. The search then guards the globals and closure variables
that it names, and those attributes of the objects found so far that it names. So a step counter that no running code
mentions is not guarded, and every value is seen before the function can change it.
"""

import contextvars
import logging
import operator
import random
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from tandemrl._errors import LoweringError
from tandemrl.bridge.interop import trees
from tandemrl.bridge.lowering.capture import optimizers, torch_compat
from tandemrl.bridge.lowering.guarding import holders
from tandemrl.bridge.lowering.guarding.guards import MISSING, SCALARS, Guard, Guards, Role
from tandemrl.bridge.lowering.guarding.holders import Scope
from tandemrl.bridge.lowering.guarding.names import READS_EVERY_ATTRIBUTE, imported_modules, names_in
from tandemrl.bridge.lowering.source import Origin, is_bridge, origin_of_class, origin_of_code, origin_of_module

_MODULE_STATE = {"training", *torch_compat.MODULE_STATE}
_MODULE_PLUMBING = set(vars(nn.Module())) - _MODULE_STATE
_OPTIMIZER_PLUMBING = {"param_groups", "defaults", "step"}
_MOST_VALUES = 50_000  # that one function's names may lead to


class Search:
    """The search for one recording's guards. It starts from `roots`, which are values by their names."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.roots = roots
        self.guards = Guards()
        self.unguarded: list[str] = []
        """The paths of values that are too large to guard."""
        self.links: list[Guard] = []
        """Guards that are never tested, on the libraries' functions and modules through which the search has gone."""
        self.accepted: list[Guard] = []
        """The guards whose change was accepted last."""
        self._user_names: set[str] = set()
        self._names = {"forward", "__wrapped__"}  # the user's and the packages'
        self._strings: set[str] = set()
        self._affixes: tuple[str, ...] = ()
        self._guard_all = False
        self._seen: dict[int, tuple[str, Any]] = {}
        self._scopes: dict[int, Scope] = {}
        self._lookups: list[Callable[[], None]] = []  # run again whenever there are new names
        self._own_lookups: dict[int, Callable[[Iterable[str] | None], None]] = {}
        self._optimizer_states: tuple[str, ...] = ()  # how the paths of their tensors begin
        self._ran: dict[int, Origin] = {}
        self._waiting: dict[int, list[types.FunctionType]] = {}  # by their code, which has not run
        self._queue: deque[tuple[str, Any, Role]] = deque()
        for path, value in roots.items():
            self.add_root(path, value)

    def moved(
        self, roots: dict[str, Any], guards: Guards, links: list[Guard], counterparts: Mapping[int, Any]
    ) -> "Search":
        """This search as it would have ended on other objects, which are given by the ids of those that it found."""
        search = Search({})
        search.roots, search.guards, search.unguarded = roots, guards, self.unguarded
        search.links = links
        search._optimizer_states = self._optimizer_states
        moved = ((path, counterparts.get(key, value)) for key, (path, value) in self._seen.items())
        search._seen = {id(found[1]): found for found in moved}
        return search

    def add_root(self, path: str, value: Any) -> None:
        """Searches from a value that was there before the call."""
        if id(value) not in self._seen:
            self._queue.append((path, value, Role.STATE))
            self._run()

    def add_code(self, code: types.CodeType, module_globals: dict[str, Any], origin: Origin) -> None:
        """Guards what a function names. Call it before the function first runs."""
        self._ran[id(code)] = origin
        self._seen[id(code)] = (code.co_name, code)
        scope = self._module_scope(module_globals, origin)
        if origin is Origin.FOUNDATION:
            self._follow(scope, module_globals.keys() & code.co_names)
            self._run()
            return
        names = names_in(code)
        if origin is Origin.USER:
            self._user_names |= names.attributes
            self._affixes += tuple(names.affixes)
            self._guard_all |= not READS_EVERY_ATTRIBUTE.isdisjoint(names.attributes)
        self._names |= names.attributes
        self._follow(scope, names.globals if origin is Origin.USER else names.globals & module_globals.keys())
        self.add_imports(names.imports, module_globals)
        for function in self._waiting.pop(id(code), ()):
            self._follow_closure(function, origin)
        self._run(new_names=True)

    def add_imports(self, names: frozenset[str], module_globals: dict[str, Any]) -> None:
        """Searches the modules that a function imports, as far as they are loaded."""
        for name, module in imported_modules(names, module_globals.get("__package__")):
            self.add_root(name, module)

    def add_names(self, names: Iterable[str]) -> None:
        """Guards the attributes with these names, which a function was given and may pass to `getattr`."""
        if not self._names.issuperset(names):
            self._names.update(names)
            self._run(new_names=True)

    def add_attributes(self, owner: Any, names: Iterable[str] | None) -> None:
        """Guards some attributes, or with `None` all, of one object that the search has found."""
        lookup = self._own_lookups.get(id(owner))
        if lookup is not None:
            lookup(names)
            self._run()

    def add_sampled(self, space: gymnasium.Space[Any]) -> None:
        """Notes the random generator of a space that is about to be sampled."""
        path, _ = self._seen.get(id(space), (str(space), space))
        self.add_root(path, space.np_random)

    def has_found(self, value: Any) -> bool:
        """Whether the search has come to this object."""
        return id(value) in self._seen

    def accept(self, changed: list[Guard]) -> None:
        """Expects the present values of these guards from now on, and searches them."""
        self.accepted = changed
        for guard in changed:
            self.guards.accept(guard)
            self._queue.append((guard.path, guard.value, guard.role))
        if changed:
            self._run(new_names=True)

    def accept_caches(self) -> str | None:
        """Accepts what libraries have changed. Returns the path of a value of the user's that has changed, if any."""
        if self.guards.changed() is None:
            return None
        self.accept([guard for guard in self.guards.broken() if guard.role is not Role.STATE])
        return self.guards.changed()

    def _run(self, new_names: bool = False) -> None:
        if not new_names and not self._queue:
            return
        budget = _MOST_VALUES
        with torch_compat.without_function_modes(), torch_compat.without_dispatch_modes():
            while new_names or self._queue:
                if new_names:
                    for lookup in self._lookups:
                        lookup()
                while self._queue and budget:
                    budget -= 1
                    self._visit(*self._queue.popleft())
                if self._queue:
                    self.unguarded.append(f"{self._queue[0][0]} and what lies beyond it")
                    self._queue.clear()
                    return
                new_names = "getattr" in self._names and not self._strings <= self._names
                if new_names:
                    self._names |= self._strings

    def _guard(self, guard: Guard) -> None:
        self._queue.append((guard.path, self.guards.add(guard), guard.role))

    def _link(self, guard: Guard) -> None:
        self.links.append(guard)
        self._queue.append((guard.path, guard.value, guard.role))

    def _on_new_names(self, lookup: Callable[[], None]) -> None:
        self._lookups.append(lookup)
        lookup()

    def _follow(self, scope: Scope, names: Iterable[str]) -> None:
        for name in sorted(set(names) - scope.followed, key=str):
            scope.followed.add(name)
            path = f"{scope.prefix}{name}"
            value = scope.values.get(name, MISSING)
            is_code = callable(value) or isinstance(value, types.ModuleType | property | classmethod)
            if scope.owner is Origin.FOUNDATION:
                # Its dicts and sets are registries and caches, but for those of hooks.
                is_registry = isinstance(value, dict | set) and not name.endswith("hooks")
                if isinstance(value, types.ModuleType) and name in self._user_names:
                    self._link(holders.variable_guard(path, Role.INTERNAL, scope.holder, name))
                elif not is_code and not is_registry and not name.startswith("__"):
                    self._guard(holders.variable_guard(path, Role.INTERNAL, scope.holder, name))
            elif scope.owner is Origin.PACKAGE and is_code:
                self._link(holders.variable_guard(path, scope.role, scope.holder, name))
            else:
                role = Role.STATE if name in self._user_names or name in _MODULE_STATE else scope.role
                guard = holders.variable_guard(path, role, scope.holder, name)
                is_private = isinstance(scope.holder, type) or name.startswith("_")
                is_unnamed = scope.owner is Origin.PACKAGE and name not in self._user_names
                if is_unnamed and is_private and not holders.is_plain_data(value):
                    self.guards.add(guard)  # a package's machinery, such as a parser's tables, is not searched
                else:
                    self._guard(guard)

    def _follow_named(self, scope: Scope) -> None:
        """Follows the scope's values that running code names, now or later, and guards against new ones."""
        values = scope.values
        self._on_new_names(lambda: self._follow(scope, values.keys() & self._names))
        if scope.owner is Origin.FOUNDATION:
            return
        self._on_new_names(lambda: self._follow(scope, filter(self._may_be_built, values) if self._affixes else ()))
        known, path = frozenset(values), f"a new attribute of {scope.prefix[:-1]}"

        def guard_against(names: set[str], role: Role) -> None:
            self.guards.add(holders.new_names_guard(path, role, scope.holder, known, names))

        # Importing a submodule adds it to its package.
        guard_against(self._user_names, Role.CACHE if "__path__" in known else Role.STATE)
        guard_against(self._names, Role.INTERNAL if scope.role is Role.INTERNAL else Role.CACHE)

    def _may_be_built(self, name: object) -> bool:
        return isinstance(name, str) and (name.startswith(self._affixes) or name.endswith(self._affixes))

    def _module_scope(self, variables: dict[str, Any], origin: Origin) -> Scope:
        if id(variables) not in self._scopes:
            prefix = "" if origin is Origin.USER else f"{variables.get('__name__')}."
            role = Role.STATE if origin is Origin.USER else Role.CACHE
            self._scopes[id(variables)] = Scope(prefix, variables, role, origin)
        return self._scopes[id(variables)]

    def _visit(self, path: str, value: Any, role: Role) -> None:
        kind = type(value)  # `isinstance` would believe a proxy's `__class__`
        if kind is str and role is not Role.INTERNAL and value.isidentifier():
            self._strings.add(value)
        if issubclass(kind, torch.Tensor) and len(path) < len(self.guards.tensors.get(value, "")):
            self.guards.tensors[value] = path  # the shortest name is the most likely to be the user's own
        if issubclass(kind, SCALARS) or value is MISSING or id(value) in self._seen:
            return
        self._seen[id(value)] = (path, value)
        if issubclass(kind, torch.Tensor):
            self._visit_tensor(path, value, role)
        elif issubclass(kind, (np.ndarray, *holders.BUFFERS)):
            guard = holders.bytes_guard(path, role, value)
            if guard is None:
                self.unguarded.append(path)
            else:
                self.guards.add(guard)
        elif issubclass(kind, np.random.Generator | np.random.RandomState | random.Random | torch.Generator):
            if kind is not random.SystemRandom and value is not torch.default_generator:
                self.guards.add_generator(path, value)
        elif issubclass(kind, TensorDictBase):
            self.guards.add(holders.tensordict_guard(path, role, value))
            self._queue.extend((f"{path}[{key!r}]", item, role) for key, item in value.items())
        elif issubclass(kind, dict | list | tuple | set | frozenset | deque | types.MappingProxyType):
            self._visit_container(path, value, role)
        elif issubclass(kind, types.ModuleType):
            origin = origin_of_module(value)
            scope = self._module_scope(vars(value), origin)
            self._follow_named(Scope(f"{path}.", scope.holder, scope.role, origin, followed=scope.followed))
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind is contextvars.ContextVar:
            self._guard(holders.result_guard(path, role, value, contextvars.ContextVar.get, MISSING))
        elif issubclass(kind, torch.jit.ScriptModule):
            for guard in holders.script_guards(path, role, value):
                self._guard(guard)
        elif issubclass(kind, torch.optim.Optimizer) and optimizers.is_followed(value):
            self._visit_optimizer(path, value)
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif kind is operator.attrgetter:
            self._strings.update(part for name in value.__reduce__()[1] for part in name.split("."))
            self._names.add("getattr")
        elif issubclass(kind, holders.WRAPPERS):
            self._queue.extend((name, part, role) for name, part in holders.wrapped_parts(path, value).items())
        elif not issubclass(kind, logging.Logger):
            self._visit_object(path, value, role)

    def _visit_tensor(self, path: str, tensor: torch.Tensor, role: Role) -> None:
        if nn.parameter.is_lazy(tensor):
            raise LoweringError(f"Cannot lower `{path}`, which has no shape yet. Call its module once first.")
        for guard in holders.tensor_guards(path, role, tensor, only_memory=path.startswith(self._optimizer_states)):
            self.guards.add(guard)
        if tensor.layout == torch.strided:
            self.guards.tensors[tensor] = path
        if tensor.requires_grad and tensor.is_leaf:
            self.guards.parameters.append(tensor)
            for hooks in torch_compat.TENSOR_HOOKS:
                self._guard(holders.result_guard(f"a hook of {path}", role, tensor, getattr, hooks))
        if vars(tensor):
            self._follow_named(Scope(f"{path}.", vars(tensor), role))

    def _visit_container(self, path: str, container: Any, role: Role) -> None:
        if origin_of_class(type(container)) is not Origin.FOUNDATION:
            self._visit_object(path, container, role)
        if holders.is_too_large(path, len(container), holders.LARGEST_CONTAINER):
            self.guards.add(holders.measure_guard(path, role, container, "__len__"))
            self.unguarded.append(path)
            return
        if not isinstance(container, tuple | frozenset):
            self.guards.add(holders.container_guard(path, role, container))
        if not isinstance(container, Mapping):
            self._queue.extend((f"{path}[{index}]", item, role) for index, item in enumerate(container))
            return
        owner, _, name = path.rpartition(".")
        for key, item in dict.items(container) if isinstance(container, dict) else container.items():
            if name in ("_modules", "_parameters", "_buffers"):  # a module offers these items as its attributes
                self._queue.append((f"{owner}.{key}", item, role))
            elif isinstance(key, SCALARS):
                self._queue.append((f"{path}[{key!r}]", item, role))
            else:
                self._queue.extend([(f"{path}[...]", item, role), (f"a key of {path}", key, role)])

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        origin = origin_of_code(code, function.__globals__)
        if origin is Origin.FOUNDATION:  # a wrapper, such as that of torch.no_grad(), holds the user's function
            held = [holders.cell_guard("", Role.STATE, cell).value for cell in function.__closure__ or ()]
            self._queue.extend((code.co_name, value, Role.STATE) for value in filter(callable, held))
            return
        if origin is Origin.USER:
            self._follow_named(Scope(f"{code.co_name}.", vars(function), Role.STATE))
        if id(code) in self._ran:
            self._follow_closure(function, origin)
        else:
            self._waiting.setdefault(id(code), []).append(function)

    def _follow_closure(self, function: types.FunctionType, origin: Origin) -> None:
        code = function.__code__
        role = Role.STATE if origin is Origin.USER else Role.CACHE
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = (name, cell)
                self._guard(holders.cell_guard(name, role, cell))
        for defaults in (function.__defaults__, function.__kwdefaults__):
            self._queue.append((f"a default of {code.co_name}", defaults, role))
        if origin is Origin.USER:  # a notebook's autoreload replaces it
            self.guards.add(holders.result_guard(f"the code of {code.co_name}", role, function, getattr, "__code__"))

    def _visit_class(self, kind: type) -> None:
        origin = origin_of_class(kind)
        if origin is not Origin.FOUNDATION:
            role = Role.STATE if origin is Origin.USER else Role.CACHE
            self._follow_named(Scope(f"{kind.__name__}.", kind, role, origin))
            self._queue.extend((base.__name__, base, role) for base in kind.__bases__)

    def _visit_optimizer(self, path: str, optimizer: torch.optim.Optimizer) -> None:
        """The lowered step follows the hyperparameters by itself. They need guards only if the function reads them."""
        self._queue.append((path, type(optimizer), Role.STATE))
        scope = Scope(f"{path}.", vars(optimizer), Role.STATE, followed=set(_OPTIMIZER_PLUMBING))
        self._optimizer_states += (f"{path}.state[",)
        self._follow(scope, ["state", *torch_compat.OPTIMIZER_HOOKS])
        self._on_new_names(lambda: self._follow(scope, scope.values.keys() & self._names))
        self.guards.add(holders.result_guard(f"{path}.param_groups", Role.STATE, optimizer, optimizers.groups))
        groups = []
        for group in optimizer.param_groups:
            self.guards.add(holders.result_guard(f"{path}.param_groups", Role.STATE, group, optimizers.structure))
            groups.append(Scope(f"{path}.param_groups.", group, Role.STATE))
            self._follow(groups[-1], ["params"])

        def follow_hyperparameters() -> None:
            for group_scope in groups if "param_groups" in self._names else ():
                self._follow(group_scope, group_scope.values.keys() & self._names)

        self._on_new_names(follow_hyperparameters)

    def _visit_object(self, path: str, value: Any, role: Role) -> None:
        kind = type(value)
        attributes = trees.instance_dict(value)
        if is_bridge(kind.__module__):
            self._queue.append((path, attributes.get("__wrapped__"), role))
            spaces = {name: part for name, part in attributes.items() if isinstance(part, gymnasium.Space)}
            self._queue.extend((f"{path}.{name}", space, role) for name, space in spaces.items())
            return
        self._queue.append((path, kind, role))
        internal = role is Role.INTERNAL
        # Torch's code is not searched for names, so every attribute of one of its layers or distributions counts.
        # A scheduler is stepped between calls, and is often within reach of a function that never reads it.
        is_torchs = not (internal or issubclass(kind, LRScheduler)) and any(
            str(base.__module__).startswith("torch.") and base is not nn.Module for base in kind.__mro__
        )
        scope = Scope(f"{path}.", attributes, Role.STATE if is_torchs else Role.INTERNAL if internal else Role.CACHE)
        elsewhere = holders.stored_outside_dict(kind)
        if issubclass(kind, threading.local):
            elsewhere |= dict.fromkeys(vars(value), True)

        def follow(names: Iterable[str] | None) -> None:
            names = attributes.keys() - _MODULE_PLUMBING | elsewhere.keys() if names is None else names
            self._follow(scope, attributes.keys() & names)
            for name in sorted(elsewhere.keys() & names):
                self._follow_descriptor(scope, value, name, is_slot=elsewhere.pop(name))

        def follow_named() -> None:
            follow(self._names)
            if self._guard_all and not internal:
                follow(None)

        self._own_lookups[id(value)] = follow
        follow(None if is_torchs else _MODULE_STATE if issubclass(kind, nn.Module) else ())
        follow(holders.arrays_read_by_c(value))
        self._follow_named(scope)
        self._on_new_names(follow_named)

    def _follow_descriptor(self, scope: Scope, owner: Any, name: str, is_slot: bool) -> None:
        role = Role.STATE if name in self._user_names else scope.role
        guard = holders.descriptor_guard(scope.prefix + name, role, owner, name, is_slot)
        if guard is not None:
            self._guard(guard)
