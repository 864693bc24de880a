"""Scores for each class, compared with people's (Hermann & Kornblith, Figure A.3)."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from texbias.analysis.people import PUBLISHED_PEOPLE_LABEL, read_published_hits
from texbias.analysis.recipes import GroupedRecipes, select_featured_recipes
from texbias.analysis.result import AnalysisResult
from texbias.analysis.stats.bootstrap import ExemplarBootstrap, compute_intervals
from texbias.data.sources.fetch import GEIRHOS_FINGERPRINT
from texbias.measures.trials import TrialMatrix, compute_hit_rates, compute_ratio

MAX_RECIPES = 6
POOLED_PEOPLE_LABEL = "People (pooled, on the same stimuli)"


@dataclass(frozen=True, repr=False)
class ClassScores(AnalysisResult):
    recipes: GroupedRecipes
    table: pd.DataFrame  # a row for each observer and class

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {"classes": self.table}


def compute_class_scores(recipes: GroupedRecipes) -> ClassScores:
    """Group texture accuracy by the texture's class, and the other scores by the shape's class."""
    labels, cues = select_featured_recipes(recipes, MAX_RECIPES), recipes.trials.cues
    trials = recipes.trials[recipes.runs.recipe.isin(labels).to_numpy()]
    people = recipes.human_trials.reindex_stimuli(cues) if recipes.human_trials else None
    is_geirhos_stimuli = (recipes.runs.stimuli_fingerprint == GEIRHOS_FINGERPRINT).all()
    parts, published_hits = [], read_published_hits()
    for name in np.union1d(cues.shapes, cues.textures).tolist():
        counts = count_class_hits(trials, name, recipes.bootstrap)
        scores = {tuple(labels.values()): recipes.average_over_seeds(_compute_scores(counts), list(labels))}
        if people:
            counts = count_class_hits(people, name, recipes.bootstrap)
            pooled_counts = {column: count.sum(axis=0)[None] for column, count in counts.items()}
            scores[POOLED_PEOPLE_LABEL,] = _compute_scores(pooled_counts)
        elif is_geirhos_stimuli:
            counts = {
                column: np.array([[count, np.nan]]) for column, count in published_hits.loc[name].items()
            }
            scores[PUBLISHED_PEOPLE_LABEL,] = _compute_scores(counts)
        for observers, statistics in scores.items():
            keys = pd.DataFrame({"observer": observers, "class": name})
            parts.append(keys.join(compute_intervals(statistics)))
    return ClassScores(recipes, pd.concat(parts, ignore_index=True))


def count_class_hits(trials: TrialMatrix, name: str, bootstrap: ExemplarBootstrap) -> dict[str, np.ndarray]:
    has_shape, has_texture = trials.cues.shapes == name, trials.cues.textures == name
    masks = {
        "shape_hits": trials.shape_hits & has_shape,
        "texture_hits": trials.texture_hits & has_shape,
        "trials": trials.is_scored & has_shape,
        "hits_as_texture": trials.texture_hits & has_texture,
        "trials_as_texture": trials.is_scored & has_texture,
    }
    return {column: bootstrap.count_trials(mask) for column, mask in masks.items()}


def _compute_scores(counts: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    scores = compute_hit_rates(counts["shape_hits"], counts["texture_hits"], counts["trials"])
    scores["texture_accuracy"] = compute_ratio(counts["hits_as_texture"], counts["trials_as_texture"])
    return scores
