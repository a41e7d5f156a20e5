"""Make sure that a process imports a project's code from the tree that it claims to measure."""

import functools
import importlib.util
import sys
import sysconfig
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from .base_main import ALIAS

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


@functools.cache  # every loaded module is looked at after every case
def twin(path: str | Path, checkout: Path, base: Path) -> Path | None:
    """Map a path in the checkout to the base. Return None for others and for installed packages."""
    path = Path(path).resolve()
    if not path.is_relative_to(checkout) or path.is_relative_to(base):
        return None
    inside = path.relative_to(checkout)
    if {"site-packages", "dist-packages"} & {*inside.parts}:
        return None
    return None if path.is_relative_to(_STANDARD_LIBRARY) else base / inside


class RedirectToBase:
    """An import finder. Whatever an editable install finds in the checkout comes from the base."""

    def __init__(self, checkout: Path, base: Path) -> None:
        self.checkout, self.base = checkout, base

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if not (spec and spec.has_location and spec.origin) or _is_the_meter(name):
            return spec
        if (file := twin(spec.origin, self.checkout, self.base)) is None:
            return spec
        module = file.parent if file.name == "__init__.py" else file.with_suffix("")
        for candidate in (module / "__init__.py", module.with_suffix(".py"), file):
            if candidate.is_file():
                return importlib.util.spec_from_file_location(name, candidate)
        raise ModuleNotFoundError(f"{name} is in the working tree, but not in the base", name=name)


def _is_the_meter(module: str) -> bool:
    """In the base's process, this package has a name of its own, and is the working tree's."""
    return module in ("__main__", "__mp_main__") or module.partition(".")[0] == ALIAS


def stray_import(tree: Path, checkout: Path | None = None) -> str | None:
    """Describe a module of `tree`'s packages that came from elsewhere, or one from `checkout`."""
    packages = {
        file.parent.name for root in (tree, tree / "src") for file in root.glob("*/__init__.py")
    }
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # a lazy module would import more
        if not isinstance(file, str) or not Path(file).is_absolute() or _is_the_meter(name):
            continue
        if name.partition(".")[0] in packages:
            path = Path(file).resolve()
            if not path.is_relative_to(tree) or "site-packages" in path.relative_to(tree).parts:
                return f"{name} was imported from {file}"
        elif checkout and twin(file, checkout, tree):
            return f"{name} was imported from {file}"
    return None
