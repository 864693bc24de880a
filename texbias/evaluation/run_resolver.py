"""Loading the networks that a sweep trained, by SWEEP/KEY or SWEEP/FIELD=VALUE,…."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from texbias.config.components import Component, unload_edited_modules
from texbias.errors import InputError
from texbias.io.paths import parse_storage_path, resolve_output_directory
from texbias.storage.result import parse_normalisation

if TYPE_CHECKING:
    import pandas as pd

    from texbias.evaluation.trained_model import TrainedModel


def load_model(name: str, out: str | Path | None = None) -> "TrainedModel":
    """Load one run's network with its preprocessing, on the CPU and in eval mode.

    `name` is SWEEP/KEY, or SWEEP/FIELD=VALUE,…. `out` defaults to TEXBIAS_OUT, or else `results`.
    """
    out = resolve_output_directory(out)
    runs = _find_runs(str(name).removeprefix("run:"), out)
    if len(runs) > 1:
        raise InputError(
            f"{name} matches {len(runs)} runs. Give more fields, such as seed=0, or a run's key."
        )
    return next(_iterate_models(runs, out))


def load_run_models(selector: str, output_directory: Path) -> "Iterator[TrainedModel]":
    """Validate `selector` now, and load the weights of each run that it matches on iteration."""
    return _iterate_models(_find_runs(selector, output_directory), output_directory)


def _find_runs(selector: str, output_directory: Path) -> "pd.DataFrame":
    """KEY may be a prefix of the run's key or of its MLflow id."""
    from texbias.analysis.stats.cells import parse_run_filter, select_runs
    from texbias.tracking.table import read_runs

    sweep_name, _, query = selector.rpartition("/")
    if not sweep_name or not query:
        raise InputError(
            f"{selector!r} must name a run as run:SWEEP/KEY, or by its fields, as in run:SWEEP/lr=0.1,seed=0."
        )
    runs, is_key = read_runs(sweep_name, output_directory), "=" not in query
    if is_key:
        runs = runs[runs.key.str.startswith(query) | runs.run_id.str.startswith(query)]
        if len(runs) != 1:
            raise InputError(f"{len(runs)} runs of {sweep_name} have a key or id that starts with {query!r}.")
    else:
        runs = runs.loc[select_runs(runs, parse_run_filter(query)).index]
    # An outdated run's weights are unchanged, so its key still selects them.
    is_usable = (runs.status == "finished") | ((runs.status == "outdated") & runs.weights.notna() & is_key)
    if not is_usable.any():
        raise InputError(f"run:{selector} has not finished: its status is {runs.status.iloc[0]}.")
    if runs.weights[is_usable].isna().any():
        raise InputError(f"run:{selector} kept no weights. Train it with --rerun and without --no-weights.")
    return runs[is_usable]


def _iterate_models(runs: "pd.DataFrame", output_directory: Path) -> "Iterator[TrainedModel]":
    from texbias.analysis.formatting.labels import format_recipe_label
    from texbias.analysis.stats.cells import find_varying_fields
    from texbias.data.loading.augment import NAMED_STATISTICS
    from texbias.evaluation.trained_model import TrainedModel
    from texbias.models.build import compute_source_fingerprint
    from texbias.models.checkpoint import load_checkpoint
    from texbias.models.classifier import Classifier
    from texbias.storage.tensor_files import is_latest_weights_link, read_verified_bytes
    from texbias.tracking.details import ArtifactReader, get_output_classes

    sweep_name, artifacts = runs.attrs["name"], ArtifactReader(output_directory)
    fields = find_varying_fields(runs) + ["seed"] * (runs.seed.nunique() > 1)
    for run in runs.to_dict("records"):
        label = f"run:{sweep_name}/{run['key'][:8]}"
        if fields:
            label += f" {format_recipe_label(run, fields)}"
        unload_edited_modules(run["arch"])
        if compute_source_fingerprint(run["arch"]) != run["arch_fingerprint"]:
            raise InputError(
                f"The source of {run['arch']} differs from the one that {label} recorded. "
                "Restore it, or repeat the sweep's command to train the current one."
            )
        if not (weights := parse_storage_path(run["weights"])).exists() or is_latest_weights_link(weights):
            raise InputError(f"The weights of {label} are no longer at {weights}.")
        read_verified_bytes(weights)
        run_ids = [(sweep_name, run["run_id"])]
        ((outputs, environment),) = artifacts.read_result_fields(run_ids, "outputs", "environment")
        model = load_checkpoint(run["weights"], _get_arch(run), run["resolution"], run["readout"]).eval()
        mean, std = parse_normalisation(environment) or NAMED_STATISTICS["imagenet"]
        classes = get_output_classes(tuple(outputs), run["labeling"])
        classifier = Classifier(model, run["resolution"], mean, std, classes, center=run["crop"] != "none")
        yield TrainedModel(label, classifier, list(outputs))


def _get_arch(run: Mapping[str, Any]) -> Component:
    """The column of an argument that only other runs have is NaN."""
    columns = [item for item in run.items() if not (isinstance(item[1], float) and math.isnan(item[1]))]
    return Component.from_fields("arch", run["arch"], columns)
