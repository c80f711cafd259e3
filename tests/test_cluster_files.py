"""The cloud examples, as far as Ray's own code can check them with no cloud."""

import json
import os
import re
import shlex
import shutil
import subprocess
import zipfile
from importlib.metadata import version
from pathlib import Path

import yaml

from tests import inputs
from tests.conftest import ROOT
from tests.test_docs import blocks

PAGE = ROOT / "docs/cloud.md"


def aws_cluster():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    return config


def test_cluster_yaml_passes_rays_schema_and_keeps_preprocessing_on_the_cpu_nodes():
    config = aws_cluster()
    nodes = config["available_node_types"]
    assert [name for name, node in nodes.items() if node["resources"]["CPU"]] == ["preprocessing"]
    assert nodes["training"]["resources"]["GPU"]
    assert 0 < nodes["preprocessing"]["min_workers"] < nodes["preprocessing"]["max_workers"]
    assert '".[all]"' in config["setup_commands"][-1]


def test_every_node_of_both_examples_has_the_settings_that_the_manual_gives_and_ray_knows_them():
    import ray

    manual = dict(re.findall(r"(RAY_[a-z_]+)=(\d+)", (ROOT / "docs/clusters.md").read_text()))
    raylet = (Path(ray.__file__).parent / "core/src/ray/raylet/raylet").read_bytes()
    assert len(manual) == 4 and all(name.encode() in raylet for name in manual)
    config = aws_cluster()
    assert config["docker"]["run_options"] == [f"--env={name}={value}" for name, value in manual.items()]
    assert all("--metrics-export-port=8080" in config[f"{node}_start_ray_commands"][-1] for node in ("head", "worker"))
    cluster = yaml.safe_load(blocks(PAGE, "yaml")[0])["spec"]["rayClusterSpec"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        assert {each["name"]: each["value"] for each in group["template"]["spec"]["containers"][0]["env"]} == manual


def test_ray_up_sends_what_pip_needs_and_not_the_checkout():
    mounts = yaml.safe_load((ROOT / "cluster.yaml").read_text())["file_mounts"]
    assert set(mounts.values()) == {"raydata_loaders", "pyproject.toml", "requirements.txt", "README.md"}
    assert all(there == f"/tmp/raydata-loaders/{here}" and (ROOT / here).exists() for there, here in mounts.items())


def test_a_submitted_checkout_uploads_its_code_and_no_keys_or_data(tmp_path):
    from ray._private.runtime_env.packaging import create_package

    code = ["jobs/train.py", "mine.py", "raydata_loaders/files/keys.py"]
    private = [".env", ".env.local", ".aws/credentials", "jobs/.env", "key.pem", "service.json", "data/a.csv"]
    for name in code + private:
        inputs.write(tmp_path / "checkout" / name, "text")
    shutil.copy(ROOT / ".rayignore", tmp_path / "checkout")
    create_package(str(tmp_path / "checkout"), tmp_path / "upload.zip", include_gitignore=True)
    with zipfile.ZipFile(tmp_path / "upload.zip") as upload:
        assert sorted(name for name in upload.namelist() if not name.endswith("/")) == code


def test_no_node_gets_rays_default_image_and_all_containers_have_the_tested_ray():
    nodes = aws_cluster()["available_node_types"].values()
    assert all(node["node_config"]["ImageId"].startswith("resolve:ssm:/aws/service/") for node in nodes)
    text = (ROOT / "cluster.yaml").read_text() + PAGE.read_text()
    assert set(re.findall(r'(?:rayproject/ray:|rayVersion: ")([\d.]+)', text)) == {version("ray")}


def test_the_pages_commands_create_the_profiles_and_let_the_head_pass_the_workers_role():
    # A shell function stands in for the AWS command line, and records its arguments.
    record = """aws() { [ "$1" = sts ] && echo 123 || { printf '%s\\0' "$@"; printf '\\1'; }; }\n"""
    script = record + blocks(PAGE, "sh")[0]
    output = subprocess.run(
        ["bash", "-euc", script], capture_output=True, text=True, check=True, env={"PATH": os.defpath}
    )
    calls = [call.split("\0")[1:-1] for call in output.stdout.split("\1")[:-1]]
    calls = [(call[0], dict(zip(call[1::2], call[2::2], strict=True))) for call in calls]
    roles = {
        flags["--instance-profile-name"]: flags["--role-name"]
        for command, flags in calls
        if command == "add-role-to-instance-profile"
    }
    allowed = {
        (flags["--role-name"], statement["Action"]): statement["Resource"]
        for command, flags in calls
        if command == "put-role-policy"
        for statement in json.loads(flags["--policy-document"])["Statement"]
    }
    nodes = aws_cluster()["available_node_types"]
    role = {name: roles[node["node_config"]["IamInstanceProfile"]["Name"]] for name, node in nodes.items()}
    for name in ("preprocessing", "training"):
        assert allowed[role["head"], "iam:PassRole"] == f"arn:aws:iam::123:role/{role[name]}"
    assert (role["head"], "ssm:GetParameters") in allowed
    assert all("arn:aws:s3:::your-bucket/*" in allowed[each, "s3:*"] for each in role.values())


def test_the_kuberay_job_has_a_token_and_its_autoscaler_sees_cpus_and_gpus_apart():
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    job = yaml.safe_load(blocks(PAGE, "yaml")[0])["spec"]
    cluster = job["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    assert {group["template"]["spec"]["serviceAccountName"] for group in groups} == {"raydata-loaders"}
    config = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "b"}, "spec": cluster})
    nodes = config["available_node_types"]
    assert [name for name, node in nodes.items() if node["resources"]["CPU"]] == ["preprocessing"]
    words = shlex.split(job["entrypoint"])
    gpus = nodes["training"]["resources"]["GPU"] * nodes["training"]["max_workers"]
    assert int(words[words.index("--workers") + 1]) <= gpus and (ROOT / f"{words[2].replace('.', '/')}.py").exists()
