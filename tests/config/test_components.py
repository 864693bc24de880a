import functools
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import REPOSITORY_ROOT, run_command
from texbias import Component, InputError, Recipe, Sweep
from texbias.config.components import compute_code_fingerprint, unload_edited_modules
from texbias.config.fields import FIELDS, parse_field
from texbias.config.grid import parse_assignments
from texbias.config.objects import serialize_objects
from texbias.config.values import format_value

TEXT = st.text(st.characters(categories=["L", "N", "P", "S"]) | st.just(" "), min_size=1, max_size=8)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e20, 1e20) | TEXT.filter(str.strip)


@given(st.dictionaries(st.sampled_from(["size", "mode", "target"]), SCALARS))
def test_a_component_survives_its_text_form(arguments):
    component = Component("mine:f", **arguments)
    assert Component.parse(str(component)) == component and " " not in str(component)


@given(SCALARS)
def test_a_logged_argument_gives_the_same_key(value):
    recipe = Recipe(arch=Component("mine:f", size=value))
    logged = recipe.to_params()["arch.size"]
    for text in (str(logged), format_value(logged)):
        assert recipe.replace(**{"arch.size": text}).compute_key("a") == recipe.compute_key("a")


def test_equal_arguments_have_one_type():
    assert {repr(parse_field("arch.size", value)) for value in (2, 2.0, "2", "2e0", np.float32(2))} == {"2"}
    assert parse_field("arch.name", "007") == "007"
    with pytest.raises(InputError, match=r"arch.size=\(1, 2\) .* not a tuple"):
        parse_field("arch.size", (1, 2))


def test_arguments_are_converted_to_the_parameter_types():
    def echo(first, rate=0.5, label="a", count: int = 1):
        return rate, label, count

    assert repr(Component(echo, rate=1, label=7).bind("measure", "first")(0)) == "(1.0, '7', 1)"
    assert Component(echo, rate=None, label="none").bind("measure", "first")(0) == (None, "none", 1)
    with pytest.raises(InputError, match=r"takes count as int, and got 1\.5"):
        Component(echo, count=1.5).bind("measure", "first")


def test_an_importable_object_is_named_by_its_module():
    assert Component(functools.partial(torch.optim.AdamW, eps=0.1)) == Component(
        "torch.optim.adamw:AdamW", eps=0.1
    )


def test_american_spellings_set_the_stored_fields():
    american = {"optimizer": "adam", "normalize": "half", "color": 1, "micro_batch_size": 32}
    expected = Recipe(optimiser="adam", normalise="half", colour=1, part_size=32)
    assert Recipe(**american) == expected == Sweep(axes=american).list_recipes()[0]
    assert Recipe(init=american) == Recipe(init="parent").replace(
        **{f"init.{k}": v for k, v in american.items()}
    )
    with pytest.raises(InputError, match="colour is given twice"):
        Recipe(color=1, colour=0)


def test_a_parent_inherits_arch_arguments_only():
    child = Recipe(arch=Component("mine:f", width=2), objective=Component("mine:g", weight=3), init={"lr": 1})
    assert child.get_lineage()[1].arguments == (("arch.width", 2),)
    assert child.replace(**{"init.arch.width": 4}).to_params()["init.arch.width"] == 4
    assert replace(child, lr=0.5).arguments == child.arguments


def test_overriding_a_component_with_a_built_in_one_drops_its_arguments():
    sweep = Sweep(Recipe(augmentation=Component("mine:f", size=2)), {"augmentation.strength": [0, 1]})
    assert sweep.apply_overrides({"augmentation": "none"}).list_recipes() == [Recipe()]


def test_every_field_is_documented():
    text = (REPOSITORY_ROOT / "docs/sweeps.md").read_text()
    assert [name for name in FIELDS if f"`{name}`" not in text] == []


CELL = """
import functools, torch
SCALES, WEIGHTS = {"a", "b", "c"}, torch.ones(3)

@functools.cache
def get_width(): return 8

class Block(torch.nn.Module):
    depth = 2
    def __init__(self):
        super().__init__()
        self.weights = WEIGHTS
    @property
    def size(self): return 5
    @staticmethod
    def create(): return Block()

def build(output_count, bias=1):
    return [Block.create() for _ in SCALES], get_width()
"""


@pytest.fixture
def hash_cell(monkeypatch):
    """Execute code as a notebook does, and return the fingerprint of its `build`."""
    main = type(sys)("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)

    def hash_code(code):
        exec(code, vars(main))
        unload_edited_modules(name := Component(main.build).name)
        assert name == "__main__:build"
        return compute_code_fingerprint(name)

    return hash_code


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"c"', '"d"'),
        ("ones", "zeros"),
        ("8", "9"),
        ("= 2", "= 3"),
        ("5", "6"),
        ("bias=1", "bias=0"),
        ("= WE", "= -WE"),
    ],
)
def test_editing_a_cell_changes_its_fingerprint(hash_cell, old, new):
    assert hash_cell(CELL) != hash_cell(CELL.replace(old, new))


def test_an_unchanged_cell_keeps_its_fingerprint_in_another_process(hash_cell):
    expected = hash_cell(CELL)
    sys.modules["__main__"].build(2)
    assert hash_cell(f"# A comment.\nUNUSED = 1\n{CELL}") == expected
    script = (
        f"{CELL}\nfrom texbias.config.components import *\nprint(compute_code_fingerprint('__main__:build'))"
    )
    assert run_command([sys.executable, "-c", script]).stdout.strip() == expected


@pytest.fixture
def helper_path(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers/__init__.py").touch()
    (path := tmp_path / "helpers/ops.py").write_text("SCALE, UNUSED = 1, 1\ndef scale(x): return x * SCALE\n")
    yield path
    for name in ("helpers", "helpers.ops"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "code",
    [
        "from helpers.ops import scale\ndef build(x): return scale(x)",
        "import helpers.ops\ndef build(x): return helpers.ops.scale(x)",
        "def build(x):\n from helpers.ops import scale\n return scale(x)",
        "def build(x):\n from helpers import ops\n return ops.scale(x)",
    ],
)
def test_a_cell_follows_edits_of_the_modules_that_it_uses(hash_cell, helper_path, code):
    before = hash_cell(code)
    assert sys.modules["__main__"].build(1) == 1
    helper_path.write_text(helper_path.read_text().replace("= 1,", "= 2,"))
    assert before != hash_cell("") == hash_cell("")
    assert sys.modules["__main__"].build(1) == 2


def test_an_imported_function_keeps_its_name_after_an_edit(hash_cell, helper_path):
    exec("from helpers.ops import scale", namespace := vars(sys.modules["__main__"]))
    helper_path.write_text("def scale(x): return 3 * x\n")
    unload_edited_modules("helpers.ops:scale")
    assert Component(namespace["scale"]).name == "helpers.ops:scale" and namespace["scale"](1) == 3


@pytest.mark.parametrize("statement", ["ops.SCALE = 0", "ops.CONFIG['offset'] = 5"])
def test_a_constant_that_workers_would_not_see_is_refused(helper_path, statement):
    helper_path.write_text(
        "SCALE = 1\nCONFIG = {'offset': 0}\nCALLS = [0]\n"
        "def scale(x):\n CALLS.append(x)\n return x * SCALE + CONFIG['offset']\n"
    )
    unload_edited_modules("helpers.ops:scale")
    exec("from helpers import ops; ops.scale(1)", namespace := {})
    unload_edited_modules("helpers.ops:scale")
    exec(statement, namespace)
    with pytest.raises(InputError, match=r"helpers\.ops\.\w+ was changed at run time"):
        unload_edited_modules("helpers.ops:scale")


def test_a_component_on_the_command_line_may_carry_its_arguments():
    sweep = Sweep().apply_overrides(parse_assignments(["augmentation=none,mine:f(a=1,b=x)"]))
    assert [recipe.arguments for recipe in sweep.list_recipes()] == [
        (),
        (("augmentation.a", 1), ("augmentation.b", "x")),
    ]


def test_closures_of_one_function_are_distinct_components():
    def make_builder(width):
        return lambda output_count: width

    assert len(Sweep(axes={"arch": list(map(make_builder, (1, 2, 2)))}).list_recipes()) == 2


def test_an_object_that_cannot_be_pickled_is_named():
    generator = (index for index in range(2))
    name = Component(lambda output_count: next(generator)).name
    with pytest.raises(InputError, match=f"Cannot send {name} to the workers"):
        serialize_objects([name])
