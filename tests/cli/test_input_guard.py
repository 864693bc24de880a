"""No output replaces an input of its command."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from tests.analysis.simulated import make_grid_settings, simulate_sweep, write_sweep
from tests.support import REPOSITORY_ROOT, write_stimuli, write_synset_dataset
from texbias import InputError
from texbias.cli.main import app
from texbias.data.sources.observers import Observer, write_observer
from texbias.models.architectures.small_cnn import build_small_cnn
from texbias.tracking.store import TrackingStore

OBSERVER_FILE = "people/cue-conflict_subject-01_session-1.csv"
NETWORK_OPTIONS = "--arch small_cnn --resolution 24"
EVAL, CKA = f"eval weights.pt {NETWORK_OPTIONS}", f"cka weights.pt weights.pt {NETWORK_OPTIONS}"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    root = tmp_path_factory.mktemp("workspace")
    write_stimuli(root / "stimuli")
    write_synset_dataset(root / "data", train_count=1, val_count=1)
    (root / "data/LOC_val_solution.csv").write_text("ImageId,PredictionString")
    torch.save(build_small_cnn(16).state_dict(), root / "weights.pt")
    write_observer(Observer("subject-01", {"cat1-dog1": "cat", "dog1-cat1": "cat"}), root / "people")
    results = simulate_sweep(make_grid_settings(lr=[0.1, 0.2], seed=[0]), name="sweep")
    write_sweep(TrackingStore(root / "results", create=True), results)
    return root


@pytest.fixture(autouse=True)
def working_directory(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("TEXBIAS_STIMULI", "stimuli")


def invoke_command(command, program=app):
    assert CliRunner().invoke(program, command.split(), catch_exceptions=False).exit_code == 0


def assert_refused(command, input_path):
    content = Path(input_path).read_bytes()
    with pytest.raises(InputError, match="would overwrite input"):
        invoke_command(command)
    assert Path(input_path).read_bytes() == content


@pytest.mark.parametrize("link", ["none", "symbolic", "hard", "directory"])
@pytest.mark.parametrize(
    ("command", "pattern"),
    [
        (f"eval {OBSERVER_FILE}", OBSERVER_FILE),
        (f"{EVAL} --people people", OBSERVER_FILE),
        (EVAL, "stimuli/cat/*.png"),
        (f"{EVAL} --data data", "data/*.csv"),
        (f"{EVAL} --measure dimensionality --pairs people", OBSERVER_FILE),
        (CKA, "stimuli/dog/*.png"),
        ("tradeoff sweep --people people", OBSERVER_FILE),
        (f"classes sweep --people {OBSERVER_FILE}", OBSERVER_FILE),
        ("compare sweep lr=0.1 lr=0.2 --people people", OBSERVER_FILE),
        *(
            (f"{name} sweep", "results/**/decisions.csv")
            for name in ("effects", "correlation", "curves", "export")
        ),
    ],
)
def test_an_output_that_is_an_input_is_refused(command, pattern, link, tmp_path):
    input_path = min(Path().glob(pattern))
    output = tmp_path / input_path.name
    if link == "none":
        output = input_path
    elif link == "symbolic":
        output.symlink_to(input_path.absolute())
    elif link == "hard":
        output.hardlink_to(input_path)
    else:
        output = tmp_path / "link" / input_path.name
        output.parent.symlink_to(input_path.parent.absolute())
    assert_refused(f"{command} -o {output}", input_path)


def test_the_target_of_a_link_among_the_inputs_is_refused(tmp_path):
    image = shutil.copy("stimuli/cat/cat1-dog1.png", tmp_path / "original.png")
    (tmp_path / "val/cat").mkdir(parents=True)
    (tmp_path / "val/cat/0.png").symlink_to(image)
    (tmp_path / "val/cat/cycle").symlink_to(tmp_path / "val")
    assert_refused(f"{EVAL} --data {tmp_path} -o {image}", image)


def test_secondary_outputs_that_are_inputs_are_refused(tmp_path):
    observer_file = shutil.copy(OBSERVER_FILE, tmp_path / "figure.models.csv")
    assert_refused(f"eval {observer_file} -o {tmp_path}/figure.pdf", observer_file)
    assert_refused(f"eval {OBSERVER_FILE} --decisions people", OBSERVER_FILE)
    decisions = min(Path("results").rglob("decisions.csv"))
    for name in ("heatmap.cells.csv", "report.html"):
        (tmp_path / name).symlink_to(decisions.absolute())
    assert_refused(f"heatmap sweep -o {tmp_path}/heatmap.png", decisions)
    assert_refused(f"report sweep -o {tmp_path}/report.html", decisions)
    assert not list(tmp_path.glob("*.p??"))


def test_an_earlier_output_beside_the_inputs_is_replaced():
    for command, output in ((f"{EVAL} --data data", "data/scores.csv"), ("export sweep", "results/runs.csv")):
        Path(output).write_text("earlier")
        invoke_command(f"{command} -o {output}")
        assert "shape_bias" in Path(output).read_text()
        Path(output).unlink()


@pytest.mark.parametrize(
    "command",
    ["pack data", "generate navon", "generate corruptions data", "train-decoder data --styles stimuli"],
)
@pytest.mark.parametrize("pattern", ["data", "data/val/*/*.JPEG"])
def test_commands_that_generate_data_refuse_an_input(command, pattern, tmp_path):
    (tmp_path / "link").symlink_to(min(Path().glob(pattern)).absolute())
    with pytest.raises(InputError, match=r"already exists|inside the input"):
        invoke_command(f"{command} -o {tmp_path}/link")


def test_a_script_replaces_a_link_at_its_output_path_and_not_the_links_target():
    decisions = min(Path("results").rglob("decisions.csv"))
    content, output = decisions.read_bytes(), Path("results/figures/figure6.cells.csv")
    output.parent.mkdir(exist_ok=True)
    output.symlink_to(decisions.absolute())
    invoke_command("--sweep sweep", runpy.run_path(str(REPOSITORY_ROOT / "analysis/figure6.py"))["app"])
    assert decisions.read_bytes() == content != output.read_bytes()
