"""A job as a Kubernetes Indexed Job, one pod to a node."""

import json
import posixpath
from dataclasses import dataclass
from pathlib import Path

from cubit_jax.launchers.job import Job, device_variable, fill
from cubit_jax.launchers.supervisor import STOPPED
from cubit_jax.util.errors import FINAL, UserError
from cubit_jax.util.paths import is_remote

GPU_NODES = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}  # Their usual taint.


@dataclass(frozen=True)
class Pods:
    image: str
    nodes: int
    gpus: int  # In each pod.
    volume: str | None  # CLAIM:/mount/point
    secret: str | None
    service_account: str


def manifest(job: Job, pods: Pods) -> str:
    claim, _, mount = (pods.volume or "").partition(":")
    if pods.volume and not (claim and mount.startswith("/")):
        raise UserError(f"--volume {pods.volume} is not CLAIM:/mount/point, such as training:/data.")
    if not is_remote(job.run_dir) and not (claim and Path(posixpath.normpath(job.run_dir)).is_relative_to(mount)):
        raise UserError(
            f"{job.run_dir} would be lost with its pod. Give a gs:// folder, "
            "or one below the mount point of --volume CLAIM:/mount/point."
        )
    volumes: list[dict[str, object]] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]  # For NCCL.
    mounts = [{"name": "shm", "mountPath": "/dev/shm"}]
    if claim:
        volumes.append({"name": "shared", "persistentVolumeClaim": {"claimName": claim}})
        mounts.append({"name": "shared", "mountPath": mount})
    variable, value = device_variable(pods.gpus)
    values = {
        "image": pods.image,
        "command": [word.replace("$", "$$") for word in job.command("python")],  # Kubernetes expands $(NAME).
        "nodes": pods.nodes,
        "processes": str(pods.nodes),
        "restarts": job.restarts,
        "final": sorted(FINAL),
        "stopped": STOPPED,
        "devices": {"name": variable, "value": value},
        "tolerations": [GPU_NODES] if pods.gpus else [],
        "grace": job.grace,
        "cache": posixpath.join(mount or "/tmp", "cubit-cache"),
        "limits": {"nvidia.com/gpu": str(pods.gpus)} if pods.gpus else {},
        "secrets": [{"secretRef": {"name": pods.secret}}] if pods.secret else [],
        "account": pods.service_account,
        "volumes": volumes,
        "mounts": mounts,
    }
    return fill("job.yaml", name=job.name, **{key: json.dumps(v, ensure_ascii=False) for key, v in values.items()})


def write(job: Job, pods: Pods, out: Path) -> Path:
    """Writes the manifest and a Dockerfile, keeping what the user may have edited. Returns the manifest's path."""
    text, path, dockerfile = manifest(job, pods).encode(), out / "job.yaml", out / "Dockerfile"
    if path.exists() and path.read_bytes() != text:
        raise UserError(f"{path} exists and differs. Delete it, or give another --out.")
    out.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text)
    if not dockerfile.exists():
        dockerfile.write_text(fill("Dockerfile"))
    return path
