"""Refuses the augmentation, target and optimiser fields that a recipe's other fields rule out."""

from texbias.config.components import import_component, is_user_component
from texbias.config.fields import FIELDS
from texbias.config.recipe import Recipe
from texbias.config.schema import SOFT_TARGET_FIELDS
from texbias.config.values import format_value
from texbias.errors import InputError
from texbias.training.objectives import Objective


def validate_transforms(recipe: Recipe, objective: Objective) -> None:
    def refuse(field: str, reason: str) -> InputError:
        value, default = format_value(getattr(recipe, field)), format_value(FIELDS[field].default)
        return InputError(f"{field}={value} is not possible: {reason} Set {field}={default}.")

    name, is_user_defined = f"objective={recipe.objective}", is_user_component(recipe.objective)
    source = import_component(recipe.objective) if is_user_defined else objective
    accepts_soft_targets = objective.accepts_soft_targets or getattr(source, "accepts_soft_targets", False)
    for field in (field for field in SOFT_TARGET_FIELDS if getattr(recipe, field)):
        if not objective.uses_labels:
            raise refuse(field, f"it changes the labels, and {name} uses none.")
        if not accepts_soft_targets:
            hint = ", unless it has the attribute accepts_soft_targets = True" if is_user_defined else ""
            raise refuse(field, f"it gives class probabilities, and {name} takes class indices{hint}.")
        if field != "label_smoothing" and recipe.batch_size < 2 * recipe.repeats:
            raise refuse(field, f"it needs a batch_size of at least 2 × repeats = {2 * recipe.repeats}.")
    if recipe.label_smoothing and recipe.labeling == "multilabel":
        raise refuse("label_smoothing", "the targets of labeling=multilabel are not one distribution.")
    if recipe.loss != "ce" and (is_user_defined or not objective.accepts_soft_targets):
        raise refuse("loss", f"{name} has its own loss.")
    if recipe.rotate and recipe.objective == "rotation":
        raise refuse("rotate", f"{name} predicts the rotation of upright images.")
    if recipe.repeats > 1 and objective.view_count > 1:
        raise refuse("repeats", f"{name} already takes {objective.view_count} views of each image.")
    if recipe.layer_decay < 1 and recipe.readout != "none":
        raise refuse("layer_decay", f"readout={recipe.readout} trains only the head, whose rate is lr.")
    if recipe.augment == "augmix" and recipe.magnitude not in (None, *range(1, 11)):
        raise InputError(
            f"magnitude={format_value(recipe.magnitude)} is not possible: "
            "with augment=augmix, it must be an integer from 1 to 10."
        )
