"""The output head and the training, holdout and validation images that a recipe selects from a dataset."""

from dataclasses import dataclass

import numpy as np

from texbias.config.objectives import BUILTIN_OBJECTIVES
from texbias.config.recipe import Recipe
from texbias.config.schema import LABELING_SCHEMES
from texbias.data.sampling.labels import Labels
from texbias.data.sampling.splits import SplitIndices, select_split_indices
from texbias.data.sampling.style_mixture import StyleMixture, select_natural_indices
from texbias.errors import InputError
from texbias.training.labeling import NO_HEAD, HeadSpec, build_head, build_imagenet_head, list_style_classes


@dataclass(frozen=True)
class TrainingProblem:
    head: HeadSpec
    rows: SplitIndices
    targets: np.ndarray  # of every image of the train split, including those not in `rows`
    has_two_factors: bool  # whether it is scored on shape, texture and both, as the labeling schemes are
    class_count: int  # the number of classes that its accuracy is computed over
    mixture: StyleMixture | None = None  # with `stylized_fraction`, when `rows` has only natural images

    def select_batch_rows(self, indices: np.ndarray, recipe: Recipe, step: int) -> np.ndarray:
        """Return the rows of the train split that `step` reads, given its `indices` into `rows.train`."""
        rows = self.rows.train[indices]
        if self.mixture and recipe.stylized_fraction:
            return self.mixture.replace_rows(rows, recipe.stylized_fraction, recipe.seed, step)
        return rows

    @staticmethod
    def get_cache_key(recipe: Recipe) -> tuple[object, ...]:
        """Recipes with equal keys have the same problem on a given dataset."""
        sampling_fields = (
            recipe.split,
            recipe.train_fraction,
            recipe.holdout,
            recipe.stylized_fraction is None,
        )
        objective = recipe.get_component("objective")
        return recipe.labeling, objective, recipe.is_pretrained_evaluation, *sampling_fields

    @staticmethod
    def from_recipe(recipe: Recipe, labels: Labels) -> "TrainingProblem":
        if not _uses_labels(recipe):
            head = NO_HEAD
        elif recipe.is_pretrained_evaluation:
            head = build_imagenet_head()
        else:
            head = build_head(recipe.labeling, labels)
        if labels.is_pooled and labels.held_out_class_count and recipe.labeling in ("granular", "multilabel"):
            raise InputError(
                f"labeling={recipe.labeling} cannot be validated on {recipe.data}, whose splits hold out "
                "whole classes of one factor. Set labeling=shape or labeling=texture."
            )
        mixture = None if recipe.stylized_fraction is None else _create_mixture(recipe, labels)
        if mixture:
            rows = select_natural_indices(labels, recipe.split, recipe.train_fraction, recipe.holdout)
        else:
            task = "texture" if recipe.labeling == "texture" else "shape"
            rows = select_split_indices(labels, task, recipe.split, recipe.train_fraction, recipe.holdout)
        is_crossed = len(list_style_classes(labels)) > 1 and not labels.is_pooled and not mixture
        uses_scheme = (
            recipe.labeling in LABELING_SCHEMES
            and head is not NO_HEAD
            and not recipe.is_pretrained_evaluation
        )
        class_names = head.object_classes or (head.output_names if labels.is_pooled else [])
        class_count = len(class_names or build_head("shape", labels).output_names)
        targets = head.compute_targets(labels, "train")
        return TrainingProblem(head, rows, targets, is_crossed and uses_scheme, class_count, mixture)


def _uses_labels(recipe: Recipe) -> bool:
    if spec := BUILTIN_OBJECTIVES.get(recipe.objective):
        return spec.uses_labels

    from texbias.training.objectives import create_objective  # imports torch

    return create_objective(recipe.get_component("objective")).uses_labels


def _create_mixture(recipe: Recipe, labels: Labels) -> StyleMixture:
    setting = f"stylized_fraction={recipe.stylized_fraction:g}"
    if recipe.labeling in ("texture", "granular", "multilabel"):
        raise InputError(
            f"{setting} validates on natural images only, so it cannot be combined with "
            f"labeling={recipe.labeling}, which predicts the style."
        )
    try:
        return StyleMixture.from_labels(labels)
    except InputError as error:
        raise InputError(
            f"{setting} cannot be applied to {recipe.data}: {error}. Write a dataset with "
            "`texbias stylize DATASET --styles DIR -o OUT`, without --no-natural."
        ) from None
