import json
import shutil
import threading

import pytest
from etils import epath

from cubit_jax.run import lease
from cubit_jax.run.lease import Lease, is_held
from cubit_jax.util.errors import UserError

ANOTHER = json.dumps({"id": "another", "machine": "elsewhere", "pid": 1})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRE", 1.5)
    monkeypatch.setattr(lease, "RENEW", 0.2)
    return epath.Path(tmp_path / "run")


def test_a_dead_jobs_lease_on_another_machine_is_waited_out(folder, monkeypatch):
    monkeypatch.setattr(lease, "_alive", lambda *_: None)
    folder.mkdir()
    (folder / "lease.json").write_text(ANOTHER)
    with Lease(folder, pytest.fail), pytest.raises(UserError, match="in use"), Lease(folder, pytest.fail):
        pass
    assert not is_held(folder)


def test_renewal_outlasts_a_failing_bucket(folder, monkeypatch, capsys):
    class HttpError(Exception):
        """As gcsfs has."""

    write, failures, renewed = lease.write_whole, [HttpError(503)] * 2, threading.Event()

    def failing(*args):
        if failures:
            raise failures.pop()
        write(*args)
        renewed.set()

    with Lease(folder, pytest.fail):
        monkeypatch.setattr(lease, "write_whole", failing)
        assert renewed.wait(60)
    assert capsys.readouterr().err.count("Could not renew") == 1


def test_a_copy_of_a_held_folder_is_free(folder):
    with Lease(folder, pytest.fail):
        copy = epath.Path(shutil.copytree(folder, folder.with_name("copy"), ignore=shutil.ignore_patterns(".*")))
        with Lease(copy, pytest.fail) as second:
            second.confirm()
            assert is_held(folder) and is_held(copy)


def test_a_lease_that_was_taken_or_has_lapsed_is_lost(folder, monkeypatch):
    monkeypatch.setattr(lease, "RENEW", 1000)
    monkeypatch.setattr(lease, "EXPIRE", 1000)
    lost = []
    with Lease(folder, lost.append) as held:
        (folder / "lease.json").unlink()
        held.confirm()
        assert not lost
        monkeypatch.setattr(lease, "EXPIRE", 0)
        held.confirm()
        (folder / "lease.json").write_text(ANOTHER)
        held.confirm()
    assert len(lost) == 2 and (folder / "lease.json").read_text() == ANOTHER
