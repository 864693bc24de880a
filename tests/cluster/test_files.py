"""The cluster files, without a cluster."""

import copy
import shlex

import ray
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.support import REPOSITORY_ROOT, run_cli_in_process

AWS_CONFIG, LAB_CONFIG = (
    yaml.safe_load((REPOSITORY_ROOT / file).read_text())
    for file in ("ray_cluster.yaml", "docs/lab_cluster.yaml")
)


def test_cluster_files_match_rays_schema_and_replace_its_default_commands():
    for config in (AWS_CONFIG, LAB_CONFIG):
        prepared = prepare_config(copy.deepcopy(config))
        validate_config(prepared)
        commands = [
            command for name, value in prepared.items() if name.endswith("_commands") for command in value
        ]
        assert commands and all("texbias" in command and "0.0.0.0" not in command for command in commands)


def test_aws_file_has_the_commands_of_the_tested_file():
    for name in {*AWS_CONFIG, *LAB_CONFIG} - {"setup_commands", "worker_setup_commands"}:
        if name.endswith("_commands") or name == "file_mounts":
            assert AWS_CONFIG[name] == LAB_CONFIG[name]
    for commands in zip(AWS_CONFIG["setup_commands"], LAB_CONFIG["setup_commands"], strict=True):
        assert commands[0].split()[:2] == commands[1].split()[:2]
    assert all((REPOSITORY_ROOT / path).exists() for path in AWS_CONFIG["file_mounts"].values())
    assert ".python-version" in AWS_CONFIG["file_mounts"].values()  # the Makefile reads it


def test_gpu_workers_are_spot_instances_and_scale_from_zero():
    workers = AWS_CONFIG["available_node_types"]["gpu"]
    assert (workers["min_workers"], workers["max_workers"]) == (0, AWS_CONFIG["max_workers"])
    assert workers["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}


def test_image_has_the_files_and_the_python_of_other_nodes():
    patterns = (REPOSITORY_ROOT / ".dockerignore").read_text().splitlines()
    assert {line[1:] for line in patterns if line.startswith("!")} == set(AWS_CONFIG["file_mounts"].values())
    version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    assert f"\nFROM python:{version}-" in (REPOSITORY_ROOT / "Dockerfile").read_text()


def test_rayjob_runs_a_valid_command_on_gpu_workers_that_scale_from_zero():
    spec = yaml.safe_load((REPOSITORY_ROOT / "cluster/rayjob.yaml").read_text())["spec"]
    cluster, (_, *arguments) = spec["rayClusterSpec"], shlex.split(spec["entrypoint"])
    (workers,) = cluster["workerGroupSpecs"]
    assert cluster["rayVersion"] == ray.__version__ and cluster["enableInTreeAutoscaling"]
    assert workers["minReplicas"] == 0 and f"--max-gpus={workers['maxReplicas']}" in arguments
    assert "/shared/imagenet.pack" in run_cli_in_process(*arguments, "--dry-run", expected_status=2).stderr
