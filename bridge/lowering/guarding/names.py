"""What a function's code names: attributes, globals and the modules that it imports."""

import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

READS_EVERY_ATTRIBUTE = frozenset({"vars", "__dict__", "asdict", "astuple", "model_dump"})
"""Code that has one of these names reads attributes without naming them."""

_IMPORTS_BY_STRING = {"modules", "import_module", "__import__"}


class CodeNames(NamedTuple):
    """The names in one function's own code."""

    attributes: frozenset[str]
    """Every name, and every string too, since `getattr` may be given it."""
    globals: frozenset[str]
    imports: frozenset[str]
    affixes: frozenset[str]
    """Strings from which it may build a name for `getattr`, as in `f"lr_{index}"`."""
    has_loop: bool


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> CodeNames:
    """What `code` names, without the functions that are nested in it."""
    constants = [item for value in code.co_consts for item in (value if type(value) in (tuple, frozenset) else [value])]
    strings = {constant for constant in constants if isinstance(constant, str)}
    instructions = list(dis.get_instructions(code))
    imports = {op.argval for op in instructions if op.opname == "IMPORT_NAME"}
    global_names = {op.argval for op in instructions if op.opname.endswith(("_GLOBAL", "_NAME"))} - imports
    affixes = {string for string in strings if len(string) > 1} if "getattr" in global_names else set()
    if any(op.opname == "MATCH_CLASS" for op in instructions):  # a class pattern looks up the names that these list
        strings |= {"__match_args__", "getattr"}
    if "globals" in global_names:
        global_names |= strings
    if _IMPORTS_BY_STRING.intersection(code.co_names):
        imports |= strings | {"__main__"}
    return CodeNames(
        attributes=frozenset({code.co_name, *code.co_names, *strings}),
        globals=frozenset(global_names | imports),
        imports=frozenset(imports),
        affixes=frozenset(affixes),
        has_loop=any("JUMP_BACKWARD" in op.opname for op in instructions),
    )


def imported_modules(names: frozenset[str], package: str | None) -> Iterator[tuple[str, Any]]:
    """The loaded modules that imports of these names can mean, absolute or relative to `package`."""
    parts = package.split(".") if package else []
    for name in sorted(names):
        relative = (".".join(filter(None, [*parts[:depth], name])) for depth in range(len(parts) + 1))
        for candidate in (name.partition(".")[0], *relative):
            if candidate in sys.modules:
                yield candidate, sys.modules[candidate]
