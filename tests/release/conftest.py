"""The first release's code, and the files that it writes.

CUBIT_RELEASE_PYTHON names an interpreter with that release's dependencies, if this one lacks them.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RELEASE = "247d808"
HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder with the release's source and docs."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=HERE.parents[1], capture_output=True)
    assert archive.returncode == 0, f"These tests need a clone that has commit {RELEASE}: {archive.stderr.decode()}"
    folder = tmp_path_factory.mktemp("release", numbered=False)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="session")
def written(release, tmp_path_factory):
    """A copy of the folder that write.py filled. Tests only read it."""
    folder = tmp_path_factory.mktemp("work", numbered=False)
    python = os.path.abspath(shutil.which(os.environ.get("CUBIT_RELEASE_PYTHON", sys.executable)))
    env = {"PYTHONPATH": str(release), "JAX_PLATFORMS": "cpu", "HF_DATASETS_CACHE": str(release / "datasets")}
    subprocess.run([python, HERE / "write.py"], cwd=folder, env=os.environ | env, check=True)
    return shutil.copytree(folder, folder.with_name("written"))


@pytest.fixture
def upgraded(written, monkeypatch):
    """Works on a fresh copy of those files, at the path where the release wrote them."""
    folder = written.with_name("work")
    shutil.rmtree(folder)
    shutil.copytree(written, folder)
    monkeypatch.chdir(folder)
    return folder
