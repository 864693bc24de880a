"""Which of a sweep's MLflow runs are outdated. They stay in the store, and tables and figures omit them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from texbias.config.fields import WORKER_COMPONENT_FIELDS
from texbias.storage.result import PARENT_DIGEST_KEY, RERUN_KEY, WEIGHTS_DIGEST_KEY
from texbias.tracking.store import has_result

if TYPE_CHECKING:
    from mlflow.entities import Run

# A run's tag: which of `_EDITABLE_INPUTS` has been edited since it trained. Its key is obsolete.
EDITED_INPUT_TAG = "edited_input"
_EDITABLE_INPUTS = ("data", "init", *WORKER_COMPONENT_FIELDS)

# A run's tag: why it is to be replaced: "plain", "parent", "gradients", "scoring" or "rerun START_TIME".
REPLACEMENT_REASON_TAG = "replacement_reason"


def get_pending_rerun(tags: Mapping[str, str]) -> str:
    """The start time of the `--rerun` that is to replace a run, or ""."""
    return tags.get(REPLACEMENT_REASON_TAG, "").partition(" ")[2]


def get_latest_rerun(runs: Iterable[Run]) -> str:
    """The start time of the latest `--rerun` that has a result. One without a result has changed nothing."""
    return max((run.data.tags.get(RERUN_KEY, "") for run in runs if has_result(run)), default="")


def find_outdated_runs(runs: Sequence[Run]) -> dict[str, str]:
    """The reason for each outdated run, by run id."""
    latest_rerun = get_latest_rerun(runs)
    runs_by_key = {run.data.tags["key"]: run for run in sorted(runs, key=has_result)}

    def get_reason(run: Run) -> str:
        tags, parent = run.data.tags, runs_by_key.get(run.data.params.get("init_key", ""))
        parent_reason = get_reason(parent) if parent else ""
        if EDITED_INPUT_TAG in tags or parent_reason in _EDITABLE_INPUTS:
            return tags.get(EDITED_INPUT_TAG, parent_reason)
        if REPLACEMENT_REASON_TAG in tags and get_pending_rerun(tags) <= latest_rerun:
            return tags[REPLACEMENT_REASON_TAG].partition(" ")[0]
        if parent and has_result(parent) and has_result(run):
            same_weights = parent.data.tags.get(WEIGHTS_DIGEST_KEY, "") == tags.get(PARENT_DIGEST_KEY, "")
            return "" if same_weights and parent_reason in ("", "scoring") else "parent"
        return ""

    return {run.info.run_id: reason for run in runs if (reason := get_reason(run))}
