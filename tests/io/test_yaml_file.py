import pytest
import yaml

from tests.support import REPOSITORY_ROOT
from texbias import InputError
from texbias.config.definitions import load_sweep
from texbias.execution.cluster import load_launcher_config
from texbias.execution.job_client import RemoteCluster
from texbias.execution.launch_state import sync_state_directory
from texbias.io.yaml_file import load_yaml


def chain_aliases(level_count, width):
    levels = (f"&a{n + 1} [{', '.join([f'*a{n}'] * width)}]" for n in range(level_count))
    return f"demo:\n  seed: [&a0 [0], {', '.join(levels)}]\naxes:\n  lr: [*a{level_count}]\n"


SIZE_MESSAGE, DEPTH_MESSAGE = "limit of 1,000,000 bytes", "limit of 32 levels"
OVER_LIMIT = {
    "exponential aliases": (chain_aliases(9, 9), SIZE_MESSAGE),
    "aliased long scalar": (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 200}]", SIZE_MESSAGE),
    "merge keys": (
        "a0: &a0 {k: 0}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(9)),
        SIZE_MESSAGE,
    ),
    "long file": ("#" * 1_000_001, SIZE_MESSAGE),
    "many values": ("[" + "0," * 100_001 + "]", "100,000 values"),
    "nested sequences": ("axes:\n  seed: " + "[" * 100_000 + "]" * 100_000, DEPTH_MESSAGE + ".*line 2"),
    "nested blocks": ("- " * 5000 + "0", DEPTH_MESSAGE),
    "nested through aliases": (chain_aliases(5000, 1), DEPTH_MESSAGE),
    "recursive alias": ("axes: &a {lr: *a}", DEPTH_MESSAGE),
}


@pytest.mark.parametrize("case", OVER_LIMIT)
def test_every_reader_rejects_a_file_over_the_limits(case, tmp_path, monkeypatch):
    text, message = OVER_LIMIT[case]
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (path := tmp_path / "ray_bootstrap_config.yaml").write_text(text)
    for read in (
        lambda: load_sweep(str(path)),
        load_launcher_config,
        lambda: RemoteCluster(path).build_ray_command("exec"),
    ):
        with pytest.raises(InputError, match=f"{path.name}.*{message}"):
            read()
    # Any YAML file of a checkout is a candidate cluster file, so this one must be skipped, not rejected.
    assert not sync_state_directory(path).exists()


@pytest.mark.parametrize(
    "text",
    [
        chain_aliases(3, 3),
        "a: &a {x: 1}\nb: {<<: *a, y: 2}",
        "[" * 32 + "]" * 32,
        (REPOSITORY_ROOT / "ray_cluster.yaml").read_text(),
    ],
    ids=["aliases", "merge key", "32 levels", "cluster file"],
)
def test_a_file_within_the_limits_loads_as_in_pyyaml(text, tmp_path):
    (path := tmp_path / "file.yaml").write_text(text)
    assert load_yaml(path) == yaml.safe_load(text)
