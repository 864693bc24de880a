import shutil

import pytest

from tests.stylize.published import write_adain_weights
from tests.sweep.workspace import TINY_RECIPE_FIELDS
from texbias import InputError, Recipe
from texbias.analysis.answer import render_figure
from texbias.analysis.papers.interventions import compare_interventions
from texbias.cli.comparison import Comparison
from texbias.config.options import Options
from texbias.planning.jobs import create_jobs
from texbias.planning.sources import DataResolver
from texbias.sweep.callbacks import SweepCallback
from texbias.sweep.run import run_sweep
from texbias.tracking.details import read_results
from texbias.tracking.table import read_runs

INTERVENTIONS = {
    "colour": {"colour": 1},
    "stylized": {"stylized_fraction": 0.5},
    "debiased": {"objective": "debiased"},
    "simclr": {"readout": "linear", "init": {"objective": "simclr", "objective.width": 8}},
    "adversarial_linf": {"objective": "adversarial"},
}


def list_recipes(**changes):
    return Comparison(Recipe(epochs=9), INTERVENTIONS, [0]).apply_overrides(changes).list_recipes()


def test_subset_keeps_the_baseline_and_the_fields_of_each_intervention():
    recipes = list_recipes(intervention="colour")
    assert [(recipe.intervention, recipe.colour) for recipe in recipes] == [("baseline", 0), ("colour", 1)]
    with pytest.raises(InputError, match=r"Unknown intervention 'color'.*colour"):
        list_recipes(intervention=["simclr", "color"])


def test_interventions_that_need_files_are_assigned_or_omitted(capsys):
    pairs = [(recipe.intervention, recipe.data) for recipe in list_recipes(data=["photos", "stylized"])]
    assert dict(pairs) == dict.fromkeys(["baseline", "colour", "simclr", "adversarial_linf"], "photos") | {
        "stylized": "stylized"
    }
    assert len(pairs) == 5 and "debiased" in capsys.readouterr().err
    assert "debiased" in [recipe.intervention for recipe in list_recipes(**{"objective.decoder": "file"})]
    with pytest.raises(InputError, match="baseline needs a dataset"):
        list_recipes(data="stylized")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({}, (9, 256)), ({"epochs": 2, "batch_size": 8}, (2, 8)), ({"init.steps": 5}, (None, 256))],
)
def test_parent_follows_the_protocol_unless_it_sets_its_own(changes, expected):
    parent = list_recipes(intervention="simclr", **changes)[1].get_lineage()[1]
    assert (parent.epochs, parent.batch_size) == expected


def test_objective_arguments_and_file_contents_determine_the_key(dataset_path, tmp_path):
    sources = DataResolver(Options(data=f"photos={dataset_path}", out=tmp_path))

    def compute_key(objective, **arguments):
        fields = {f"objective.{name}": value for name, value in arguments.items()}
        recipe = Recipe(data="photos", arch="small_cnn", resolution=16, objective=objective, **fields)
        return create_jobs([recipe], sources)[0].key

    assert (
        compute_key("adversarial")
        == compute_key("adversarial", steps=3)
        != compute_key("adversarial", steps=2)
    )
    with pytest.raises(InputError, match=r"no argument objective\.eps\b.*objective\.epsilon"):
        compute_key("adversarial", eps=0.1)
    decoder, encoder = write_adain_weights(tmp_path)[0]
    key = compute_key("debiased", decoder=decoder, encoder=encoder)
    assert key == compute_key("debiased", decoder=shutil.copy(decoder, tmp_path / "copy"), encoder=encoder)
    write_adain_weights(tmp_path, width_divisor=32)
    assert key != compute_key("debiased", decoder=decoder, encoder=encoder)
    with pytest.raises(InputError, match=r"Add objective\.encoder"):
        compute_key("debiased", decoder=decoder)
    with pytest.raises(InputError, match=r"objective\.decoder=.*missing is not a file"):
        compute_key("debiased", decoder="missing")


def test_table_pairs_each_intervention_with_its_own_baseline(workspace):
    interventions = {name: INTERVENTIONS[name] for name in ("simclr", "adversarial_linf")}
    protocol = Recipe(arch="study_network:build_network", **TINY_RECIPE_FIELDS)
    comparison = Comparison(protocol, interventions | {"unstable": {"lr": 1e30}}, [0])
    paths = {"data": "photos", "stimuli": "stimuli", "out": workspace.output_directory}
    options = Options(max_gpus=0, set={"flip": [True, False], "objective.epsilon": "8/255"}, **paths)
    assert not run_sweep(comparison, "a", options, SweepCallback()).failures
    runs = read_runs("a", workspace.output_directory)
    runs = runs.assign(seconds=3600.0, runs_at_once=runs.parent_only.map({True: "4", False: None}))
    effects = compare_interventions(read_results("a", workspace.output_directory), runs)
    changes, scores = (table.set_index("recipe") for table in effects.tables.values())

    finished = runs[~runs.parent_only & (runs.status == "finished")].set_index(["intervention", "flip"])
    for (name, flip), run in finished.drop("baseline").iterrows():
        row = changes.loc[f"{name} (flip={str(flip).lower()})"]
        for metric in ("shape_bias", "task_accuracy"):
            expected = run[metric] - finished.loc[("baseline", flip), metric]
            assert row[f"change_{metric}"] == pytest.approx(expected, abs=1e-6)
        assert row.cpu_hours == (1.25 if name == "simclr" else 1)
    assert scores.loc["adversarial_linf (flip=true)", "paper_shape_bias"] == pytest.approx(0.7195)
    assert scores.loc["unstable", ["finished", "diverged"]].tolist() == [0, 2]
    assert render_figure(effects, dpi=20)
