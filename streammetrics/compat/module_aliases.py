"""Aliases torchmetrics' modules and names under this package, substituting the compat implementations."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PACKAGE = "streammetrics.compat"
_replacements: dict[int, Any] = {}  # by the original's `id`, since other domains reuse some names


def register_replacement(original: Any, replacement: Any) -> None:
    _replacements[id(original)] = replacement


def make_fallback_getattr(module_name: str) -> Callable[[str], Any]:
    """Return a module `__getattr__` that looks names up in the torchmetrics module `module_name`."""

    def get_attribute(name: str) -> Any:
        # Forwarding `__path__` or `__file__` would make the import system treat the alias as the original module.
        if name.startswith("__") and name not in {"__all__", "__version__"}:
            raise AttributeError(name)
        value = getattr(importlib.import_module(module_name), name)
        if isinstance(value, ModuleType) and value.__name__.startswith("torchmetrics."):
            return sys.modules.get(PACKAGE + value.__name__.removeprefix("torchmetrics"), value)
        return _replacements.get(id(value), value)

    return get_attribute


class AliasFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports an alias for each torchmetrics module that has no file in this package."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname.startswith(f"{PACKAGE}.") and importlib.util.find_spec(_to_torchmetrics_name(fullname)):
            return ModuleSpec(fullname, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        importlib.import_module(_to_torchmetrics_name(module.__name__))
        module.__getattr__ = make_fallback_getattr(_to_torchmetrics_name(module.__name__))  # type: ignore[method-assign]
        self.alias_loaded_modules()

    def alias_loaded_modules(self) -> None:
        """Alias the loaded modules now. Importing `accuracy` later would shadow its package's function of that name."""
        for original_name in list(sys.modules):
            alias_name = PACKAGE + original_name.removeprefix("torchmetrics")
            if original_name.startswith("torchmetrics.") and alias_name not in sys.modules:
                module = sys.modules[alias_name] = importlib.util.module_from_spec(
                    ModuleSpec(alias_name, self, is_package=True)
                )
                module.__getattr__ = make_fallback_getattr(original_name)  # type: ignore[method-assign]


def _to_torchmetrics_name(alias_name: str) -> str:
    return "torchmetrics" + alias_name.removeprefix(PACKAGE)


def install_aliases() -> None:
    """Install the import hook. Call it after the modules that have a file in this package are loaded."""
    sys.meta_path.append(finder := AliasFinder())
    finder.alias_loaded_modules()
