"""The manual is whole: its reference has every public name and returned class, and its menus have every page."""

import inspect
import pkgutil
import re
import typing
from pathlib import Path

import pytest

import tandemrl

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
ENTRIES = re.findall(r"^::: (\S+)$", PAGE.read_text(), re.MULTILINE)


def own_classes(annotation):
    """The classes of tandemrl that a type names, as `Result` in `Result | list[Result]`."""
    if inspect.isclass(annotation) and annotation.__module__.startswith("tandemrl."):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from own_classes(argument)


def test_every_public_name_has_an_entry_under_its_public_path():
    assert {f"tandemrl.{name}" for name in tandemrl.__all__} - set(ENTRIES) == set()


@pytest.mark.parametrize("path", ENTRIES)
def test_an_entry_names_an_object_with_a_docstring(path):
    assert pkgutil.resolve_name(path).__doc__


def test_every_class_that_a_public_function_returns_has_an_entry():
    documented = [pkgutil.resolve_name(path) for path in ENTRIES]
    returned = set()
    for function in filter(inspect.isfunction, documented):
        annotation = function.__annotations__["return"]
        if isinstance(annotation, str):  # It may name a class that is imported only for type checkers.
            annotation = eval(annotation, {entry.__name__: entry for entry in documented} | function.__globals__)
        returned.update(own_classes(annotation))
    assert {"Result", "Scores", "Study", "Jitted"} <= {cls.__name__ for cls in returned}
    assert [cls for cls in returned if cls not in documented] == []


def test_every_page_is_in_the_sites_menu_and_two_clicks_from_the_readme():
    root = PAGE.parents[1]
    pages = {page.relative_to(PAGE.parent).as_posix() for page in PAGE.parent.rglob("*.md")}
    assert pages - set(re.findall(r"[\w/-]+\.md", (root / "mkdocs.yml").read_text())) == set()
    listed = set(re.findall(r"\(docs/([\w/-]+\.md)", (root / "README.md").read_text()))
    linked = {page for name in listed for page in re.findall(r"\(([\w/-]+\.md)", (PAGE.parent / name).read_text())}
    assert pages - listed - linked == set()
