"""examples/augmentation.ipynb, executed in a real kernel with a smaller sweep."""

import ast
import base64
import re

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell

from tests.support import REPOSITORY_ROOT, parse_csv

NOTEBOOK_PATH = REPOSITORY_ROOT / "examples/augmentation.ipynb"

NETWORK_CELL = """
from torch import nn

class TinyNetwork(nn.Sequential):
    def __init__(self, output_count):
        features = nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        super().__init__(*features, nn.Linear(8, output_count))

overrides = {"arch": TinyNetwork, "steps": 20, "augmentation.strength": [0, 0.6], "seed": [0, 1]}
sweep = sweep.apply_overrides(overrides)
"""
DRY_RUN_CELL = 'sweep.run("grating", dry_run=True);'


class RecordingClient(NotebookClient):
    """Keeps each update of a display, of which the notebook has only the last."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.display_updates = []

    def process_message(self, message, *arguments):
        if message["msg_type"] == "update_display_data":
            self.display_updates.append(message["content"]["data"].get("text/html", ""))
        return super().process_message(message, *arguments)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def client(directory):
    """The client after it has executed the notebook, and then the definitions again with dry runs."""
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    ids, sources = [cell.id for cell in notebook.cells], {cell.id: cell.source for cell in notebook.cells}
    notebook.cells.insert(ids.index("sweep") + 1, new_code_cell(NETWORK_CELL))
    edited_source = sources["augmentation"].replace("0.5 + 2 *", "0.5 + 3 *")
    for cell_id, source in (("unchanged", sources["augmentation"]), ("edited", edited_source)):
        notebook.cells += map(new_code_cell, (source, sources["sweep"], NETWORK_CELL))
        notebook.cells.append(new_code_cell(DRY_RUN_CELL, id=cell_id))
    notebook.cells.append(new_code_cell("type(network.model).__name__", id="network"))

    client = RecordingClient(notebook, timeout=600, resources={"metadata": {"path": directory}})
    with pytest.MonkeyPatch.context() as monkeypatch:
        (directory / "home").mkdir()
        monkeypatch.setenv("HOME", str(directory / "home"))
        for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "MPLCONFIGDIR"):
            monkeypatch.setenv(name, str(directory / name))
        for name in ("TEXBIAS_OUT", "TEXBIAS_STORAGE"):
            monkeypatch.delenv(name, raising=False)
        client.execute()  # the kernel listens on 127.0.0.1
    return client


def get_outputs(client, cell_id):
    return next(cell.outputs for cell in client.nb.cells if cell.id == cell_id)


def get_stdout(client, cell_id):
    return "".join(output.text for output in get_outputs(client, cell_id) if output.get("name") == "stdout")


def get_result(client, cell_id, mime_type="text/html"):
    (result,) = (output for output in get_outputs(client, cell_id) if output.output_type == "execute_result")
    return result.data[mime_type]


def test_notebook_is_stored_without_outputs():
    notebook = nbformat.read(NOTEBOOK_PATH, as_version=4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_run_shows_the_plan_a_progress_bar_and_the_runs(client):
    stdout = get_stdout(client, "run")
    assert "4 in all: 0 done, 4 to train" in stdout and "[4/4] " in stdout and "\x1b" not in stdout
    assert "<progress></progress> Starting Ray" in client.display_updates
    assert '<progress value="1.000"></progress> 4 of 4 runs, 100% of the work' in client.display_updates
    table = get_result(client, "run")
    assert "<th>augmentation.strength</th>" in table and table.count("<td>finished</td>") == 4


def test_figure_is_a_png_with_intervals(client, directory):
    html = get_result(client, "figure")
    assert base64.b64decode(re.search(r"data:image/png;base64,([^\"]+)", html)[1]).startswith(b"\x89PNG")
    assert (directory / "grating.pdf").read_bytes().startswith(b"%PDF")
    rows = parse_csv((directory / "grating.recipes.csv").read_text())
    assert [float(row["augmentation.strength"]) for row in rows] == [0, 0.6]
    for row in rows:
        assert float(row["shape_bias_low"]) < float(row["shape_bias"]) < float(row["shape_bias_high"])
        assert f"{100 * float(row['shape_bias_low']):.1f}" in html.partition("<table")[2]


def test_class_from_a_cell_trains_and_loads(client):
    assert "arch=__main__:TinyNetwork" in get_stdout(client, "run")
    assert get_result(client, "network", "text/plain") == "'TinyNetwork'"
    assert len(ast.literal_eval(get_result(client, "model", "text/plain"))) == 2


def test_redefinition_trains_again_only_if_the_code_changed(client):
    assert "4 in all: 4 done, 0 to train" in get_stdout(client, "unchanged")
    assert "4 in all: 0 done, 4 to train" in get_stdout(client, "edited")


def test_kernel_prints_no_warning_and_does_not_write_to_home(client, directory):
    outputs = [output for cell in client.nb.cells for output in cell.get("outputs", [])]
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    assert not list((directory / "home").iterdir())
