"""The user's source files that a component depends on. Nothing is imported to find them."""

import ast
import shutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from importlib.machinery import ModuleSpec
from pathlib import Path

from texbias.config import objects
from texbias.config.module_search import (
    LIBRARIES,
    find_module_spec,
    get_import_root,
    is_library_directory,
    is_user_module,
    is_user_spec,
)
from texbias.config.statements import list_identifiers, resolve_imports, select_statements
from texbias.errors import InputError

# A string literal that names a file with one of these suffixes, beside the module, makes it a dependency.
_DATA_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".npy", ".npz", ".pt", ".pth", ".safetensors")


_DYNAMIC_IMPORTS = {"import_module", "__import__", "spec_from_file_location"}


@dataclass(frozen=True)
class SourceFile:
    path: Path
    import_root: Path  # the entry of `sys.path` that contains it
    module: str | None = None  # None for a data file
    code: str = ""  # the statements that can affect the component, without comments or layout

    @property
    def relative_path(self) -> Path:
        return self.path.relative_to(self.import_root)


def is_user_component(name: str) -> bool:
    """Whether `name` has the form `module:name`, and is not a built-in name."""
    return ":" in name and not name.startswith(("timm:", "hf:", "open_clip:"))


def add_working_directory_to_path() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def find_source_files(component: str) -> list[SourceFile]:
    """The component's module, then every module and data file of the user's that it imports or names."""
    add_working_directory_to_path()
    if not objects.is_object_name(component):
        return _find_module_files(component)
    files: dict[Path, SourceFile] = {}
    for reference in objects.get_snapshot(component).references:
        if is_user_module(reference.partition(":")[0]):
            for file in _find_module_files(reference):
                # Two references may select different statements of one file.
                previous = files.get(file.path)
                files[file.path] = replace(file, code=f"{previous.code}\n{file.code}") if previous else file
    return list(files.values())


def _find_module_files(component: str) -> list[SourceFile]:
    entry_module, _, function_name = component.partition(":")
    if entry_module.partition(".")[0] in LIBRARIES:
        return []
    files: dict[Path, SourceFile] = {}
    pending, visited, imported = [entry_module], set[str](), set[str]()
    while pending:
        if (module := pending.pop(0)) in visited:
            continue
        visited.add(module)
        spec = find_module_spec(module)
        if not spec or not (module == entry_module or is_user_spec(spec, entry_module)):
            continue
        pending += [module.rpartition(".")[0]] if "." in module else []
        if not (spec.has_location and spec.origin):  # a namespace package
            continue
        file, dependencies, data_files = _read_module(
            spec, (module == entry_module and function_name) or None
        )
        files |= {each.path: each for each in (file, *data_files)}
        pending += dependencies
        imported.update(dependencies)
    if entry_module in imported and (spec := find_module_spec(entry_module)) and len(files) > 1:
        # A circular import can use any of its definitions.
        file = _read_module(spec, None)[0]
        files[file.path] = file
    return list(files.values())


def list_uninstalled_files(components: Iterable[str]) -> list[SourceFile]:
    """Return the source files of these components that another process cannot import by itself."""
    names = sorted(filter(is_user_component, set(components)))
    files = {file.path: file for name in names for file in find_source_files(name)}
    return [file for file in files.values() if not is_library_directory(file.import_root)]


def copy_source_files(files: Iterable[SourceFile], directory: Path) -> None:
    """Make `directory` an import root for `files`. A regular package is copied whole, with its data."""
    for file in files:
        package, target = file.import_root / file.relative_path.parts[0], directory / file.relative_path
        if (package / "__init__.py").exists() and not (directory / package.name).exists():
            shutil.copytree(package, directory / package.name, ignore=shutil.ignore_patterns("__pycache__"))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file.path, target)


def _read_module(
    spec: ModuleSpec, function_name: str | None
) -> tuple[SourceFile, list[str], list[SourceFile]]:
    """The module's file, the names that it may import, and the data files that it names."""
    path, root = Path(str(spec.origin)).absolute(), get_import_root(spec)
    if path.suffix != ".py":  # an extension module
        return SourceFile(path, root), [], []
    try:
        body = ast.parse(path.read_bytes(), path).body
    except SyntaxError as error:
        raise InputError(f"Cannot parse {path}: {error}") from None
    package = spec.parent or ""
    selected = select_statements(body, package, function_name)
    nodes = [node for statement in selected for node in ast.walk(statement)]
    # An import runs its module even if nothing uses the name that it binds.
    dependencies = [target for node in (*body, *nodes) for _, target in resolve_imports(node, package)]
    if _DYNAMIC_IMPORTS & list_identifiers(nodes):
        dependencies += _list_modules(root / spec.name.partition(".")[0] if package else root, root)
    literals = {
        node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    data_files = [
        SourceFile(directory / literal, root)
        for literal in sorted(literals)
        if literal.endswith(_DATA_SUFFIXES) and len(literal) < 256
        for directory in dict.fromkeys((path.parent, root))
        if not Path(literal).is_absolute() and ".." not in literal and (directory / literal).is_file()
    ]
    return SourceFile(path, root, spec.name, "\n".join(map(ast.unparse, selected))), dependencies, data_files


def _list_modules(directory: Path, root: Path) -> Iterator[str]:
    """The modules in `directory` and in its regular packages."""
    for path in sorted(directory.iterdir()):
        if path.suffix == ".py" and path.stem.isidentifier():
            yield ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        elif (path / "__init__.py").is_file():
            yield from _list_modules(path, root)
