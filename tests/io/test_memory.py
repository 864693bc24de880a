import pytest

from texbias.io import memory


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/slurm/job/step", {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": "4096"}),
        ("0::/", {"memory.max": "4096"}),
        ("5:cpu:/job\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "4096"}),
    ],
)
def test_lowest_cgroup_limit_applies(tmp_path, monkeypatch, membership, limits):
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.get_memory_bytes() > 2**28
    for name, content in {"cgroup": membership, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert memory.get_memory_bytes() == 4096
