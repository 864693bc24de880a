"""Finds modules without importing them, and distinguishes the user's from installed libraries."""

import importlib.machinery
import importlib.util
import sysconfig
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path

# A component from one of these, such as torch.optim:AdamW, is library code: its source is not hashed.
LIBRARIES = ("texbias", "timm", "torch", "torchvision")


def find_module_spec(module: str) -> ModuleSpec | None:
    """`importlib.util.find_spec` would import the parent packages."""
    package = module.rpartition(".")[0]
    if not package:
        with suppress(ValueError):  # raised for `__main__`
            return importlib.util.find_spec(module)
    elif (parent := find_module_spec(package)) and parent.submodule_search_locations:
        # Searched by its last component: the spec of a nested namespace package needs an imported parent.
        locations = list(parent.submodule_search_locations)
        if spec := importlib.machinery.PathFinder.find_spec(module.rpartition(".")[2], locations):
            if spec.submodule_search_locations is not None:
                directories = (Path(location, spec.name) for location in locations)
                spec.submodule_search_locations = [str(each) for each in directories if each.is_dir()]
            spec.name = module
        return spec
    return None


def is_user_module(name: str) -> bool:
    return bool((spec := find_module_spec(name)) and is_user_spec(spec, entry_module=""))


def is_user_spec(spec: ModuleSpec, entry_module: str) -> bool:
    """The component's own package counts even if it is installed."""
    top_level = spec.name.partition(".")[0]
    if top_level in LIBRARIES:
        return False
    if top_level == entry_module.partition(".")[0] or not spec.has_location:
        return True
    return not is_library_directory(get_import_root(spec))


def is_library_directory(directory: Path) -> bool:
    standard_library = Path(sysconfig.get_path("stdlib"))
    return standard_library in (directory, directory.parent) or any(directory.glob("*.dist-info"))


def get_import_root(spec: ModuleSpec) -> Path:
    depth = spec.name.count(".") + (spec.submodule_search_locations is not None)
    return Path(str(spec.origin)).absolute().parents[depth]
