"""Against servers on loopback."""

import http.server
import threading
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest

from cubit_jax.cli import main
from cubit_jax.errors import UserError


@pytest.fixture
def web(tmp_path, monkeypatch):
    """Serves tmp_path. `faults` says what becomes of the next requests for data."""
    monkeypatch.setattr("cubit_jax.data.files.RETRY_WAITS", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    state = SimpleNamespace(faults=[], ranges=True, requests=[])

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *args):
            super().__init__(*args, directory=tmp_path)

        def log_message(self, *args):
            pass

        def do_GET(self):
            if not (state.ranges and "Range" in self.headers):
                return super().do_GET()
            state.requests.append(self.path)
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            with open(self.translate_path(self.path), "rb") as file:
                data = file.read()[start : last + 1]
            fault = state.faults.pop() if state.faults else None
            sent = data[: len(data) // 2] if fault else data
            self.send_response(503 if fault == "busy" else 206)
            self.send_header("Content-Length", str(len(data if fault == "drop" else sent)))
            self.end_headers()
            self.wfile.write(sent)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        yield state
        server.shutdown()


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "a.parquet"])
def test_dropped_connections_are_retried_and_never_shorten_the_data(name, web, kit, tmp_path):
    kit.write(tmp_path / name, texts := kit.texts(60))
    web.faults = ["drop", None, "short", "busy", "drop"]
    assert kit.read(f"{web.url}/{name}") == kit.read(f"{web.url}/{name}?download=true") == texts
    assert not web.faults
    web.faults = ["short"] * 100
    with pytest.raises(UserError, match="Cannot read http"):
        kit.read(f"{web.url}/{name}", skip_bad=True)


def test_a_plain_server_globs_and_pages(web, kit, tmp_path):
    web.ranges, texts = False, kit.texts(60)
    kit.write(tmp_path / "a.parquet", texts[:30])
    kit.write(tmp_path / "b.parquet", texts[30:])
    assert kit.read(f"{web.url}/*.parquet") == texts
    for name, message in {"": "is a web page", "c.jsonl": "Nothing is at"}.items():
        with pytest.raises(UserError, match=message):
            kit.read(f"{web.url}/{name}")


def test_a_remote_store_gives_the_local_batches(web, kit, tmp_path):
    main(["prepare", kit.write(tmp_path / "a.jsonl", kit.texts(100)), "--out", str(tmp_path / "store")])
    remote, local = (kit.corpus(f"{root}/store", batch_size=1) for root in (web.url, tmp_path))
    assert remote.fingerprint == local.fingerprint
    np.testing.assert_array_equal(kit.tokens(remote, 3), kit.tokens(local, 3))


def test_a_stream_keeps_no_copy_and_resumes_within_its_own_files(web, kit, tmp_path, monkeypatch):
    monkeypatch.setenv("CUBIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("cubit_jax.data.stream.BUNDLE_BYTES", 100)
    urls = [kit.write(tmp_path / f"{i}.jsonl.gz", kit.texts(40, i)).replace(str(tmp_path), web.url) for i in range(12)]
    corpus = kit.corpus(urls, stream=True, streams=2)
    batches = kit.take(corpus, 400)
    web.requests.clear()
    np.testing.assert_array_equal(kit.tokens(corpus, 1, 0, 399, [0], batches[-2].cursors)[0], batches[-1].tokens[:1])
    assert len(web.requests) <= 2 and not (tmp_path / "cache").exists()  # Its file, and the next if it reads ahead.
    monkeypatch.setattr("cubit_jax.data.corpus.PREPARE_UNASKED", 100)
    with pytest.raises(UserError, match=r"data.stream=true"):
        kit.corpus(urls)


@pytest.mark.parametrize("stream", [False, True])
def test_closing_does_not_wait_for_retries(stream, web, kit, tmp_path, monkeypatch):
    monkeypatch.setattr("cubit_jax.data.stream.BUNDLE_BYTES", 100)
    main(["prepare", kit.write(tmp_path / "a.jsonl", kit.texts(4)), "--out", str(tmp_path / "store")])
    corpus = kit.corpus(f"{web.url}/{'a.jsonl' if stream else 'store'}", stream=stream, batch_size=1, seq_len=400)
    monkeypatch.setattr("cubit_jax.data.files.RETRY_WAITS", (600,))
    batches, before = corpus.batches(0, 0, [0], None), set(threading.enumerate())
    next(batches)
    web.faults = ["busy"] * 1000
    batches.close()
    for thread in set(threading.enumerate()) - before:
        if not thread.daemon and not thread.name.startswith("asyncio"):
            thread.join(20)
            assert not thread.is_alive()


@pytest.mark.slow
def test_s3(kit, tmp_path, monkeypatch):
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = {"endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "key": "dummy", "secret": "dummy"}
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    try:
        for seed, name in enumerate(["a.jsonl", "b.jsonl.zst", "deep/c.parquet", "deep/d.json.gz"]):
            kit.write(tmp_path / "source" / name, kit.texts(100, seed))
        (s3 := fsspec.filesystem("s3")).mkdir("bucket")
        s3.put(str(tmp_path / "source"), "bucket/source", recursive=True)
        assert kit.read("s3://bucket/source") == kit.read(tmp_path / "source")
        assert kit.read("s3://bucket/source/*/*.parquet") == kit.texts(100, 2)
        for stream in False, True:
            remote, local = (kit.corpus(f"{root}/source", stream=stream) for root in ("s3://bucket", tmp_path))
            np.testing.assert_array_equal(kit.tokens(remote, 50), kit.tokens(local, 50))
        assert main(["prepare", "s3://bucket/source/", "--out", str(tmp_path / "store")]) == 0
        s3.put(str(tmp_path / "store"), "bucket/store", recursive=True)
        remote, local = (kit.corpus(f"{root}/store") for root in ("s3://bucket", tmp_path))
        np.testing.assert_array_equal(kit.tokens(remote, 2), kit.tokens(local, 2))
        with pytest.raises(UserError, match="Nothing is at"):
            kit.read("s3://bucket/absent")
    finally:
        server.stop()
