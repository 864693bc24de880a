"""The source's import statements, against what pyproject.toml declares."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import REPOSITORY_ROOT

PYPROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
FIRST_PARTY = {"analysis", "benchmarks", "sweeps", "tests", "texbias", "texbias_sweeps"}
# Imported only when texbias runs in a notebook's kernel, which is IPython.
NOTEBOOK_MODULES = {"IPython"}


def list_imports(statements):
    """Yield dotted names. `from a import b` gives `a.b`, whether or not b is a module."""
    for node in statements:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("directory", "extras"),
    [
        *((name, ["cloud", "corruptions", "ffcv"]) for name in ("texbias", "sweeps", "analysis")),
        *((name, ["cloud", "corruptions", "ffcv", "dev"]) for name in ("benchmarks", "tests")),
    ],
)
def test_every_imported_library_is_declared(directory, extras):
    project, distributions = PYPROJECT["project"], packages_distributions()
    lines = chain(project["dependencies"], *(project["optional-dependencies"][name] for name in extras))
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    imported = {
        name.partition(".")[0]
        for path in (REPOSITORY_ROOT / directory).rglob("*.py")
        for name in list_imports(ast.walk(ast.parse(path.read_bytes())))
    }
    undeclared = {
        name
        for name in imported - sys.stdlib_module_names - FIRST_PARTY - NOTEBOOK_MODULES
        if declared.isdisjoint(map(canonicalize_name, distributions.get(name, [])))
    }
    assert imported and not undeclared


def test_the_clusters_constraints_satisfy_the_dependencies():
    requirements = map(Requirement, PYPROJECT["project"]["dependencies"])
    specifiers = {requirement.name: requirement.specifier for requirement in requirements}
    pins = re.findall(r"(?m)^(\S+)==(\S+)", (REPOSITORY_ROOT / "cluster/constraints.txt").read_text())
    assert pins and all(version in specifiers[name] for name, version in pins)


def expand_braces(pattern):
    if not (match := re.search(r"\{(.*?)\}", pattern)):
        return [pattern]
    before, after = pattern[: match.start()], pattern[match.end() :]
    return [glob for option in match[1].split(",") for glob in expand_braces(before + option + after)]


def find_source_files(dotted_name):
    """Return the checkout's files that importing `dotted_name` runs: the module and its parent packages."""
    parts = dotted_name.split(".")
    stems = [REPOSITORY_ROOT.joinpath(*parts[:length]) for length in range(1, len(parts) + 1)]
    return [
        path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.exists()
    ]


def test_ruff_checks_everything_that_gpu_machines_import_as_python_3_12():
    pending = [
        *(REPOSITORY_ROOT / "texbias/training").rglob("*.py"),
        REPOSITORY_ROOT / "benchmarks/gpu.py",
        REPOSITORY_ROOT / "tests/support.py",
    ]
    imported = set()
    while pending:
        if (path := pending.pop()) not in imported:
            imported.add(path)
            tree = ast.parse(path.read_bytes())
            # These two import Ray or MLflow only on demand, which GPU machines never cause.
            top_level_only = str(path.relative_to(REPOSITORY_ROOT)) in (
                "texbias/__init__.py",
                "tests/support.py",
            )
            for name in list_imports(tree.body if top_level_only else ast.walk(tree)):
                pending += find_source_files(name)
    targets = PYPROJECT["tool"]["ruff"]["per-file-target-version"]
    patterns = [glob for key, version in targets.items() if version == "py312" for glob in expand_braces(key)]
    names = {path.relative_to(REPOSITORY_ROOT) for path in imported}
    assert REPOSITORY_ROOT / "texbias/data/loading/store.py" in imported
    assert not {str(name) for name in names if not any(map(name.full_match, patterns))}
