"""A stored result is reused only where training again would be the same experiment."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.support import read_mlflow_runs, run_cli_in_process
from tests.sweep.workspace import PARENT_CHILD_AXES, TINY_RECIPE_FIELDS, RecordingCallback, count_planned_jobs
from texbias import InputError
from texbias.analysis.answer import draw_figure
from texbias.analysis.heatmap import heatmap_cells
from texbias.analysis.recipes import group_recipes
from texbias.cli.views.plan_view import print_plan
from texbias.evaluation import evaluate
from texbias.storage.result import PARENT_DIGEST_KEY, RERUN_KEY, TRAINING_ID_KEY, WEIGHTS_DIGEST_KEY
from texbias.sweep.callbacks import SweepCallback
from texbias.sweep.driver import drive_sweep
from texbias.tracking.details import read_results
from texbias.tracking.store import TrackingStore

SEED_AXES = {"seed": [0, 1, 2]}


def evaluate_run(workspace, key, name="a"):
    return evaluate(
        f"run:{name}/{key}", workspace.directory / "stimuli", out=workspace.output_directory
    ).table


def test_editing_an_imported_file_trains_again_and_blocks_eval_of_the_old_run(workspace):
    (old_key,) = workspace.run_sweep().runs.key
    workspace.write_network(activation="Tanh")
    with pytest.raises(InputError, match="source of study_network:build_network differs"):
        evaluate_run(workspace, old_key)
    runs = workspace.run_sweep().runs
    assert runs.status.tolist() == ["outdated", "finished"] and runs.outdated_by[0] == "arch"
    assert evaluate_run(workspace, runs.key[1]).shape_hits[0] == runs.shape_hits[1]


def test_worker_rejects_source_edited_after_planning(workspace):
    plan = workspace.prepare_sweep()
    workspace.write_network(activation="Tanh")
    with pytest.raises(InputError, match="has other source for study_network:build_network"):
        drive_sweep(plan, SweepCallback())
    assert not list(workspace.output_directory.glob("runs/*/result-*"))


def test_children_train_again_when_parent_weights_change(workspace):
    children = {"init": [TINY_RECIPE_FIELDS]}
    old_loss = workspace.run_sweep("children", children).runs.train_loss.tolist()
    workspace.run_sweep("parent", rerun=True)
    # The child's own sweep still has a consistent pair.
    assert sorted(workspace.read_runs("children").train_loss) == sorted(old_loss)
    outcome = workspace.run_sweep("children", children)
    assert count_planned_jobs(outcome.plan) == {"jobs_to_copy": 1, "jobs_to_train": 1}
    assert set(outcome.runs.train_loss).isdisjoint(old_loss)
    assert count_planned_jobs(workspace.plan_sweep("children", children)) == {"completed_jobs": 2}
    assert count_planned_jobs(workspace.plan_sweep("children", children, rerun=True)) == {"jobs_to_train": 2}


def test_child_is_outdated_after_a_narrower_command_retrains_its_parent(workspace):
    workspace.run_sweep(axes=PARENT_CHILD_AXES)
    shutil.rmtree(workspace.output_directory / "runs")
    assert count_planned_jobs(workspace.plan_sweep(axes=PARENT_CHILD_AXES)) == {"completed_jobs": 2}
    workspace.run_sweep(suppression=True)
    assert workspace.read_runs().outdated_by.fillna("").tolist() == ["", "parent"]
    plan = workspace.plan_sweep(axes=PARENT_CHILD_AXES)
    assert count_planned_jobs(plan) == {"completed_jobs": 1, "jobs_to_train": 1}


def rewrite_in_the_format_of_0_2_2(workspace):
    """That release had no ids, and a key's latest training overwrote its files."""
    store = TrackingStore(workspace.output_directory)
    names = (TRAINING_ID_KEY, WEIGHTS_DIGEST_KEY, PARENT_DIGEST_KEY, RERUN_KEY)
    for path in sorted(workspace.output_directory.rglob("result*.json"), key=os.path.getmtime):
        fields = json.loads(path.read_bytes())
        training_id, digest, *_ = [fields["environment"].pop(name, "") for name in names]
        path.with_name(path.name.replace(f"-{training_id}", "")).write_text(json.dumps(fields))
        if path.name != "result.json":
            path.unlink()
            path.with_name(f"weights-{digest}.pt").replace(path.with_name("weights.pt"))
    for run in store.iterate_runs([sweep.experiment_id for sweep in store.list_experiments()]):
        for name in run.data.tags.keys() & names:
            store.client.delete_tag(run.info.run_id, name)


@pytest.mark.parametrize("rerun_by", [None, "a", "b"])
def test_old_format_child_trains_again_only_if_its_parent_is_newer(workspace, rerun_by):
    workspace.run_sweep(axes=PARENT_CHILD_AXES)
    if rerun_by:
        workspace.run_sweep(rerun_by, rerun=True)
    rewrite_in_the_format_of_0_2_2(workspace)
    jobs = workspace.run_sweep(axes=PARENT_CHILD_AXES).plan.jobs_to_train
    assert [job.recipe.init for job in jobs] == (["parent"] if rerun_by else [])
    assert count_planned_jobs(workspace.plan_sweep(axes=PARENT_CHILD_AXES)) == {"completed_jobs": 2}


def test_plain_and_default_trainings_are_not_interchangeable(workspace):
    default_loss = workspace.run_sweep().runs.train_loss[0]
    assert count_planned_jobs(workspace.plan_sweep("b", plain=True)) == {"jobs_to_train": 1}
    runs = workspace.run_sweep(plain=True).runs
    assert runs.precision[0] == "float32" and runs.train_loss[0] != default_loss
    outcome = workspace.run_sweep()
    assert count_planned_jobs(outcome.plan) == {"jobs_to_copy": 1}
    assert outcome.runs.train_loss[0] == default_loss


@pytest.mark.parametrize("resumed_options", [{"rerun": True}, {}])
def test_interrupted_rerun_resumes_without_mixing_old_and_new_seeds(workspace, resumed_options):
    old_losses = set(workspace.run_sweep(axes=SEED_AXES).runs.train_loss)
    with pytest.raises(KeyboardInterrupt):
        workspace.run_sweep(axes=SEED_AXES, callback=RecordingCallback(interrupt_after=1), rerun=True)
    runs = workspace.read_runs()
    (first_loss,) = runs.train_loss.dropna()
    assert first_loss not in old_losses and heatmap_cells(runs).cells.finished.tolist() == [1]

    outcome = workspace.run_sweep(axes=SEED_AXES, **resumed_options)
    assert outcome.plan.is_resuming_rerun and len(outcome.plan.completed_jobs) == 1
    assert first_loss in set(outcome.runs.train_loss) and old_losses.isdisjoint(outcome.runs.train_loss)
    assert count_planned_jobs(workspace.plan_sweep(axes=SEED_AXES)) == {"completed_jobs": 3}
    assert count_planned_jobs(workspace.plan_sweep(axes=SEED_AXES, rerun=True)) == {"jobs_to_train": 3}


def test_interrupted_rerun_under_a_new_name_copies_no_older_training(workspace):
    old_losses = set(workspace.run_sweep(axes=SEED_AXES).runs.train_loss)
    with pytest.raises(KeyboardInterrupt):
        workspace.run_sweep("b", SEED_AXES, RecordingCallback(interrupt_after=1), rerun=True)
    assert old_losses.isdisjoint(workspace.run_sweep("b", SEED_AXES).runs.train_loss)


def test_unfinished_rerun_is_not_resumed_after_an_edit(workspace):
    workspace.run_sweep(axes=SEED_AXES)
    with pytest.raises(KeyboardInterrupt):
        workspace.run_sweep(axes=SEED_AXES, callback=RecordingCallback(interrupt_after=1), rerun=True)
    workspace.write_network(width=5)
    workspace.run_sweep(rerun=True)
    assert count_planned_jobs(workspace.plan_sweep(axes=SEED_AXES, rerun=True)) == {"jobs_to_train": 3}


def test_rerun_that_stops_before_its_first_result_changes_nothing(workspace):
    expected = workspace.run_sweep().runs.train_loss[0]
    plan = workspace.prepare_sweep(rerun=True)
    workspace.write_network(activation="Tanh")  # stops the sweep after it has recorded the rerun
    with pytest.raises(InputError):
        drive_sweep(plan, SweepCallback())
    workspace.write_network()
    assert workspace.read_runs().train_loss[0] == expected
    assert count_planned_jobs(workspace.plan_sweep()) == {"completed_jobs": 1}


@pytest.mark.parametrize("keeps_weights", [False, True])
def test_rerun_preserves_the_weights_of_another_sweep(workspace, keeps_weights):
    path = Path(workspace.run_sweep().runs.weights[0])
    expected = path.read_bytes()
    runs = workspace.run_sweep("b", rerun=True, weights=keeps_weights).runs
    assert path.read_bytes() == expected
    assert count_planned_jobs(workspace.plan_sweep()) == {"completed_jobs": 1}
    assert runs.weights.notna()[0] == keeps_weights
    assert path.with_name("weights.pt").samefile(runs.weights[0] if keeps_weights else path)


def test_figures_exclude_outdated_runs_with_a_note(workspace):
    old_runs = workspace.run_sweep(axes={"images_per_class": [3, 4]}).runs
    workspace.write_data(version=1)
    runs = workspace.run_sweep(axes={"images_per_class": [4]}).runs
    assert runs.status.tolist() == ["outdated", "outdated", "finished"]
    note = "Left out: 2 runs on an earlier version of the data"
    heatmap = heatmap_cells(runs)
    assert heatmap.cells.train_loss.tolist() == [runs.train_loss[2]] and not heatmap.panel_fields
    assert note in " ".join(draw_figure(heatmap).get_suptitle().split())
    assert note in group_recipes(read_results("a", workspace.output_directory)).outdated_note
    assert note in run_cli_in_process("status", "a", "--out", workspace.output_directory).stdout
    assert evaluate_run(workspace, old_runs.key[0]).shape_hits[0] == old_runs.shape_hits[0]

    workspace.write_data(version=0)
    outcome = workspace.run_sweep(axes={"images_per_class": [4]})
    assert count_planned_jobs(outcome.plan) == {"completed_jobs": 1}
    assert set(outcome.runs.query("status == 'finished'").key) == set(old_runs.key)


def test_runs_from_an_edited_weights_file_are_outdated(workspace):
    state = torch.load(workspace.run_sweep("parent").runs.weights[0])
    for scale in (1, 2):
        torch.save({name: scale * tensor for name, tensor in state.items()}, "start.pt")
        runs = workspace.run_sweep(axes={"init": "start.pt"}).runs
    assert runs.outdated_by.fillna("").tolist() == ["init", ""]


def rewrite_as_scored_on_gpu_before_0_3_0(workspace):
    """The final scores are set to -1, so that a rescore is detectable."""
    client = TrackingStore(workspace.output_directory).client
    for run in read_mlflow_runs(workspace.output_directory, "a"):
        client.delete_tag(run.info.run_id, "scoring_revision")
        client.set_tag(run.info.run_id, "device", "NVIDIA H100")
    for path in workspace.output_directory.rglob("result*.json"):
        fields = json.loads(path.read_bytes())
        del fields["environment"]["scoring_revision"]
        fields["environment"]["device"] = "NVIDIA H100"
        final = fields["curve"][-1][1]
        final |= dict.fromkeys(final.keys() & {"shape_hits", "best_shape_hits", "shape_suppressed"}, -1)
        path.write_text(json.dumps(fields))


def test_outdated_scores_are_recomputed_from_stored_weights(workspace, capsys):
    expected = workspace.run_sweep(suppression=True).runs
    workspace.run_sweep(axes={"seed": [1]}, weights=False)
    rewrite_as_scored_on_gpu_before_0_3_0(workspace)
    outcome = workspace.run_sweep(axes={"seed": [0, 1]})
    assert count_planned_jobs(outcome.plan) == {"completed_jobs": 1, "jobs_to_score": 1}
    print_plan(outcome.plan)
    assert "kept with outdated scores, for lack of weights: 1 run" in capsys.readouterr().out
    runs = workspace.read_runs()
    columns = ["shape_hits", "best_shape_hits", "shape_suppressed", "seconds", "weights"]
    assert runs.loc[0, columns].equals(expected.loc[0, columns]) and runs.device[0] == "NVIDIA H100"
    assert runs.status.tolist() == ["finished"] * 2
    assert count_planned_jobs(workspace.plan_sweep(axes={"seed": [0, 1]})) == {"completed_jobs": 2}


def test_transparent_stimuli_from_before_0_4_0_are_rescored_without_their_bias_curve(workspace):
    def list_scored_points():
        curve = read_results("a", workspace.output_directory).read_curve(0)
        return ["shape_hits" in point for _, point in curve]

    for path in workspace.directory.glob("stimuli/*/*.png"):
        (image := Image.open(path).convert("RGBA")).putalpha(100)
        image.save(path)
    plan = workspace.prepare_sweep(axes=(axes := PARENT_CHILD_AXES | {"evaluations": 2}))
    plan.stimuli = replace(plan.stimuli, decoding_revision="")
    expected = sorted(drive_sweep(plan, SweepCallback()).runs.seconds)
    assert list_scored_points() == [True, True]
    outcome = workspace.run_sweep(axes=axes)
    assert count_planned_jobs(outcome.plan) == {"jobs_to_score": len(expected)}
    assert sorted(outcome.runs.seconds) == expected
    assert list_scored_points() == [False, True]
    assert count_planned_jobs(workspace.plan_sweep(axes=axes)) == {"completed_jobs": len(expected)}


def test_newer_result_format_raises_input_error_without_training(workspace):
    workspace.run_sweep()
    for path in workspace.output_directory.rglob("result*.json"):
        path.write_text(path.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(InputError, match=r"result-.*\.json has format 2"):
        workspace.plan_sweep("b")
    with pytest.raises(InputError, match="has format 2"):
        read_results("a", workspace.output_directory)


def test_plan_names_an_axis_that_has_no_effect(workspace, capsys):
    print_plan(workspace.plan_sweep(axes={"beta2": [0.9, 0.99], "mixup": [0, 1]}))
    output = capsys.readouterr().out
    assert "beta2 = 0.9, 0.99 (no effect" in output and "mixup = 0, 1\n" in output
