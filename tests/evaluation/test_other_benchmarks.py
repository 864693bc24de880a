import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from tests.support import run_cli_in_process, save_image, write_synset_dataset
from texbias import Classifier, InputError, save
from texbias.evaluation.benchmarks import evaluate_benchmark
from texbias.measures import burgert


class RedLevelNetwork(nn.Module):
    """Ranks the outputs that `rankings` lists for the image's red level first, in that order."""

    def __init__(self, rankings, output_count=1000):
        super().__init__()
        self.register_buffer("logits", torch.zeros(256, output_count))
        for level, outputs in rankings.items():
            self.logits[level, outputs] = 10.0 - torch.arange(len(outputs))

    def forward(self, images):
        return self.logits[(255 * images[:, 0].mean((1, 2))).round().long()]


def create_classifier(*arguments, classes=None):
    return Classifier(RedLevelNetwork(*arguments), mean=[0] * 3, std=[1] * 3, classes=classes)


def create_red_image(level):
    return Image.new("RGB", (24, 16), (level, 0, 0))


def write_anagrams(path, rows):
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    records = []
    for pair, label, level in rows:
        create_red_image(level).save(buffer := io.BytesIO(), "PNG")
        records.append({"image": {"bytes": buffer.getvalue()}, "label": label, "anagram_id": pair})
    info = {"info": {"features": {"label": {"names": ["wolf", "bear"]}}}}
    parquet.write_table(pyarrow.Table.from_pylist(records, metadata={"huggingface": json.dumps(info)}), path)
    return path


def test_configural_score_requires_both_images_and_uses_the_maximum_logit(tmp_path):
    rows = [("a", 0, 1), ("b", 0, 1), ("c", 1, 2), ("a", 1, 2), ("b", 1, 3), ("c", 0, 1)]
    file = write_anagrams(tmp_path / "test.parquet", rows)
    # At level 2 a bear is first among the categories, although the wolves have the larger mean.
    model = create_classifier({1: [269], 2: [0, 294, *range(269, 276)], 3: [30]})
    models = {"model": model, "wolves": create_classifier({level: [269] for level in (1, 2, 3)})}
    result = evaluate_benchmark(models, "configural", file, out=tmp_path)
    assert result.table.configural_shape_score.tolist() == pytest.approx([2 / 3, 0])
    assert result.table.image_accuracy.tolist() == pytest.approx([5 / 6, 1 / 2])
    assert result.differences.configural_shape_score.item() == pytest.approx(2 / 3)
    with pytest.raises(InputError, match="1,000 outputs"):
        evaluate_benchmark(create_classifier({}, 16), "configural", file, out=tmp_path)
    with pytest.raises(InputError, match="1 images with the anagram_id c"):
        evaluate_benchmark(model, "configural", write_anagrams(file, rows[:-1]), out=tmp_path)


def test_refined_bias_is_the_reciprocal_rank_of_the_best_output(tmp_path):
    for level, directory in enumerate(("shape/clock", "shape/book", "texture/zebra"), start=1):
        save_image(create_red_image(level), tmp_path / f"refined_bias_{directory}" / "0.png")
    model = create_classifier({1: [0, 892, 409], 2: [917], 3: [0, 1, 2, 340]})
    result = evaluate_benchmark(model, "refined-bias", tmp_path, out=tmp_path)
    assert result.table[result.score_names].iloc[0].tolist() == pytest.approx([0.75, 0.25, 0.75])
    assert result.table.shape_sensitivity_low.item() == 0.5
    save(result, tmp_path / "figure.svg")
    assert "Shape preference" in (tmp_path / "figure.svg").read_text()


def test_suppression_requires_a_summed_probability_above_a_half(tmp_path):
    pytest.importorskip("cv2")
    for name, levels in {"cat": [100, 110], "dog": [200, 210]}.items():
        for level in levels:
            save_image(create_red_image(level), tmp_path / "data/val" / name / f"{level}.png")
    # Greyscale maps level 100 to 30. At level 110, cat is the most probable class with less than a half.
    model = create_classifier(
        {100: [0, 1], 30: [1], 200: [2], 210: [2]}, 5, classes=["cat", "cat", "dog", None, None]
    )
    scores = evaluate_benchmark(model, "suppression", data=tmp_path / "data", out=tmp_path).table.iloc[0]
    assert scores.intact_accuracy == 0.75 and scores.colour_suppressed == pytest.approx(1 / 3)
    assert scores.global_shape_suppressed == scores.texture_suppressed_low == 1
    curves = evaluate_benchmark(model, "suppression-curves", data=tmp_path / "data", out=tmp_path).table.iloc[
        0
    ]
    assert (curves.intact_accuracy, curves["shuffle_grid/16"], curves["greyscale_blend/1.0"]) == (1, 1, 0)


def test_suppression_uses_opencv_and_exchanges_only_equal_tiles():
    cv2 = pytest.importorskip("cv2")
    image = np.random.default_rng(0).integers(0, 256, (300, 260, 3), dtype=np.uint8)
    intact, coarse, fine, smooth, grey = np.split(burgert.suppress_cues(image, burgert._TRANSFORMS, -1), 5)
    assert np.array_equal(smooth, cv2.bilateralFilter(cv2.resize(image, (224, 224)), 12, 170, 75))
    assert np.array_equal(grey[..., 2], cv2.cvtColor(intact, cv2.COLOR_RGB2GRAY))
    for shuffled in (coarse, fine):
        assert np.array_equal(np.sort(shuffled, axis=None), np.sort(intact, axis=None))
    positions = np.arange(224**2).reshape(224, 224)
    offsets = burgert.shuffle_grid(positions, np.random.default_rng(0), 6) - positions
    assert 18 < len(np.unique(offsets)) <= 36


def test_suppression_takes_a_fixed_number_of_images_per_class(tmp_path, monkeypatch):
    pytest.importorskip("cv2")
    from texbias.data.sources.layouts import open_source

    monkeypatch.setattr(burgert, "IMAGES_PER_CLASS", 3)
    source = open_source(write_synset_dataset(tmp_path, train_count=1))
    assert "on 9 images of 3 classes" in burgert.load_benchmark(source).description


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--benchmark", "humans"], "Did you mean human"),
        (["--benchmark", "human", "--mapping", "sum"], "--mapping does not apply"),
        (["--benchmark", "configural"], "only for --benchmark human"),
        (["--datasets", "edge"], "--datasets requires --benchmark"),
    ],
)
def test_options_that_do_not_apply_are_refused(options, message):
    assert message in run_cli_in_process("eval", "edge_model.csv", *options, expected_status=2).stderr
