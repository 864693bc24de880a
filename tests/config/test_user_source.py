"""The source files that a user component's fingerprint covers, and that are copied to workers."""

import importlib
import shutil
import sys

import pytest

from texbias.config.components import compute_code_fingerprint, import_component, unload_edited_modules
from texbias.config.user_source import copy_source_files, find_source_files, list_uninstalled_files


@pytest.fixture
def write_files(tmp_path, monkeypatch):
    """Writes a user's files, and returns the fingerprint of an architecture among them."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_and_fingerprint(files, arch="mine:net"):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()
        return compute_code_fingerprint(arch)

    yield write_and_fingerprint
    for name in list(sys.modules):
        if name.partition(".")[0] in ("mine", "helper", "lab"):
            del sys.modules[name]


NET_SOURCE = "def net(n): return CFG\n"


# In each case, replacing 111 with 222 changes the behaviour of the module or of `net`.
EDITED_SOURCES = {
    "update": {"mine.py": "CFG = {}\nCFG.update(width=111)\n" + NET_SOURCE},
    "append": {"mine.py": "CFG = []\nfor i in (111,): CFG.append(i)\n" + NET_SOURCE},
    "alias": {"mine.py": "CFG = {}\nOTHER = CFG\nOTHER['width'] = 111\n" + NET_SOURCE},
    "assigned call": {"mine.py": "CFG = {}\ndef fill(): CFG['width'] = 111\n_ = fill()\n" + NET_SOURCE},
    "decorator": {"mine.py": "CFG = []\n@CFG.append\ndef block(): return 111\n" + NET_SOURCE},
    "subclass": {
        "mine.py": "CFG = []\nclass Base:\n def __init_subclass__(cls): CFG.append(cls)\n"
        "class Block(Base): width = 111\n" + NET_SOURCE
    },
    "class body": {"mine.py": "CFG = []\nclass Unused: CFG.append(111)\n" + NET_SOURCE},
    "reflection": {"mine.py": "def block(): return 111\ndef net(n): return globals()['block']()"},
    "import": {"mine.py": "from helper import CFG\n" + NET_SOURCE, "helper.py": "CFG = 111"},
    "star import": {"mine.py": "from helper import *\n" + NET_SOURCE, "helper.py": "CFG = 111"},
    "import for its effect": {"mine.py": "import helper\n" + NET_SOURCE, "helper.py": "print(111)"},
    "local import": {"mine.py": "def net(n):\n import helper", "helper.py": "CFG = 111"},
    "dynamic import": {"mine.py": "def net(n): __import__('hel' + 'per')", "helper.py": "CFG = 111"},
    "circular import": {
        "mine.py": "WIDTH = 111\nfrom helper import CFG\n" + NET_SOURCE,
        "helper.py": "from mine import WIDTH as CFG",
    },
    "re-export": {"mine.py": "from helper import net", "helper.py": "def net(n): return 111"},
    "package": {
        "mine.py": "from lab.nets import CFG\n" + NET_SOURCE,
        "lab/__init__.py": "",
        "lab/nets.py": "from .blocks.conv import CFG",
        "lab/blocks/conv.py": "CFG = 111",
    },
    "package's __init__": {
        "mine.py": "import lab.nets\n" + NET_SOURCE,
        "lab/__init__.py": "x = 111",
        "lab/nets.py": "",
    },
    "data file": {"mine.py": "def net(n): return open('config.json')", "config.json": "111"},
}


@pytest.mark.parametrize("files", EDITED_SOURCES.values(), ids=EDITED_SOURCES)
def test_edit_changes_fingerprint_and_file_is_copied(write_files, files, tmp_path_factory):
    original_fingerprint = write_files(files)
    assert (
        write_files({name: text.replace("111", "222") for name, text in files.items()})
        != original_fingerprint
    )
    copy_source_files(list_uninstalled_files(["mine:net"]), directory := tmp_path_factory.mktemp("worker"))
    assert {str(path.relative_to(directory)) for path in directory.rglob("*.*")} == set(files)


SWEEP_SOURCE = '''"""A docstring."""
import numpy as np
import torch
from texbias import Recipe, Sweep

WIDTH = 8
RATES = list(np.logspace(-3, 0, 111))

class Unused(torch.nn.Module):
    def forward(self): return 111

def list_seeds(): return [111]

def net(n): return torch.nn.Linear(WIDTH, n).eval()

sweep = Sweep(Recipe(arch="mine:net"), {"lr": RATES, "seed": list_seeds()})
if __name__ == "__main__":
    print(111)
    sweep()
'''


def test_fingerprint_ignores_axes_and_unused_code_and_matches_release_0_2_2(write_files):
    assert write_files({"mine.py": SWEEP_SOURCE}) == "64b8684eb50f169c"
    assert write_files({"mine.py": "# note\n" + SWEEP_SOURCE.replace("111", "222")}) == "64b8684eb50f169c"
    assert [file.module for file in find_source_files("mine:net")] == ["mine"]  # excludes installed libraries


def test_copied_source_has_same_fingerprint(write_files, tmp_path, tmp_path_factory, monkeypatch):
    expected = write_files(EDITED_SOURCES["package"])
    copy_source_files(list_uninstalled_files(["mine:net"]), directory := tmp_path_factory.mktemp("worker"))
    shutil.rmtree(tmp_path)
    monkeypatch.syspath_prepend(directory)
    del sys.modules["mine"], sys.modules["lab"]
    assert compute_code_fingerprint("mine:net") == expected


def test_edited_module_is_reimported(write_files):
    for value in (111, 2222):
        write_files({"mine.py": "from helper import CFG\n" + NET_SOURCE, "helper.py": f"CFG = {value}"})
        unload_edited_modules("mine:net")
        assert (function := import_component("mine:net"))(1) == value
    unload_edited_modules("mine:net")
    assert import_component("mine:net") is function
