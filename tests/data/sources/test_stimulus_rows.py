import shutil

import numpy as np
import pytest

from texbias import InputError
from texbias.config.components import Component
from texbias.config.options import Options
from texbias.data.sources.stimuli import find_stimuli
from texbias.measures.trials import StimulusLabels
from texbias.planning.sources import DataResolver


def find_rows(path, rows):
    return find_stimuli(path, layout=Component(lambda path: rows))


@pytest.fixture
def image_directory(stimuli, tmp_path):
    """Three different images, named a.png, b.png and c.png."""
    for name, file in zip("abc", sorted(stimuli.glob("cat/*")), strict=False):
        shutil.copy(file, tmp_path / f"{name}.png")
    return tmp_path


def test_documented_layout_matches_named_files(doc_examples, stimuli, dataset_path, tmp_path):
    expected, lines = find_stimuli(stimuli), ["file,shape,texture,shape_image,texture_image"]
    for index in np.random.default_rng(0).permutation(len(expected.names)):
        shutil.copy(expected.paths[index], tmp_path / f"{index}.png")
        shape, texture, number = expected.shapes[index], expected.textures[index], expected.names[index][-1]
        lines.append(f"{index}.png,{shape.title()},{texture},{number},{number}")
    (tmp_path / "hard.csv").write_text("\n".join(lines))
    layout = "stimulus_layout:list_stimuli(table='hard.csv')"
    options = Options(data=dataset_path, stimuli=tmp_path, stimulus_layout=layout, out=tmp_path)
    assert DataResolver(options).load_stimuli().fingerprint == expected.fingerprint


def test_names_encode_classes_and_shared_exemplars(image_directory):
    rows = [
        ("a.png", "mp3", "t-shirt", "y.jpg", 7),
        ("b.png", "mp3", "t-shirt", "x.jpg", 7),
        ("c.png", 10, "mp3", "x.jpg", "z.jpg"),
    ]
    stimuli = find_rows(image_directory, rows)
    assert stimuli.names.tolist() == ["10(1)-mp3(1)", "mp3(1)-t-shirt(7)", "mp3(2)-t-shirt(7)"]
    assert stimuli.paths.tolist() == [str(image_directory / f"{name}.png") for name in "cba"]
    labels = StimulusLabels.from_names(stimuli.names.tolist())
    assert labels.shapes.tolist() == stimuli.shapes.tolist() == ["10", "mp3", "mp3"]
    assert labels.texture_exemplars.tolist() == ["mp3(1)", "t-shirt(7)", "t-shirt(7)"]


def test_default_exemplars_depend_only_on_content_and_labels(image_directory):
    rows = [(f"{name}.png", "cat", "dog") for name in "abc"]
    expected = find_rows(image_directory, rows)
    assert expected.names.tolist() == ["cat1-dog1", "cat2-dog2", "cat3-dog3"]
    (image_directory / "a.png").rename(image_directory / "z.png")
    rows = [*rows[:0:-1], ("z.png", "cat", "dog")]
    assert find_rows(image_directory, rows).fingerprint == expected.fingerprint
    assert (
        find_rows(image_directory, [*rows[:2], ("z.png", "cat", "oven")]).fingerprint != expected.fingerprint
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        (
            [("a.png", "cat", "dog", 1)],
            r"Expected \(file, shape, texture\) or \(file, shape, texture, shape_ex",
        ),
        ([("a.png", "cat", "dog"), ("b.png", "cat", "dog", 1, 1)], "Expected 3 values, as in the first row"),
        ([("missing.png", "cat", "dog")], "Expected a file at"),
        ([("a.png", "cat", None)], "integer as texture"),
        ([("a.png", "cat", "dog", 1.5, 1)], "integer as shape_exemplar"),
        ([("a.png", "t-shirt/top", "dog")], "without slashes"),
        ([("a.png", "a(1)-b", "dog1")], "cannot hold the class"),
        ([("a.png", "cat", "dog"), ("a.png", "dog", "cat")], r"a\.png twice"),
        ([("a.png", "cat", "dog", 1, 2), ("b.png", "Cat", "dog", "1", 2)], "one image per pair of exemplars"),
    ],
)
def test_invalid_rows_raise_input_error(image_directory, rows, message):
    with pytest.raises(InputError, match=f"The stimulus layout __main__:lambda.*{message}"):
        find_rows(image_directory, rows)
