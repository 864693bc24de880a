"""`Comparison`, a sweep of named interventions against a baseline."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any, Self

from texbias.cli.script import Sweep
from texbias.config.fields import PARENT_PREFIX, to_list
from texbias.config.grid import COMPARISON_SCRIPT
from texbias.config.recipe import Recipe
from texbias.errors import InputError, suggest_names

# The name of the dataset on which the interventions that set `stylized_fraction` train.
STYLIZED_DATASET = "stylized"


class Comparison(Sweep):
    """Trains `protocol` as the intervention "baseline", and once with the fields of each of `interventions`.

    `--set intervention=A,B` selects a subset, to which the baseline is added. A parent has its child's
    length and batch size, unless it sets its own. `options` are those of `Sweep`.
    """

    def __init__(
        self,
        protocol: Recipe,
        interventions: Mapping[str, Mapping[str, Any]],
        seed_values: Iterable[int] = (0, 1, 2),
        **options: Any,
    ) -> None:
        self._interventions = {"baseline": {}, **interventions}
        self._is_subset = False
        values = [{"intervention": name, **fields} for name, fields in self._interventions.items()]
        defaults: dict[str, Any] = {"optional": [STYLIZED_DATASET], "figure": COMPARISON_SCRIPT}
        super().__init__(protocol, {"intervention": values, "seed": seed_values}, **defaults | options)

    def apply_overrides(self, changes: Mapping[str, Any]) -> Self:
        if "intervention" not in changes:
            return super().apply_overrides(changes)
        for name in (names := to_list(changes["intervention"])):
            if name not in list(self._interventions):
                raise InputError(
                    f"Unknown intervention {name!r}.{suggest_names(str(name), self._interventions)}"
                )
        comparison = super().apply_overrides({**changes, "intervention": ["baseline", *names]})
        comparison._is_subset = True
        return comparison

    def list_recipes(self) -> list[Recipe]:
        """Assign each intervention its dataset, and omit those without AdaIN weights unless selected."""
        recipes, omitted_names = [], set()
        for recipe in super().list_recipes():
            has_decoder = "objective.decoder" in dict(recipe.arguments)
            if recipe.objective == "debiased" and not has_decoder and not self._is_subset:
                omitted_names.add(recipe.intervention)
            elif recipe.stylized_fraction is not None:
                recipes.append(_apply_protocol_to_parent(recipe.replace(data=STYLIZED_DATASET)))
            elif recipe.data != STYLIZED_DATASET:
                recipes.append(_apply_protocol_to_parent(recipe))
        if all(recipe.intervention != "baseline" for recipe in recipes):
            raise InputError(f"The baseline needs a dataset besides {STYLIZED_DATASET}: add --data PATH.")
        if omitted_names:
            names = ", ".join(sorted(omitted_names))
            print(f"Left out: {names}, which needs --set objective.decoder=FILE.", file=sys.stderr)
        return list(dict.fromkeys(recipes))


def _apply_protocol_to_parent(recipe: Recipe) -> Recipe:
    if recipe.init != "parent":
        return recipe
    explicit_fields, inherited_fields = dict(recipe.parent), ["batch_size"]
    if explicit_fields.keys().isdisjoint(("steps", "epochs")):
        inherited_fields.append("epochs" if recipe.epochs else "steps")
    names = (name for name in inherited_fields if name not in explicit_fields)
    return recipe.replace(**{PARENT_PREFIX + name: getattr(recipe, name) for name in names})
