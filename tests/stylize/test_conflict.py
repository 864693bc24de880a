from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.stylize.published import apply_reference_adain, read_file_tree
from tests.support import make_noise_image, save_image
from texbias import InputError
from texbias.data.sources.decode import decode_image
from texbias.data.sources.layouts import open_source
from texbias.data.sources.observers import Observer, read_observers, write_observer
from texbias.data.sources.stimuli import find_stimuli
from texbias.data.stylize_record import read_record
from texbias.measures.trials import StimulusLabels
from texbias.stylize.conflict import make_stimuli, pair_exemplars


def write_dataset(root, classes, val_count=4):
    generator = np.random.default_rng(0)
    for class_index, name in enumerate(classes):
        for i, split in enumerate(["train", *["val"] * val_count]):
            save_image(make_noise_image(class_index, generator, (16, 20)), root / split / name / f"{i}.png")
    return root


@pytest.mark.parametrize(
    ("class_names", "first_name"),
    [(["3", "Test", "train"], "31-test1"), (["1", "10", "F16-jet"], "1(1)-10(1)")],
)
def test_stimulus_names_match_their_content_and_style(
    stylizer, adain_weights, tmp_path, class_names, first_name
):
    source = write_dataset(tmp_path / "source", class_names)
    make_stimuli(source, tmp_path / "out", stylizer)
    rows, stimuli = {row.file: row for row in read_record(tmp_path / "out")}, find_stimuli(tmp_path / "out")
    assert len(stimuli.paths) == len(rows) == 3 * 2 * 2 * 2
    assert not {row.content for row in rows.values()} & {row.style_image for row in rows.values()}
    cues, exemplars = StimulusLabels.from_names(stimuli.names.tolist()), set()
    for i, file in enumerate(stimuli.paths):
        row = rows[file.removeprefix(f"{tmp_path}/out/")]
        for name, classes in (
            (row.content, (stimuli.shapes, cues.shapes)),
            (row.style_image, (stimuli.textures, cues.textures)),
        ):
            assert all(name.lower().startswith(f"val/{labels[i]}/") for labels in classes)
        content, style = (
            decode_image(f"{source / name}.png")[:, 2:18] for name in (row.content, row.style_image)
        )
        expected = apply_reference_adain(*adain_weights[1], content, style)
        assert np.abs(decode_image(file).astype(int) - expected).max() <= 1
        exemplars.add((stimuli.shape_exemplars[i], row.content))
        exemplars.add((stimuli.texture_exemplars[i], row.style_image))
    assert len(exemplars) == 3 * 4 and all(stimuli.shapes != stimuli.textures)
    assert set(open_source(tmp_path / "out").object_class_map) == {name.lower() for name in class_names}
    assert stimuli.names[0] == first_name
    observer = Observer("net", dict(zip(stimuli.names.tolist(), stimuli.textures.tolist(), strict=True)))
    assert read_observers(write_observer(observer, tmp_path)) == [observer]


def test_synsets_map_to_superclasses_and_incomplete_set_is_rejected(dataset_path, stylizer, tmp_path):
    make_stimuli(dataset_path, tmp_path, stylizer, count=1)
    expected_files = read_file_tree(tmp_path)
    (tmp_path / "dog/dog1-cat1.png").unlink()
    (tmp_path / "conflict.json").write_text((tmp_path / "conflict.json").read_text().replace("true", "false"))
    for read in (find_stimuli, open_source):
        with pytest.raises(InputError, match="incomplete"):
            read(tmp_path)
    make_stimuli(dataset_path, tmp_path, stylizer, count=1)
    assert read_file_tree(tmp_path) == expected_files
    assert find_stimuli(tmp_path).classes == {"cat", "dog", "airplane"}


@pytest.mark.parametrize(
    ("classes", "val_count", "message"),
    [
        (["a", "b(1)-c2"], 4, "cannot hold the class"),
        (["a", "A"], 4, "differ only in case"),
        (["a", "b"], 3, "3 distinct validation images of a"),
    ],
)
def test_invalid_classes_raise_input_error(stylizer, tmp_path, classes, val_count, message):
    with pytest.raises(InputError, match=message):
        make_stimuli(write_dataset(tmp_path / "source", classes, val_count), tmp_path / "out", stylizer)
    assert not (tmp_path / "out").exists()


@settings(max_examples=25)
@given(st.lists(st.integers(4, 13), min_size=2, max_size=25), st.integers(1, 1000), st.integers(0, 9))
def test_every_exemplar_has_several_partners(image_counts, count, seed):
    sizes = {f"c{i}": (n - min(3, n // 2), min(3, n // 2)) for i, n in enumerate(image_counts)}
    pairs = list(pair_exemplars(sizes, count, seed))
    assert len(set(pairs)) == len(pairs) and all(pair[0] != pair[2] for pair in pairs)
    for side in (0, 1):
        uses = Counter(pair[2 * side : 2 * side + 2] for pair in pairs)
        assert all(uses[name, i] >= 2 for name in sizes for i in range(sizes[name][side]))


@pytest.mark.parametrize(("classes", "total", "per_pair"), [(16, 1200, 5), (10, 1260, 14), (100, 2000, 1)])
def test_the_design_is_balanced_and_bounded(classes, total, per_pair):
    pairs = list(pair_exemplars({f"c{i}": (10, 3) for i in range(classes)}, 1200, 0))
    assert len(pairs) == total and set(Counter((a, b) for a, _, b, _ in pairs).values()) == {per_pair}
    assert set(Counter(pair[2] for pair in pairs).values()) == {total // classes}
