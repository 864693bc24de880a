"""The names that import from `texbias` itself."""

import ast
import pkgutil
from pathlib import Path

import pytest

import texbias


def test_type_checkers_see_the_same_names_as_the_interpreter():
    tree = ast.parse(Path(texbias.__file__).read_bytes())
    (type_checking_block,) = (node.body for node in tree.body if isinstance(node, ast.If))
    imports = [node for node in type_checking_block if isinstance(node, ast.ImportFrom)]
    module_by_name = {alias.asname: node.module for node in imports for alias in node.names}
    assert module_by_name.keys() == set(texbias.__all__) <= set(dir(texbias))
    for name, module in module_by_name.items():
        assert getattr(texbias, name) is pkgutil.resolve_name(f"{module}:{name}")


def test_no_submodule_shadows_an_exported_name():
    assert not {module.name for module in pkgutil.iter_modules(texbias.__path__)} & set(texbias.__all__)


def test_unknown_name_raises_import_error():
    with pytest.raises(ImportError, match="read_run"):
        from texbias import read_run  # noqa: F401
