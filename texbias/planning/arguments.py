"""Assigns the arguments that a sweep sets, such as `augmentation.size`, to the components that take them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from texbias.config.components import is_user_component
from texbias.config.fields import COMPONENT_FIELDS, PARENT_PREFIX
from texbias.config.objectives import BUILTIN_OBJECTIVES, compute_files_digest
from texbias.config.recipe import Recipe
from texbias.config.values import Scalar
from texbias.errors import InputError, suggest_names

if TYPE_CHECKING:
    from texbias.planning.model_checks import ModelChecks


class ArgumentResolver:
    """An argument goes only to the components that take it, so a baseline can share an axis with them."""

    def __init__(self, lineages: Iterable[Sequence[Recipe]], checks: ModelChecks) -> None:
        self._list_parameters, self.get_defaults = checks.describe_parameters, cache(self._get_defaults)
        self._is_arch_argument, self._resolve_files = checks.is_arch_argument, cache(_resolve_files)
        components = {
            (depth, field, getattr(recipe, field))
            for lineage in lineages
            for depth, recipe in enumerate(lineage)
            for field in COMPONENT_FIELDS
        }
        # The arguments that the components take, by depth: 0 for a sweep's runs, 1 for their parents.
        self._known_names = defaultdict[int, set[str]](set)
        for depth, field, component in components:
            self._known_names[depth].update(self._list_parameters(field, component))

    def resolve(self, recipe: Recipe, depth: int) -> Recipe:
        """Return `recipe` with the arguments that its components get, their scalar defaults included."""
        arguments, known_names = self.list_defaults(recipe), self._known_names[depth]
        for name, value in recipe.arguments:
            field, _, argument = name.partition(".")
            component, spellings = getattr(recipe, field), {name, f"{field}.**"}
            is_known = not spellings.isdisjoint(known_names)
            if field == "arch" and not is_user_component(component):
                # If nothing else takes it, building the network reports the error.
                is_accepted = not is_known or self._is_arch_argument(
                    component, argument, value, recipe.resolution
                )
            else:
                is_accepted = not spellings.isdisjoint(self._list_parameters(field, component))
            if is_accepted:
                arguments[name] = value
            elif not is_known:
                prefix = PARENT_PREFIX * depth
                valid_names = sorted(
                    PARENT_PREFIX * other_depth + other
                    for other_depth, names in self._known_names.items()
                    for other in names
                    if other.startswith(f"{field}.")
                )
                suggestion = suggest_names(prefix + name, valid_names)
                raise InputError(f"{prefix}{field}={component} has no argument {prefix}{name}.{suggestion}")
        if files := _list_files(recipe):
            arguments |= self._resolve_files(tuple(files.items()))
        return recipe.replace_arguments(arguments) if arguments or recipe.arguments else recipe

    def list_defaults(self, recipe: Recipe) -> dict[str, Scalar]:
        """Return the argument values that a key omits. A path is always omitted, for its file's digest."""
        return {
            name: value
            for field in COMPONENT_FIELDS
            for name, value in self.get_defaults(field, getattr(recipe, field))
        } | _list_files(recipe)

    def is_integer(self, recipe: Recipe, name: str) -> bool:
        """Whether the argument `name` is annotated as an integer, or has one as its default."""
        field = name.partition(".")[0]
        return self._list_parameters(field, getattr(recipe, field)).get(name, {}).get("is_integer", False)

    def _get_defaults(self, field: str, component: str) -> list[tuple[str, Scalar]]:
        """Only defaults that parsing would not change: any other is left to Python, and is not logged."""
        if component.partition(":")[0].partition(".")[0] == "torch":
            return []
        parameters = self._list_parameters(field, component)
        return [(name, each["default"]) for name, each in parameters.items() if "default" in each]


def _list_files(recipe: Recipe) -> dict[str, Scalar]:
    """Return the file arguments of a built-in objective that `recipe` sets."""
    spec = BUILTIN_OBJECTIVES.get(recipe.objective)
    return {
        name: value
        for name, value in recipe.arguments
        if spec and value is not None and name.removeprefix("objective.") in spec.file_arguments
    }


def _resolve_files(files: tuple[tuple[str, Scalar], ...]) -> dict[str, Scalar]:
    """Return the absolute paths, which do not depend on a worker's directory, and their digest."""
    paths = {name: str(Path(str(path)).expanduser().absolute()) for name, path in files}
    digest = compute_files_digest({name.removeprefix("objective."): path for name, path in paths.items()})
    return {**paths, "objective.files_digest": digest}
