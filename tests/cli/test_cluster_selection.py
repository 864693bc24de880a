"""Cluster selection from the files that `ray up` writes. test_ray_up.py uses the real `ray up`."""

import json
import os
import shutil
import sys
import tempfile
import uuid
from pathlib import Path

import pytest
import yaml

from tests.support import REPOSITORY_ROOT, run_cli_in_process, run_command
from texbias import InputError, Recipe, Sweep
from texbias.cli.remote import list_job_source_files, select_remote
from texbias.config.options import Options
from texbias.execution.job_client import RemoteCluster

CLUSTER_FILE = Path("ray_cluster.yaml")


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    """The working directory: a checkout with a filled-in cluster file, and its own HOME and TMPDIR."""
    for name in ("checkout", "HOME", "TMPDIR"):
        (tmp_path / name).mkdir()
    for name in ("HOME", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    for name in ("RAY_ADDRESS", "RAY_TMPDIR", "XDG_STATE_HOME", "TEXBIAS_OUT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "TMPDIR"))
    monkeypatch.chdir(tmp_path / "checkout")
    write_cluster_file(CLUSTER_FILE)
    return tmp_path / "checkout"


def write_cluster_file(path):
    """The `local` provider with no running head: Ray fails on it before any connection."""
    config = yaml.safe_load((REPOSITORY_ROOT / "docs/lab_cluster.yaml").read_text())
    config["cluster_name"] = uuid.uuid4().hex  # never that of a developer's cluster
    config["provider"] |= {"head_ip": "127.0.0.1", "worker_ips": []}
    config["auth"] = {"ssh_user": "nobody"}
    path.write_text(yaml.safe_dump(config))


def edit_cluster_file(**fields):
    CLUSTER_FILE.write_text(yaml.safe_dump(yaml.safe_load(CLUSTER_FILE.read_text()) | fields))


def write_config_cache(cluster_file=CLUSTER_FILE):
    path = Path(tempfile.gettempdir(), f"ray-config-{uuid.uuid4().hex}")
    path.write_text(json.dumps({"_version": 1, "config": yaml.safe_load(cluster_file.read_text())}))
    return path


def select_default():
    return select_remote(None, None)


def test_without_ray_up_no_cluster_is_selected_and_no_file_is_written():
    code = """
import sys
sys.addaudithook(lambda event, _: event.startswith(("socket.", "subprocess.")) and print(event))
from texbias.cli.remote import select_remote
print(bool(select_remote(None, None)), {"ray", "torch", "pandas", "botocore"} & set(sys.modules))
"""
    assert run_command([sys.executable, "-c", code]).stdout == "False set()\n"
    assert not list(Path.home().iterdir())


def test_ray_up_selects_its_cluster_inside_the_checkout_only(checkout, monkeypatch):
    write_config_cache()
    assert select_default().cluster_file == CLUSTER_FILE
    (checkout / "sweeps").mkdir()
    monkeypatch.chdir("sweeps")
    assert select_default().cluster_file == ".." / CLUSTER_FILE
    monkeypatch.chdir(checkout.parent)
    assert not select_default()


def test_config_cache_of_another_cluster_is_ignored():
    write_config_cache().write_text('{"config": {"cluster_')
    write_config_cache()
    edit_cluster_file(setup_commands=["bash setup.sh s3://YOUR-BUCKET/imagenet.pack"])
    assert not select_default()
    write_cluster_file(CLUSTER_FILE)
    assert not select_default()


def test_selection_persists_across_edits_and_reboots_until_forget_cluster():
    cache = write_config_cache()
    edit_cluster_file(max_workers=3, setup_commands=["other data"])
    assert select_default().cluster_file == CLUSTER_FILE
    cache.unlink()
    CLUSTER_FILE.write_text("not: [YAML")
    assert select_default().cluster_file == CLUSTER_FILE

    write_cluster_file(CLUSTER_FILE)
    write_config_cache()
    assert "Forgot the cluster of ray_cluster.yaml" in run_cli_in_process("forget-cluster").stdout
    assert not select_default()


def test_two_clusters_are_ambiguous_but_two_files_of_one_cluster_are_not():
    write_config_cache()
    shutil.copy(CLUSTER_FILE, "copy.yaml")
    assert select_default().cluster_file == CLUSTER_FILE
    write_cluster_file(other_file := Path("other.yml"))
    write_config_cache(other_file)
    with pytest.raises(InputError, match=r"--cluster ray_cluster\.yaml or --cluster other\.yml"):
        select_default()
    run_cli_in_process("forget-cluster", other_file)
    assert select_default().cluster_file == CLUSTER_FILE


@pytest.mark.skipif(os.getuid() != 0, reason="needs root, to give a file another owner")
def test_other_users_files_are_neither_trusted_nor_passed_to_ray():
    os.chown(cache := write_config_cache(), 65534, 65534)
    assert not select_default()

    os.chown(cache, 0, 0)
    os.chown(CLUSTER_FILE, 65534, 65534)
    assert not select_default()

    os.chown(CLUSTER_FILE, 0, 0)
    cluster_name = yaml.safe_load(CLUSTER_FILE.read_text())["cluster_name"]
    node_table = cache.parent / f"ray/cluster-{cluster_name}.state"
    node_table.parent.mkdir()
    node_table.write_text(json.dumps({"127.0.0.1": {"state": "running"}}))
    for owner, expected_files in [(65534, []), (0, [node_table.name])]:
        os.chown(node_table, owner, owner)
        environment = select_default().create_ray_environment()
        directory = Path(environment["RAY_TMPDIR"])
        assert environment["TMPDIR"] == str(directory) and directory.stat().st_mode & 0o077 == 0
        assert [file.name for file in directory.glob("ray/*")] == expected_files


def test_links_and_pipes_in_the_temporary_directory_are_ignored(tmp_path):
    cache = write_config_cache()
    cache.symlink_to(cache.rename(tmp_path / "target"))
    os.mkfifo(cache.with_name("ray-config-pipe"))
    assert not select_default()


def test_explicit_choices_override_the_default(monkeypatch):
    write_config_cache()
    assert select_remote(None, "127.0.0.1:8265") == RemoteCluster(address="127.0.0.1:8265")
    assert select_remote(CLUSTER_FILE, None, local_options=["--out"]) == RemoteCluster(CLUSTER_FILE)
    for arguments, expected_message in [
        (["status", "--local"], "no results in results"),
        (["tradeoff", "lr_wd", "--out=mine"], "no results in mine"),
        (["status", "--local", "--address=127.0.0.1"], "cannot be combined"),
    ]:
        assert expected_message in run_cli_in_process(*arguments, expected_status=2).stderr
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert not select_default()


def run_until_local_check(*options):
    """Return the stderr of a local sweep, which fails immediately because its --name is empty."""
    process = run_cli_in_process("run", "lr_wd", "--name=", *options, expected_status=2)
    assert process.stderr.splitlines()[-1].startswith("Error: --name must be") and not process.stdout
    return process.stderr


def test_a_local_path_keeps_a_sweep_on_this_machine(monkeypatch):
    write_config_cache()
    run_until_local_check("--local")
    assert "because of --data." in run_until_local_check("--data=mine=photos")
    assert "because of --out." in run_until_local_check("--out=elsewhere")
    monkeypatch.setenv("TEXBIAS_DATA", "photos")
    assert "because of TEXBIAS_DATA." in run_until_local_check()


def test_the_demo_warns_if_ray_up_may_have_left_its_files_elsewhere():
    assert "--cluster" not in run_until_local_check()
    (Path.home() / ".ray").mkdir()
    (Path.home() / ".ray/auth_token").touch()
    assert "add --cluster ray_cluster.yaml" in run_until_local_check()
    edit_cluster_file(setup_commands=["bash setup.sh s3://YOUR-BUCKET/imagenet.pack"])
    assert "--cluster" not in run_until_local_check()


def test_unreachable_cluster_error_names_the_remedies():
    write_config_cache()
    process = run_cli_in_process("run", "lr_wd", "--data=name=s3://bucket/photos", expected_status=2)
    assert process.stdout == "Sweep lr_wd, as a job on the cluster of ray_cluster.yaml\n"
    for expected in ("not found", "`ray up ray_cluster.yaml`", "--local", "`texbias forget-cluster`"):
        assert expected in process.stderr


def test_job_gets_the_source_of_every_user_component(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    names = [
        "job_arch",
        "job_augmentation",
        "job_loss",
        "job_demo",
        "job_measure",
        "job_extra",
        "job_stimuli",
    ]
    for name in names:
        Path(f"{name}.py").write_text("def function(): ...")
    sweep = Sweep(
        Recipe(arch="job_arch:function"),
        axes={"init": [{"objective": "job_loss:function"}]},
        demo={"optimiser": "job_demo:function"},
        measures=["probes:pool3", "job_measure:function(size=2)"],
    )
    options = Options(
        set={"augmentation": "job_augmentation:function"},
        measures="job_extra:function",
        stimulus_layout="job_stimuli:function(table='a.csv')",
    )
    assert {file.module for file in list_job_source_files(sweep, options)} == set(names)
