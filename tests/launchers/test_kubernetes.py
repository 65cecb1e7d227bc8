import re
from dataclasses import replace

import kubernetes_validate
import pytest
import yaml

from cubit_jax.launchers import kubernetes
from cubit_jax.launchers.job import Job
from cubit_jax.util.errors import UserError

JOB = Job(["demo"], "gs://bucket/My_Run.1", restarts=3, grace=120)
PODS = kubernetes.Pods("example.com/cubit:1", nodes=4, gpus=8, volume=None, secret=None, service_account="default")


@pytest.mark.parametrize(
    ("version", "run_dir", "change"),
    [("1.31", JOB.run_dir, {}), ("1.37", "/data/run", {"gpus": 0, "volume": "claim:/data", "secret": "123"})],
)
def test_the_manifest_fits_the_schema(version, run_dir, change):
    service, job = yaml.safe_load_all(kubernetes.manifest(replace(JOB, run_dir=run_dir), replace(PODS, **change)))
    for document in service, job:
        kubernetes_validate.validate(document, version, strict=True)
    job["spec"]["paralelism"] = 4
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(job, version, strict=True)


def test_pods_find_each_other_and_get_the_overrides_intact(rig):
    service, job = yaml.safe_load_all(kubernetes.manifest(replace(JOB, config=["demo", *rig.AWKWARD]), PODS))
    pod = job["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    expanded = [re.sub(r"\$(\$)|\$\(.*?\)", r"\1", word) for word in container["command"]]  # As the kubelet does.
    assert expanded[4:] == ["demo", *rig.AWKWARD, f"--run-dir={JOB.run_dir}"]
    env = {entry["name"]: entry.get("value") for entry in container["env"]}
    assert env["CUBIT_COORDINATOR"] == f"{job['metadata']['name']}-0.{service['metadata']['name']}:8476"
    assert env["CUBIT_PROCESSES"] == "4"
    assert pod["spec"]["subdomain"] == service["metadata"]["name"]
    assert pod["metadata"]["labels"] == service["spec"]["selector"]


def test_each_pod_has_the_restarts_and_only_final_codes_end_the_job():
    spec = list(yaml.safe_load_all(kubernetes.manifest(JOB, PODS)))[1]["spec"]
    assert (spec["backoffLimitPerIndex"], spec["maxFailedIndexes"]) == (3, 0)
    rules = [rule for rule in spec["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    assert {rule["action"]: rule["onExitCodes"]["values"] for rule in rules} == {"FailJob": [2, 3], "Ignore": [143]}


@pytest.mark.parametrize(("gpus", "name", "value"), [(8, "CUBIT_ACCELERATOR", "gpu"), (0, "JAX_PLATFORMS", "cpu")])
def test_workers_are_told_what_was_booked(gpus, name, value):
    pod = list(yaml.safe_load_all(kubernetes.manifest(JOB, replace(PODS, gpus=gpus))))[1]["spec"]["template"]["spec"]
    assert {"name": name, "value": value} in pod["containers"][0]["env"]
    assert bool(pod["tolerations"]) == bool(gpus)


def test_names_are_dns_labels_and_differ_between_runs():
    names = {replace(JOB, run_dir=path).name for path in ("/a/run", "/b/run", "/b/run/", "/é", "/" + "X_" * 99)}
    assert len(names) == 4
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{0,50}[a-z0-9]", name) for name in names)


@pytest.mark.parametrize(
    ("run_dir", "volume"), [("runs/a", None), ("/database", "c:/data"), ("/data/../a", "c:/data"), ("/data/a", "c")]
)
def test_a_run_folder_that_would_die_with_its_pod_is_refused(run_dir, volume):
    with pytest.raises(UserError, match="CLAIM:/mount/point"):
        kubernetes.manifest(replace(JOB, run_dir=run_dir), replace(PODS, volume=volume))


def test_edited_files_are_kept(tmp_path):
    path = kubernetes.write(JOB, PODS, tmp_path)
    assert path.read_text() == kubernetes.manifest(JOB, PODS)
    assert "pip install" in (tmp_path / "Dockerfile").read_text()
    (tmp_path / "Dockerfile").write_text("mine")
    kubernetes.write(JOB, PODS, tmp_path)
    path.write_text("mine")
    with pytest.raises(UserError, match="differs"):
        kubernetes.write(JOB, PODS, tmp_path)
    assert path.read_text() == (tmp_path / "Dockerfile").read_text() == "mine"
