"""Finds what the modules of a package define, so that a new family or syntax is one file and no entry in a list."""

import importlib
import pkgutil
from types import ModuleType
from typing import TypeVar

T = TypeVar("T")


def modules_of(package: str) -> list[ModuleType]:
    """Imports the modules that lie directly in the package of this name. Its subpackages are left alone."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return [importlib.import_module(f"{package}.{module.name}") for module in found if not module.ispkg]


def subclasses_in(package: str, base: type[T], attribute: str) -> list[type[T]]:
    """Returns the subclasses of `base` that the package's modules define, and that set `attribute` themselves."""
    return [
        value
        for module in modules_of(package)
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, base)
        if value.__module__ == module.__name__ and attribute in vars(value)
    ]
