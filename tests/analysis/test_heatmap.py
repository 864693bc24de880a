import math

import pandas as pd
import pytest

from tests.support import parse_csv
from texbias import InputError, Recipe
from texbias.analysis.answer import save
from texbias.analysis.formatting.export import format_csv
from texbias.analysis.heatmap import heatmap_cells
from texbias.analysis.stats.cells import compute_accuracy_threshold
from texbias.config.fields import FIELDS
from texbias.tracking.table import RUN_TABLE_COLUMNS


def make_run(**overrides):
    fields = {"data": "d"} | {name: overrides.pop(name) for name in list(overrides) if name in FIELDS}
    metadata = {
        "status": "finished",
        "classes": 16,
        "protocol": 1,
        "data_fingerprint": "aaaaaaaa",
        "arch_fingerprint": "",
    }
    scores = {
        "val_accuracy": 0.9,
        "shape_bias": 0.5,
        "shape_accuracy": 0.3,
        "shape_hits": 30,
        "stimuli_scored": 100,
    }
    return Recipe(**fields).to_params() | metadata | scores | overrides


def make_table(*runs, **attrs):
    runs = pd.DataFrame(runs, columns=RUN_TABLE_COLUMNS)
    runs.attrs = {"name": "sweep", "axes": [["lr"], ["lr_wd"]]} | attrs
    return runs


def make_runs_in_every_state(**attrs):
    return make_table(
        make_run(lr=0.1, lr_wd=1e-4, shape_bias=0.2),
        make_run(lr=0.1, lr_wd=1e-4, shape_bias=0.4, seed=1),
        make_run(lr=0.1, lr_wd=1e-3, val_accuracy=0.69),
        make_run(lr=1, lr_wd=1e-4, shape_bias=0.7),
        make_run(lr=1, lr_wd=1e-4, status="diverged", seed=1, shape_bias=0),
        make_run(lr=1, lr_wd=1e-3, status="failed"),
        make_run(lr=10, lr_wd=1e-4, status="diverged"),
        **attrs,
    )


def test_cells_average_finished_seeds_and_record_their_state():
    heatmap = heatmap_cells(make_runs_in_every_state())
    assert (heatmap.x, heatmap.y, heatmap.panel_fields, heatmap.seed_count) == ("lr", "lr_wd", [], 2)
    assert heatmap.cells.state.tolist() == ["shown", "shown", "diverged", "masked", "missing", "missing"]
    assert heatmap.cells.shape_bias[:2].tolist() == pytest.approx([0.3, 0.7])
    assert heatmap.cells.finished.tolist() == [2, 1, 0, 1, 0, 0]


@pytest.mark.parametrize(
    ("field", "overrides"),
    [
        ("crop", {"crop": "center"}),
        ("images_per_class", {"images_per_class": None}),
        ("data", {"data": "e", "data_fingerprint": "bbbbbbbb"}),
        ("data", {"data_fingerprint": "bbbbbbbb"}),
        ("arch", {"arch_fingerprint": "edited"}),
        ("protocol", {"protocol": 2}),
    ],
)
def test_other_varying_field_gets_panels(field, overrides):
    heatmap = heatmap_cells(
        make_table(make_run(shape_bias=0.2), make_run(shape_bias=0.8, **overrides)), "lr", "lr_wd"
    )
    assert heatmap.panel_fields == [field] and sorted(heatmap.cells.shape_bias) == [0.2, 0.8]


def test_seeds_of_different_precisions_are_never_averaged():
    bf16, fp32 = make_run(precision="bfloat16", shape_bias=0.2), make_run(precision="float32", shape_bias=0.8)
    heatmap = heatmap_cells(
        make_table(bf16, fp32 | {"seed": 1}, make_run(seed=2, status="failed")), "lr", "lr_wd"
    )
    assert heatmap.panel_fields == ["precision"] and heatmap.cells.shape_bias.tolist() == [0.2, 0.8]
    assert heatmap_cells(make_table(bf16, fp32 | {"lr": 1.0}), "lr", "lr_wd").panel_fields == []


def test_directory_and_its_pack_are_one_dataset():
    assert heatmap_cells(make_table(make_run(), make_run(data="d.pack", seed=1))).cells.finished.tolist() == [
        2
    ]


def test_derived_weight_decay_field_gets_no_panels():
    runs = make_table(*(make_run(lr=lr, weight_decay=wd) for lr in (0.1, 1) for wd in (1e-4, 1e-2)), axes=[])
    assert (heatmap_cells(runs).y, heatmap_cells(runs).panel_fields) == ("weight_decay", [])
    assert heatmap_cells(runs, "lr", "crop").panel_fields == ["weight_decay"]
    assert heatmap_cells(runs, "lr_wd", "crop").panel_fields == ["lr"]


def test_linked_field_gets_panels_only_if_its_axis_does_not_determine_it():
    linked, axes = [make_run(arch="alexnet", steps=1), make_run(arch="vgg16", steps=2)], [["arch", "steps"]]
    assert heatmap_cells(make_table(*linked, axes=axes), "arch", "crop").panel_fields == []
    assert heatmap_cells(
        make_table(*linked, make_run(arch="vgg16", steps=3), axes=axes), "arch", "crop"
    ).panel_fields == ["steps"]


def test_mask_threshold_depends_on_each_datasets_best_accuracy():
    thresholds = [compute_accuracy_threshold(best, 10) for best in (0.95, 0.5, 0.12, math.nan)]
    assert thresholds == [0.7, 0.4, 0.2, 0.2]
    runs = make_table(make_run(), make_run(data="e", data_fingerprint="b", val_accuracy=0.5))
    assert heatmap_cells(runs, "lr", "lr_wd").cells.min_accuracy.tolist() == [0.7, 0.4]


def test_where_selects_runs():
    assert heatmap_cells(
        make_runs_in_every_state(), where={"lr": ["1e-1"], "seed": 1}
    ).cells.shape_bias.tolist() == [0.4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "lr_w"}, "Did you mean lr_wd"),
        ({"x": "lr", "y": "lr"}, "different field"),
        ({"metrics": ["shape_bais"]}, "Did you mean shape_bias"),
        ({"where": {"lr": 7}}, "No run has lr=7"),
        ({"min_accuracy": 70}, "fraction"),
    ],
)
def test_invalid_option_raises_input_error(options, message):
    with pytest.raises(InputError, match=message):
        heatmap_cells(make_runs_in_every_state(), **options)


@pytest.mark.parametrize(("suffix", "signature"), [("png", b"\x89PNG"), ("PDF", b"%PDF")])
def test_save_writes_figure_and_table(tmp_path, suffix, signature):
    _, table_path = save(
        heatmap_cells(make_runs_in_every_state(), by=["seed"], metrics=["shape_accuracy"]),
        tmp_path / f"figure.{suffix}",
    )
    assert (tmp_path / f"figure.{suffix}").read_bytes().startswith(signature)
    assert len(parse_csv(table_path.read_text())) == 12


def test_figure_has_annotations_and_literal_names(tmp_path):
    save(heatmap_cells(make_runs_in_every_state(name=r"$\bad{$ <b>", demo=True)), tmp_path / "figure.svg")
    svg = (tmp_path / "figure.svg").read_text()
    for text in (
        r"$\bad{$ &lt;b&gt;",
        "Demo on generated images",
        "accuracy under 70.0%",
        ">n=1<",
        ">chance<",
    ):
        assert text in svg


def test_csv_escapes_spreadsheet_formulas():
    (row,) = parse_csv(format_csv(pd.DataFrame({"data": ["=1+1"], "loss": [-0.5], "bias": [math.nan]})))
    assert row == {"data": "'=1+1", "loss": "-0.5", "bias": ""}


def test_run_without_bias_neither_sets_threshold_nor_is_masked():
    unscored = {"stimuli_scored": 0, "shape_bias": math.nan}
    runs = make_table(
        make_run(lr=1, val_accuracy=0.5),
        make_run(lr=2, **unscored),
        make_run(lr=3, val_accuracy=0.1, **unscored),
    )
    cells = heatmap_cells(runs, "lr", "crop").cells
    assert cells.state.tolist() == ["shown"] * 3 and set(cells.min_accuracy) == {0.4}


def test_field_linked_to_omitted_field_still_distinguishes_recipes():
    runs = make_table(
        make_run(lr=0.1, weight_decay=1e-4),
        make_run(lr=0.01, weight_decay=1e-3),
        axes=[["weight_decay", "lr"]],
    )
    assert heatmap_cells(runs, "crop", "flip").cells.finished.tolist() == [1, 1]
