"""A real `ray up` over ssh, with the lab's cluster file, between machines that the test creates."""

import os
import shutil
import signal
import subprocess

import pytest
import yaml

from tests.cluster.namespaces import NamespaceNetwork
from tests.support import (
    REPOSITORY_ROOT,
    make_dataset,
    make_worker,
    parse_csv,
    run_command,
    train_run,
    wait_until,
    write_stimuli,
    write_synset_dataset,
)
from texbias.tracking.store import TrackingStore

pytestmark = pytest.mark.cluster

RECIPE_FIELDS = {
    "arch": "small_cnn",
    "resolution": 24,
    "batch_size": 8,
    "steps": 2500,
    "lr_wd": 1e-4,
    "seed": 0,
}
OPTIONS = [*(f"--set={name}={value}" for name, value in RECIPE_FIELDS.items()), "--max-gpus=0"]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    root = tmp_path_factory.mktemp("lab")
    network = NamespaceNetwork(root, ["laptop", "head", "worker"])
    try:
        laptop, head, worker = map(network.boot_machine, network.addresses)
        for node in (head, worker):
            # The namespaces reach no package index, so the setup script finds its packages installed.
            (node.home_directory / "texbias").mkdir()
            (node.home_directory / "texbias/.venv").symlink_to(REPOSITORY_ROOT / ".venv")
        write_stimuli(head.home_directory / ".cache/texbias/cue-conflict")
        config = yaml.safe_load((REPOSITORY_ROOT / "docs/lab_cluster.yaml").read_text())
        photos, (setup_command,) = write_synset_dataset(root / "photos"), config["setup_commands"]
        config["setup_commands"] = [
            setup_command.replace("/shared/imagenet.pack", str(photos)).replace(
                "/shared/texbias", f"{root}/texbias[1]"
            )
        ]
        config["provider"] |= {"head_ip": head.address, "worker_ips": [worker.address]}
        config["auth"] = {"ssh_user": "root", "ssh_private_key": str(network.ssh_key_path)}
        # One core each, so that two runs use both machines.
        for commands in ("head_start_ray_commands", "worker_start_ray_commands"):
            config[commands][0] += " --num-cpus=1 --object-store-memory=200000000"
        aws_config = yaml.safe_load((REPOSITORY_ROOT / "ray_cluster.yaml").read_text())
        set_node_cache = aws_config["worker_setup_commands"][-1]
        config["worker_setup_commands"] = [set_node_cache.replace("/opt/dlami", str(worker.home_directory))]
        checkout = laptop.working_directory = root / "checkout"
        checkout.mkdir()
        run_command(["cp", "-a", *config["file_mounts"].values(), checkout], cwd=REPOSITORY_ROOT)
        (file := checkout / "ray_cluster.yaml").write_text(yaml.safe_dump(config))
        run_command(laptop.build_command("ray", "up", "--yes", "ray_cluster.yaml"))
        wait_until(lambda: "/2.0 CPU" in run_command(head.build_command("ray", "status")).stdout)
        yield laptop, head, worker, file
    finally:
        network.close()


def run_on_head(head, command, **options):
    return run_command(head.build_command("bash", "-lc", f"cd ~/texbias && {command}"), **options)


def test_default_command_on_the_head_plans_the_paper_sweep_on_gpus(lab):
    _, head, _, _ = lab
    plan = run_on_head(head, "python sweeps/lr_wd.py --dry-run").stdout
    assert plan.startswith("Sweep lr_wd, on the Ray cluster texbias-lab")
    assert "108 to train" in plan and "0 GPUs now, and more as the cluster grows" in plan


def test_default_command_after_ray_up_submits_a_job_that_requests_gpus(lab):
    laptop, head, _, _ = lab
    with subprocess.Popen(
        laptop.build_command("python", "sweeps/lr_wd.py"), stdout=subprocess.PIPE, text=True
    ) as client:
        assert client.stdout.readline() == "Sweep lr_wd, as a job on the cluster of ray_cluster.yaml\n"
        wait_until(lambda: "'GPU': 1.0" in run_command(head.build_command("ray", "status")).stdout)
        assert "Stopped 1 sweep" in run_command(laptop.build_command("texbias", "stop")).stdout
        assert "108 to train" in client.communicate(timeout=60)[0] and client.returncode != 0


def test_local_options_prevent_running_on_the_cluster(lab):
    laptop, head, _, _ = lab
    stimuli = head.home_directory / ".cache/texbias/cue-conflict"
    command = [
        "texbias",
        "run",
        "lr_wd",
        *OPTIONS,
        "--dry-run",
        f"--data={head.home_directory.parents[1]}/photos",
        f"--stimuli={stimuli}",
    ]
    assert run_command(laptop.build_command(*command)).stdout.startswith("Sweep lr_wd, on this machine")
    plan = run_on_head(head, f"python sweeps/lr_wd.py {' '.join(OPTIONS)} --dry-run --local").stdout
    assert plan.startswith("Sweep lr_wd, on this machine")


def test_node_without_access_to_storage_or_pack_is_reported(lab):
    _, head, _, file = lab
    options = " ".join(OPTIONS) + " --set lr=0.01,0.02 --name unshared"
    failed = run_on_head(head, f"python sweeps/lr_wd.py {options} --storage /tmp/mine", expected_status=2)
    assert "The node worker (192.0.2.3) does not share the storage /tmp/mine" in failed.stderr
    run_on_head(head, f"texbias pack {file.parents[1]}/photos -o /tmp/my.pack")
    failed = run_on_head(head, f"python sweeps/lr_wd.py {options} --data /tmp/my.pack", expected_status=2)
    assert "The node worker (192.0.2.3) cannot read /tmp/my.pack/train.beton" in failed.stderr


def test_user_components_outside_the_checkout_run_on_the_cluster(lab):
    laptop, _, _, _ = lab
    # Each machine has its own /tmp, so the nodes can get the file only with the job.
    run_command(
        laptop.build_command(
            "install", "-D", REPOSITORY_ROOT / "examples/own_idea.py", "/tmp/idea/own_idea.py"
        )
    )
    options = [option for option in OPTIONS if "steps" not in option]
    options += ["--set=steps=20", "--set=objective.smoothing=0.2"]
    stdout = run_command(laptop.build_command("python", "/tmp/idea/own_idea.py", *options)).stdout
    assert stdout.startswith("Sweep own_idea, as a job on the cluster") and "3 finished" in stdout
    rows = parse_csv(run_command(laptop.build_command("texbias", "export", "own_idea")).stdout)
    assert sorted(float(row["augmentation.strength"]) for row in rows) == [0, 0.5, 1]
    assert len({row["train_loss"] for row in rows}) == 3
    assert all(0 < float(row["confidence"]) <= 1 for row in rows)


def test_submitted_sweep_survives_client_and_worker_failure(lab, tmp_path):
    laptop, head, worker, file = lab
    storage = file.parents[1] / "texbias[1]"
    shutil.rmtree(storage)
    command = laptop.build_command(
        "python", "sweeps/lr_wd.py", *OPTIONS, "--set=lr=0.01,0.03", "--checkpoint-seconds=1"
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as client:
        assert client.stdout.readline().startswith("Sweep lr_wd, as a job on the cluster")
        wait_until(lambda: len(list(storage.glob("*/checkpoint-*"))) == 2)
        os.killpg(client.pid, signal.SIGKILL)  # the client disconnects
    worker.kill()
    assert list(worker.home_directory.glob("nvme/texbias/*"))

    stdout = run_command(command).stdout
    assert "2 in all: 0 done, 2 to train" in stdout and "2 finished" in stdout
    store = TrackingStore(head.home_directory / "results")
    runs = list(store.iterate_runs([store.get_experiment("lr_wd").experiment_id]))
    assert len(runs) == 2 and sum("resumed_at_step" in run.data.tags for run in runs) == 1
    prefixes = {
        path.name[:6] for path in storage.glob("*/*") if path.parent.name not in ("images", ".stores")
    }
    assert prefixes == {"weight", "result", ".lock"}

    data = make_dataset(file.parents[1] / "photos", tmp_path)
    local_worker = make_worker(head.home_directory / ".cache/texbias/cue-conflict", tmp_path)
    for row in parse_csv(run_command(laptop.build_command("texbias", "export", "lr_wd")).stdout):
        expected = train_run(data, local_worker, **RECIPE_FIELDS, lr=row["lr"])
        assert float(row["train_loss"]) == expected.curve[-1][1]["train_loss"]
    missing = run_command(laptop.build_command("texbias", "status", "lr_w"), expected_status=2)
    assert "Did you mean lr_wd" in missing.stderr


def test_remote_analyses_equal_those_on_the_head(lab):
    laptop, head, _, _ = lab
    figures = laptop.working_directory / "results/figures"
    for command, name in [("heatmap", "lr_wd.cells.csv"), ("tradeoff", "lr_wd.tradeoff.recipes.csv")]:
        run_command(laptop.build_command("texbias", command, "lr_wd"))
        run_on_head(head, f"texbias {command} lr_wd")
        assert (figures / name).read_text() == (head.home_directory / "results/figures" / name).read_text()

    assert (figures / "lr_wd.png").read_bytes().startswith(b"\x89PNG")

    run_command(laptop.build_command("texbias", "report", "lr_wd"))
    (logged,) = head.home_directory.glob("results/artifacts/lr_wd/*/artifacts/report.html")
    assert logged.read_text() == (figures / "lr_wd.report.html").read_text()
    failed = run_command(laptop.build_command("texbias", "status", "--local"), expected_status=2)
    assert "no results in results" in failed.stderr


def test_cluster_and_address_options_and_mlflow_ui(lab):
    laptop, _, _, file = lab

    def fetch_url(url):
        code = f"import urllib.request as r; print(r.urlopen('{url}', timeout=5).read())"
        return subprocess.run(
            laptop.build_command("python", "-c", code), capture_output=True, text=True
        ).stdout

    servers = [
        subprocess.Popen(laptop.build_command(*command), stdin=subprocess.PIPE, start_new_session=True)
        for command in (["ray", "dashboard", file], ["texbias", "ui"])
    ]
    try:
        assert "lr_wd" in wait_until(
            lambda: fetch_url("http://127.0.0.1:5000/api/2.0/mlflow/experiments/search?max_results=9")
        )
        for option in ("--address=127.0.0.1:8265", f"--cluster={file}"):
            command = laptop.build_command("env", "-C", "/", "texbias", "status", option)
            assert "2 finished" in run_command(command).stdout
        assert not fetch_url("http://192.0.2.2:8265") and not fetch_url("http://192.0.2.2:5000")
    finally:
        for server in servers:
            os.killpg(server.pid, signal.SIGKILL)
            server.communicate()


def test_cluster_is_reachable_after_a_reboot_and_an_edit_of_its_file(lab):
    laptop, _, _, file = lab
    file.write_text(file.read_text() + "idle_timeout_minutes: 7\n")
    run_command(
        laptop.build_command("bash", "-c", "mkdir /run/saved && mv /tmp/ray /tmp/ray-config-* /run/saved")
    )
    try:
        # Ray no longer finds the head, and writes an empty node table.
        failed = run_command(laptop.build_command("ray", "get-head-ip", file), expected_status=1)
        assert "not found" in failed.stderr
        command = laptop.build_command("env", "-C", "sweeps", "texbias", "status")
        assert "2 finished" in run_command(command).stdout
    finally:
        run_command(laptop.build_command("bash", "-c", "cp -a /run/saved/* /tmp"))


def test_unreachable_cluster_is_an_error_until_forget_cluster(lab):
    laptop, head, _, file = lab

    def assert_unreachable(*command):
        failed = run_command(laptop.build_command(*command), expected_status=2)
        assert "`ray up ray_cluster.yaml`" in failed.stderr and "texbias forget-cluster" in failed.stderr
        assert "DEMO" not in failed.stdout and "Traceback" not in failed.stderr
        return failed.stderr

    run_on_head(head, "ray stop --force")
    assert_unreachable("texbias", "status")
    run_command(laptop.build_command("ray", "down", "--yes", file))
    assert "not found" in assert_unreachable("python", "sweeps/lr_wd.py")
    assert_unreachable("texbias", "ui")

    run_command(laptop.build_command("texbias", "forget-cluster"))
    plan = run_command(laptop.build_command("python", "sweeps/lr_wd.py", "--dry-run")).stdout
    assert plan.startswith("Sweep lr_wd-demo, on this machine")
