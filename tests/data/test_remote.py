"""Against servers on loopback."""

import http.server
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from email.utils import formatdate
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest

from cubit_jax.cli import main
from cubit_jax.config.data import DataConfig
from cubit_jax.data.corpus import read_tokens
from cubit_jax.data.tokenizer import load_tokenizer
from cubit_jax.util.errors import PassingError, UserError

NOW = 1_800_000_000


@pytest.fixture
def clock(monkeypatch):
    """Waiting for a server takes no time. The list holds each wait."""
    waits = []
    monkeypatch.setattr("cubit_jax.data.network.pause", lambda seconds: seconds and waits.append(seconds))
    monkeypatch.setattr("cubit_jax.data.network.time", SimpleNamespace(monotonic=lambda: sum(waits), time=lambda: NOW))
    return waits


@pytest.fixture
def web(tmp_path, monkeypatch):
    """Serves tmp_path, also as the hub's data set a/b. `fault(is_range)` says what becomes of each request."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    state = SimpleNamespace(faults=[], ranges=True, requests=[], sent=0, retry_after=None, ended=threading.Event())
    state.fault = lambda is_range: state.faults.pop() if is_range and state.faults else None

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *args):
            super().__init__(*args, directory=tmp_path)

        def log_message(self, *args):
            pass

        def reply(self, status, data=b"", length=None):
            self.send_response(status)
            self.send_header("Content-Length", str(length or len(data)))
            if state.retry_after:
                self.send_header("Retry-After", state.retry_after)
            self.end_headers()
            self.wfile.write(data)

        def do_HEAD(self):
            return self.reply(status) if (status := state.fault(False)) else super().do_HEAD()

        def do_GET(self):
            is_range = state.ranges and "Range" in self.headers
            if isinstance(fault := state.fault(is_range), int):
                return self.reply(fault)
            if fault == "silence":
                return state.ended.wait()
            if self.path.startswith("/api/"):
                files = [
                    {"type": "file", "path": p.name, "size": p.stat().st_size, "oid": "0"} for p in tmp_path.iterdir()
                ]
                return self.reply(200, json.dumps(files if "/tree/" in self.path else {"id": "a/b"}).encode())
            if not is_range:
                return super().do_GET()
            state.requests.append(self.path)
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            with open(self.translate_path(self.path.removeprefix("/datasets/a/b/resolve/main")), "rb") as file:
                data = file.read()[start : last + 1]
            state.sent += len(data)
            self.reply(206, data[: len(data) // 2] if fault else data, len(data) if fault == "drop" else None)

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.reply(200, b"[]")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": state.url, "token": False})
        yield state
        state.ended.set()
        server.shutdown()


@pytest.fixture
def nowhere(monkeypatch):
    """An address on loopback that refuses connections."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "a.parquet"])
def test_dropped_connections_are_retried_and_never_shorten_the_data(name, web, clock, kit, tmp_path):
    kit.write(tmp_path / name, texts := kit.texts(60))
    web.faults = ["drop", None, "short", 503, "drop"]
    assert kit.read(f"{web.url}/{name}") == kit.read(f"{web.url}/{name}?download=true") == texts
    assert not web.faults
    web.faults = ["short"] * 100
    with pytest.raises(PassingError, match="Cannot read http"):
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
    monkeypatch.setattr("cubit_jax.data.cache.PREPARE_UNASKED", 100)
    with pytest.raises(UserError, match=r"data.stream=true"):
        kit.corpus(urls)


@pytest.mark.parametrize("on_ranges", [False, True], ids=["look-ups", "reads"])
@pytest.mark.parametrize("status", [429, 503])
def test_five_minutes_away_are_waited_out_and_longer_is_a_passing_fault(status, on_ranges, web, clock, kit, tmp_path):
    kit.write(tmp_path / "a.jsonl", texts := kit.texts(20))
    web.fault = lambda is_range: status if is_range == on_ranges and sum(clock) < 300 else None
    assert kit.read(f"{web.url}/a.jsonl", skip_bad=True) == texts and sum(clock) >= 300
    web.fault = lambda is_range: status if is_range == on_ranges else None
    with pytest.raises(PassingError, match=f"HTTP status {status}"):
        kit.read(f"{web.url}/a.jsonl", skip_bad=True)


@pytest.mark.parametrize(("header", "wait"), [("77", 77), (formatdate(NOW + 99, usegmt=True), 100), ("soon", 0.25)])
def test_retry_after_is_honoured(header, wait, web, clock, kit, tmp_path):
    kit.write(tmp_path / "a.jsonl", ["one"])
    web.faults, web.retry_after = [429], header
    assert kit.read(f"{web.url}/a.jsonl") == ["one"] and clock == [wait]


def test_a_refusal_is_a_mistake_and_no_answer_is_a_passing_fault(web, nowhere, clock, kit, tmp_path):
    kit.write(tmp_path / "a.jsonl", ["one"])
    web.faults = [403]
    with pytest.raises(UserError, match=r"status 403.*your access"):
        kit.read(f"{web.url}/a.jsonl", skip_bad=True)
    assert not clock
    assert main(["prepare", f"{nowhere}/a.jsonl", "--out", str(tmp_path / "store")]) == 75 and sum(clock) < 10


@pytest.mark.parametrize("hub", [False, True])
def test_parquet_is_read_by_footer_and_row_group(hub, web, kit, tmp_path):
    path = kit.write(tmp_path / "a.parquet", kit.texts(2000, words=200), group=100)
    url = "hf://datasets/a/b/*.parquet" if hub else f"{web.url}/a.parquet"
    assert len(read_tokens(url, load_tokenizer("bytes"), DataConfig(), 1000)) == 1000
    assert web.sent < 2**16 + os.path.getsize(path) / 15
    web.sent = 0
    kit.corpus(url, stream=True)
    assert web.sent < 2**16 + os.path.getsize(path)


@pytest.mark.parametrize("stream", [False, True])
def test_a_signal_ends_the_wait_and_the_retries(stream, web, kit, tmp_path):
    main(["prepare", kit.write(tmp_path / "a.jsonl", kit.texts(4)), "--out", str(tmp_path / "store")])
    corpus = kit.corpus(f"{web.url}/{'a.jsonl' if stream else 'store'}", stream=stream, batch_size=1, seq_len=400)
    main_thread, first = threading.get_ident(), threading.Lock()

    def busy(is_range):
        if first.acquire(blocking=False):
            signal.pthread_kill(main_thread, signal.SIGINT)
        return 503

    web.fault, web.retry_after = busy, "500"
    with pytest.raises(KeyboardInterrupt):
        next(corpus.batches(0, 0, [0], None))
    for thread in threading.enumerate():
        if thread.name == "data":
            thread.join(20)
            assert not thread.is_alive()


def test_a_silent_server_does_not_block_the_exit(web, kit, tmp_path):
    kit.write(tmp_path / "a.jsonl", kit.texts(20))
    script = f"""from cubit_jax.config import data as config; from cubit_jax.data import corpus, workers
workers.GRACE = 0.1
next(corpus.open_corpus(config.DataConfig(path="{web.url}/a.jsonl", stream=True)).batches(0, 0, range(32)))"""

    def silent(is_range):
        if is_range and web.requests:
            process.send_signal(signal.SIGINT)
            return "silence"

    web.fault = silent
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as process:
        assert "KeyboardInterrupt" in process.communicate(timeout=50)[1]


def test_a_hub_that_is_down_is_a_passing_fault_and_a_store_needs_none(nowhere, bpe, kit, tmp_path, monkeypatch):
    def download(name, file):
        try:
            socket.create_connection(("127.0.0.1", int(nowhere.rpartition(":")[2])))
        except OSError as error:
            raise FileNotFoundError("It is not in the cache either.") from error  # As the hub's client does.

    source, store = kit.write(tmp_path / "a.jsonl", kit.texts(20)), tmp_path / "store"
    with monkeypatch.context() as online:
        online.setattr("huggingface_hub.try_to_load_from_cache", lambda name, file: bpe)
        assert main(["prepare", source, "--tokenizer", "some/model", "--out", str(store)]) == 0
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(PassingError, match="Cannot load the tokenizer some/model"):
        kit.corpus(source, tokenizer="some/model")
    fingerprint = kit.corpus(store, tokenizer="some/model").tokenizer.fingerprint
    assert fingerprint == load_tokenizer(bpe).fingerprint
    with pytest.raises(UserError, match="another tokenizer"):
        kit.corpus(store, tokenizer="openai-community/gpt2")
    monkeypatch.setattr("cubit_jax.data.corpus.HUB_FINGERPRINTS", {"in/presets": fingerprint})
    assert kit.corpus(store, tokenizer="in/presets").tokenizer.fingerprint == fingerprint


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
