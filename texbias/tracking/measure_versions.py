"""Finds the metrics that an earlier version of a measure computed, so that no table mixes two versions."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING

from texbias.config.measures import METRIC_NAMES_TAG, OOD_FINGERPRINT_TAG, MeasureRequest

if TYPE_CHECKING:
    from mlflow.entities import Run


@cache
def _get_version_tag(version: str) -> str:
    """Return the experiment tag that holds the time at which a command last requested this version."""
    return f"measure_requested.{hashlib.sha256(version.encode()).hexdigest()[:16]}"


def create_version_tags(request: MeasureRequest) -> dict[str, str]:
    """Return the experiment tags that make the versions in `request` the current ones."""
    versions = [*map(request.get_versioned_spec, request.measure_specs), request.ood_fingerprint]
    return dict.fromkeys(map(_get_version_tag, filter(None, versions)), datetime.now(UTC).isoformat())


def find_outdated_metrics(runs: Sequence[Run], experiment_tags: Mapping[str, str]) -> dict[str, list[str]]:
    """Return metric names by run id. Of the versions that give one metric, the last requested is current."""
    versions = {run.info.run_id: _get_metric_versions(run.data.tags) for run in runs}
    latest: dict[str, tuple[str, int, str]] = defaultdict(lambda: ("", 0, ""))
    for run in runs:
        for metric, version in versions[run.info.run_id].items():
            rank = experiment_tags.get(_get_version_tag(version), ""), run.info.end_time or 0, version
            latest[metric] = max(latest[metric], rank)
    return {
        run_id: [metric for metric, version in by_metric.items() if version != latest[metric][2]]
        for run_id, by_metric in versions.items()
        if by_metric
    }


def _get_metric_versions(tags: Mapping[str, str]) -> dict[str, str]:
    """A version is a user's measure with its code fingerprint, or the fingerprint of the OOD images."""
    versions = {"ood_auroc": tags[OOD_FINGERPRINT_TAG]} if OOD_FINGERPRINT_TAG in tags else {}
    if METRIC_NAMES_TAG in tags:
        with suppress(ValueError):  # MLflow truncates a tag at 8,000 characters
            versions |= {
                name: version
                for version, names in json.loads(tags[METRIC_NAMES_TAG]).items()
                for name in names
            }
    return versions
