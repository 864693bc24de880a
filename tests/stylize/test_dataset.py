import csv
import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image
from typer.testing import CliRunner

from tests.stylize.published import apply_reference_adain, read_file_tree
from tests.support import SYNSETS, make_noise_image, save_image
from texbias import InputError
from texbias.cli.main import app
from texbias.data.sampling.subset import select_subset
from texbias.data.sources.decode import decode_image
from texbias.data.sources.layouts import open_source
from texbias.data.sources.pack import has_ffcv
from texbias.data.stylize_record import read_record
from texbias.stylize.dataset import stylize
from texbias.stylize.transfer import Stylizer


@pytest.fixture(scope="module")
def run_stylize(small_dataset_path, style_directory, stylizer):
    def run_stylize(output, source=small_dataset_path, styles=style_directory, stylizer=stylizer, **options):
        return stylize(source, styles, output, stylizer, **{"style_size": 32} | options)

    return run_stylize


@pytest.fixture(scope="module")
def stylized_path(run_stylize, tmp_path_factory):
    root = tmp_path_factory.mktemp("done")
    run_stylize(root)
    return root


def compute_max_difference(actual, expected):
    return np.abs(actual.astype(int) - expected).max()


def write_dataset(root, names, size=(32, 48)):
    generator = np.random.default_rng(0)
    for index, directory in enumerate(["train/a", "train/b", "val/a"]):
        for name in names:
            save_image(make_noise_image(index, generator, size), root / directory / name)
    return root


@pytest.mark.parametrize("alpha", [1.0, 0.4])
def test_batched_output_equals_reference_adain(run_stylize, adain_weights, style_directory, tmp_path, alpha):
    source = write_dataset(tmp_path / "source", ["0.png", "1.png"])
    stylizer = Stylizer(*adain_weights[0], alpha=alpha, size=16)
    rows = run_stylize(tmp_path / "out", source, stylizer=stylizer, natural=False)
    assert len(rows) == 6 and len({row.style_image for row in rows}) > 1
    for row in rows:
        content = decode_image(f"{source / row.content}.png")
        style = decode_image(str(style_directory / row.style_image))
        expected = apply_reference_adain(*adain_weights[1], content, style, alpha)
        assert expected.std() > 5
        assert compute_max_difference(decode_image(str(tmp_path / "out" / row.file)), expected) <= 1


def test_layout_and_record(stylized_path, small_dataset_path, style_directory):
    rows = read_record(stylized_path)
    assert {row.file for row in rows} == {
        str(p.relative_to(stylized_path)) for p in stylized_path.glob("*/*/*/*")
    }
    assert len(rows) == 2 * 4 * 4 and SYNSETS[-1] not in {row.class_name for row in rows}
    for row in rows:
        original = small_dataset_path / f"{row.content}.JPEG"
        assert Path(row.file).parts[:3] == (row.split, row.class_name, row.style)
        if row.style == "natural":
            assert (stylized_path / row.file).read_bytes() == original.read_bytes() and not row.style_image
        else:
            assert decode_image(str(stylized_path / row.file)).shape == decode_image(str(original)).shape
            assert (style_directory / row.style_image).is_file()
    assert json.loads((stylized_path / "stylize.json").read_text())["complete"] is True


def test_record_is_readable_after_spreadsheet_round_trip(stylized_path, tmp_path):
    header, *rows = csv.reader((stylized_path / "images.csv").read_text("utf-8").splitlines())

    def save_and_read(rows):
        with (tmp_path / "images.csv").open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=";").writerows(
                [["Set 1"], *([*row[::-1], "note"] for row in rows), [""] * 7]
            )
        return read_record(tmp_path)

    assert save_and_read([header, *rows]) == read_record(stylized_path)
    with pytest.raises(InputError, match="line 4: style_image is empty"):
        save_and_read([header, rows[0], [*rows[1][:-1], ""]])
    with pytest.raises(InputError, match="not 'Val'"):
        save_and_read([header, [rows[0][0], "Val", *rows[0][2:]]])


def test_output_depends_on_seed_and_not_on_batch(run_stylize, stylized_path, adain_weights, tmp_path):
    unbatched = Stylizer(*adain_weights[0], size=16, batch_size=1)
    subset_rows = run_stylize(tmp_path / "subset", stylizer=unbatched, images_per_class=2)
    assert set(subset_rows) < set(read_record(stylized_path))
    for row in subset_rows:
        actual, expected = (
            decode_image(str(root / row.file)) for root in (tmp_path / "subset", stylized_path)
        )
        assert compute_max_difference(actual, expected) <= 1
    assert not set(run_stylize(tmp_path / "other", seed=1, images_per_class=2)) <= set(subset_rows)


@pytest.mark.parametrize("rename_count", [1, 2, 20, 34, 35])  # marker, 32 images, record, marker
def test_a_killed_run_resumes_to_the_same_files(run_stylize, stylized_path, tmp_path, rename_count):
    def run_until_killed():
        replace, count = os.replace, iter(range(1, 100))
        os.replace = lambda *a: (
            os.kill(os.getpid(), signal.SIGKILL) if next(count) == rename_count else replace(*a)
        )
        run_stylize(tmp_path)

    child = multiprocessing.get_context("fork").Process(target=run_until_killed)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    with pytest.raises(InputError):
        open_source(tmp_path)
    inodes = {path: path.stat().st_ino for path in tmp_path.glob("*/*/*/*")}
    run_stylize(tmp_path)
    assert read_file_tree(tmp_path) == read_file_tree(stylized_path)
    assert all(path.stat().st_ino == inode for path, inode in inodes.items())


def test_rejected_calls_write_nothing(
    run_stylize, stylized_path, small_dataset_path, style_directory, tmp_path
):
    before = read_file_tree(stylized_path)
    shutil.copytree(small_dataset_path, tmp_path / "broken")
    next((tmp_path / "broken/val").rglob("*.JPEG")).write_text("no image")
    for output, options, message in [
        (stylized_path, {"seed": 1}, "seed was 0, not 1"),
        (stylized_path, {"styles": style_directory / "ink"}, "styles was"),
        (tmp_path, {}, "already exists"),
        (style_directory / "new", {}, "inside the input"),
        (tmp_path / "new", {"source": stylized_path}, "already have style classes"),
        (tmp_path / "new", {"source": tmp_path / "broken", "every_class": True}, "Cannot read the image"),
        (tmp_path / "new", {"styles": style_directory / "ink", "style_classes": "folders"}, "no style class"),
        (
            tmp_path / "new",
            {"styles": stylized_path / "train" / SYNSETS[0], "style_classes": "folders"},
            "the natural",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            run_stylize(output, **options)
    assert read_file_tree(stylized_path) == before and not (tmp_path / "new").exists()
    with FileLock(tmp_path / "busy/.lock"), pytest.raises(InputError, match="Another"):
        run_stylize(tmp_path / "busy")


def test_stems_are_unique_and_unusual_images_keep_their_size(run_stylize, adain_weights, tmp_path):
    source = write_dataset(tmp_path / "source", ["x.jpg", "x.png", "X.bmp", "deep/x.png", "y z .png"], (9, 7))
    shutil.copy(source / "train/a/x.png", source / "train/a/deep/x.png")
    save_image(Image.new("LA", (200, 1)), source / "train/b/strip.png")
    rows = run_stylize(tmp_path / "out", source, stylizer=Stylizer(*adain_weights[0], size=24))
    assert len({row.content.lower() for row in rows}) == 16 == len(list(tmp_path.glob("out/*/*/stylized/*")))
    assert read_record(tmp_path / "out") == rows
    assert decode_image(str(tmp_path / "out/train/b/stylized/strip.png")).shape == (1, 200, 3)
    assert decode_image(str(tmp_path / "out/val/a/stylized/y z .png")).shape == (9, 7, 3)


@pytest.mark.parametrize(
    ("mode", "names"), [("folders", {"cubist", "ink"}), ("images", {"=one", "deux é", "three", "four"})]
)
def test_style_classes(run_stylize, tmp_path, mode, names):
    rows = run_stylize(tmp_path, style_classes=mode, natural=False, images_per_class=1)
    assert rows == read_record(tmp_path) and len(rows) == len(names) * len({row.content for row in rows})
    assert all(row.style in row.style_image for row in rows)
    assert ",=" not in (tmp_path / "images.csv").read_text()
    assert set(select_subset(open_source(tmp_path), False, None).labels.styles["train"]) == names


@pytest.mark.skipif(not has_ffcv(), reason="needs FFCV")
def test_packs_work_as_source_and_as_output(run_stylize, stylized_path, small_dataset_path, tmp_path):
    for source, name in ((stylized_path, "after"), (small_dataset_path, "before")):
        assert CliRunner().invoke(app, ["pack", str(source), "-o", str(tmp_path / name)]).exit_code == 0
    unpacked = select_subset(open_source(stylized_path), False, None)
    packed = select_subset(open_source(tmp_path / "after"), False, None)
    assert unpacked.fingerprint == packed.fingerprint
    assert np.unique(packed.labels.exemplars["train"], return_counts=True)[1].tolist() == [2] * 12

    def read_images(root):
        return sorted((r.style_image, decode_image(str(root / r.file)).tobytes()) for r in read_record(root))

    run_stylize(tmp_path / "again", tmp_path / "before")
    assert read_images(tmp_path / "again") == read_images(stylized_path)


def test_stylize_command_validates_options_and_reports_counts(
    small_dataset_path, style_directory, adain_weights, tmp_path
):
    def invoke(*options):
        return CliRunner().invoke(
            app, ["stylize", str(small_dataset_path), "-o", str(tmp_path), *map(str, options)]
        )

    error = str(invoke("--styles", style_directory).exception)
    assert all(hint in error for hint in ("--encoder", "train-decoder"))
    assert "either" in str(invoke().exception)
    assert "does not go" in str(invoke("--conflict", "--no-natural").exception)
    decoder, encoder = adain_weights[0]
    weights = ["--decoder", decoder, "--encoder", encoder, "--size", 16, "--style-size", 16]
    options = ["--labeling", "imagenet", "--images-per-class", 1, "--no-natural"]
    assert "10 stylized and 0 natural" in invoke("--styles", style_directory, *weights, *options).output
