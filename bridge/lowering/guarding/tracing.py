"""Sees which Python functions a recorded call runs, and hands each to the search before its body starts.

It uses `sys.settrace`, so it sees constructors, callbacks and hooks that only a library calls. A debugger's or a
coverage tool's trace function is set aside meanwhile.
"""

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

import gymnasium
import torch

from tandemrl._errors import LoweringError
from tandemrl.bridge.lowering.capture.dispatch_mode import Recorder
from tandemrl.bridge.lowering.guarding.guards import SCALARS
from tandemrl.bridge.lowering.guarding.names import READS_EVERY_ATTRIBUTE, names_in
from tandemrl.bridge.lowering.guarding.search import Search
from tandemrl.bridge.lowering.source import Origin, describe_line, is_bridge, origin_of_code

Result = TypeVar("Result")
_Handler = Callable[[FrameType], Any]

# What these do cannot reach the function's results, and their state changes all the time.
_UNTRACED_PACKAGES = {"importlib", "_frozen_importlib", "logging", "warnings", "_py_warnings", "traceback", "linecache"}
_COPY_EVERY_ATTRIBUTE = {"copy", "dataclasses"}
_HAND_OVER_WORK = {
    "threading": {"Thread.start", "Thread.join", "Condition.wait"},
    "queue": {"Queue.put", "Queue.get"},
    "concurrent.futures.thread": {"ThreadPoolExecutor.submit"},
    "concurrent.futures.process": {"ProcessPoolExecutor.submit"},
    "multiprocessing.pool": {"Pool.apply_async", "Pool._map_async", "Pool.imap", "Pool.imap_unordered"},
}


@dataclass
class Loop:
    """A Python loop that a recording unrolled."""

    source: str
    turns: int = 0
    """How many of its turns added ops."""
    ops: int = 0


class Tracer:
    """Traces the calls that make one recording. Trace two, so that it can tell which objects outlive a call."""

    def __init__(self, search: Search) -> None:
        self.loops: dict[tuple[int, int], Loop] = {}
        """Those of the latest call, by their code and line."""
        self._search = search
        self._handlers: dict[int, _Handler] = {}
        self._codes: list[CodeType] = []  # kept alive, so that no other takes the same id
        self._nested: set[int] = set()
        self._imports: list[tuple[frozenset[str], dict[str, Any]]] = []
        self._methods: set[tuple[int, int]] = set()
        self._closures: list[FrameType] = []
        self._passed: dict[int, Any] = {}
        self._passed_before: dict[int, Any] = {}
        self._paused = False
        self._error: Exception | None = None
        self._recorder: Recorder
        self._after_search: Callable[[], None]

    def run(self, function: Callable[[], Result], recorder: Recorder, after_search: Callable[[], None]) -> Result:
        """Calls `function` under the trace. `after_search` is called whenever the search may have found more."""
        self._recorder = recorder
        self._after_search = after_search
        self.loops = {}
        collects_garbage = gc.isenabled()
        gc.disable()  # finalizers would be taken for code that the function runs
        try:
            with torch.autograd.set_multithreading_enabled(False):  # a GPU's backward pass has threads of its own
                return sys.call_tracing(self._traced, (function,))  # this works at a debugger's prompt too
        finally:
            if collects_garbage:
                gc.enable()

    def search_further(self) -> None:
        """Searches from what the finished call has shown: the modules that it loaded and the closures that it ran."""
        for names, module_globals in self._imports:
            self._search.add_imports(names, module_globals)
        for frame in self._closures:
            # Only a frame that has ended gives up its function, and only to the garbage collector.
            for held in gc.get_referents(frame):
                if type(held) is FunctionType and held.__code__ is frame.f_code:
                    self._search.add_root(held.__name__, held)
        self._closures = []
        self._passed_before = self._passed
        self._passed = {}

    def _traced(self, function: Callable[[], Result]) -> Result:
        previous = sys.gettrace()
        on_call = self._on_call
        sys.settrace(on_call)
        try:
            result = function()
        finally:
            replaced = sys.gettrace() is not on_call
            sys.settrace(previous)
            if self._error is not None:  # the function may have swallowed it
                raise self._error
        if replaced:
            raise LoweringError(
                "Cannot lower a function while a debugger steps through it. Set TANDEMRL_JIT=0 to debug it in torch."
            )
        return result

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._paused:
            return None
        try:
            handler = self._handlers.get(id(frame.f_code)) or self._meet(frame)
            return handler(frame)
        except Exception as error:
            self._error = error
            raise

    def _meet(self, frame: FrameType) -> _Handler:
        """Searches a function that runs for the first time, and decides what each of its calls needs."""
        code = frame.f_code
        module = str(frame.f_globals.get("__name__"))
        origin = origin_of_code(code, frame.f_globals)
        handler: _Handler
        if origin is Origin.FOUNDATION and is_bridge(module):
            handler = self._pause if code.co_name in ("__torch_dispatch__", "untraced") else _ignore
        elif origin is Origin.FOUNDATION and module.startswith("torch._library"):  # it consults growing registries
            handler = _ignore
        elif origin is Origin.FOUNDATION and module.partition(".")[0] in _UNTRACED_PACKAGES:
            handler = self._pause
        elif origin is Origin.FOUNDATION and code.co_qualname in _HAND_OVER_WORK.get(module, ()):
            self._recorder.refuse(
                f"{code.co_qualname}",
                "only what the calling thread computes is recorded. Do that work in this thread, or outside the "
                "function and pass its result in.",
            )
        elif code.co_name in ("write", "flush") and _first_argument(frame) in (sys.stdout, sys.stderr):
            handler = self._pause  # in a notebook, `print` runs Python code
        else:
            self._search.add_code(code, frame.f_globals, origin)
            self._after_search()
            self._nested.update(id(constant) for constant in code.co_consts if type(constant) is CodeType)
            if origin is Origin.FOUNDATION:
                handler = self._in_foundation if code.co_argcount else _ignore
            else:
                handler = self._in_user_code if origin is Origin.USER else self._in_package
                self._imports.append((names_in(code).imports, frame.f_globals))
        self._codes.append(code)
        self._handlers[id(code)] = handler
        return handler

    def _pause(self, frame: FrameType) -> Any:
        """Ignores everything until `frame` returns."""

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "return":
                self._paused = False
            return on_event

        self._paused = True
        frame.f_trace_lines = False
        return on_event

    def _in_foundation(self, frame: FrameType) -> None:
        """A foundation names far too much to guard it on every object. Its names count on its first argument alone."""
        code = frame.f_code
        owner = _first_argument(frame)
        if code.co_name == "sample" and isinstance(owner, gymnasium.Space):
            self._search.add_sampled(owner)
        if self._search.has_found(owner) and (id(code), id(owner)) not in self._methods:
            self._methods.add((id(code), id(owner)))
            copies = frame.f_globals.get("__name__") in _COPY_EVERY_ATTRIBUTE
            self._search.add_attributes(owner, None if copies else code.co_names)
            self._after_search()

    def _in_package(self, frame: FrameType) -> Any:
        code = frame.f_code
        names = names_in(code)
        if code.co_argcount:
            owner = _first_argument(frame)
            if not READS_EVERY_ATTRIBUTE.isdisjoint(names.attributes):
                self._search.add_attributes(owner, None)
            if code.co_varnames[0] in ("self", "cls") and id(code) not in self._nested:
                kind = owner if isinstance(owner, type) else type(owner)
                self._search.add_root(kind.__name__, kind)
        if "getattr" in names.attributes or code.co_name == "__getattr__":
            self._search.add_names([value for value in frame.f_locals.values() if type(value) is str])
        self._after_search()
        return self._count_turns(frame) if names.has_loop else None

    def _in_user_code(self, frame: FrameType) -> Any:
        """Also finds what the search cannot reach, such as a callback that C code holds."""
        code = frame.f_code
        if code.co_freevars and id(code) not in self._nested:
            self._closures.append(frame)
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            value = frame.f_locals.get(name)
            if not issubclass(type(value), (*SCALARS, torch.Tensor)):
                self._passed[id(value)] = value
                if id(value) in self._passed_before:  # so neither call made it
                    self._search.add_root(name, value)
        return self._in_package(frame)

    def _count_turns(self, frame: FrameType) -> Any:
        """A trace function that counts the ops which each loop of `frame` records."""
        code = frame.f_code
        nodes = self._recorder.nodes
        position = -1
        ops_at: dict[int, int] = {}  # by line, when it was last reached

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal position
            if event == "line":
                line = frame.f_lineno
                added = len(nodes) - ops_at.get(line, len(nodes))
                if frame.f_lasti <= position and added:
                    loop = self.loops.setdefault((id(code), line), Loop(describe_line(code.co_filename, line)))
                    loop.turns += 1
                    loop.ops += added
                position = frame.f_lasti
                ops_at[line] = len(nodes)
            return on_event

        return on_event


def _ignore(frame: FrameType) -> None:
    return None


def _first_argument(frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
