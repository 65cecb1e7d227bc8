"""The data path of this checkout beside that of the first release, in one run, on the same cores and the same files.

    python benchmarks/data.py BOOKS --release-python PYTHON [--megabytes 1000]

BOOKS is any source of long documents. It is repeated to size, and cut into documents of 4 kB for the web-sized rows.
PYTHON has the release's dependencies, with tokenizers below 1.0: `make test-earlier` leaves one in .venv/earlier/bin.
The release tokenizes about 3 MB a second on two cores, so it needs some five minutes a row for 1 GB.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from itertools import count, islice
from pathlib import Path
from typing import get_type_hints

RELEASE = "247d808"
ROOT = Path(__file__).resolve().parents[1]
SEQ_LEN, BATCH = 1024, 256
SCORED = 100_000  # Tokens, as with `cubit eval --max-tokens`.
ROWS = {
    "`cubit prepare`, books in JSON Lines": ("prepare", "books.jsonl"),
    "`cubit prepare`, web-sized documents in Parquet": ("prepare", "web.parquet"),
    "Streaming books in JSON Lines": ("stream", "books.jsonl"),
    "Streaming web-sized documents in Parquet": ("stream", "web.parquet"),
    f"Reading {SCORED:,} tokens of Parquet for `cubit eval`": ("read", "web.parquet"),
    f"Reading {SCORED:,} tokens of a text file for `cubit eval`": ("read", "long.txt"),
    "Batches from the store of books": ("load", "books.jsonl"),
}


def repeated(books: list[str], length: int | None, megabytes: float):
    """Each copy is numbered, so that copies are distinct documents."""
    left = int(megabytes * 1e6)
    for copy in count():
        for book in books:
            for start in range(0, len(book), length or len(book)):
                yield (text := f"{copy} {book[start : start + (length or len(book))]}")
                left -= len(text.encode())
                if left <= 0:
                    return


def write_inputs(source: str, work: Path, megabytes: float) -> None:
    """Books as the Pile is laid out, short documents as FineWeb-Edu is, and one text of at most 50 MB."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from cubit_jax.config.data import Source
    from cubit_jax.data.archives import zstd
    from cubit_jax.data.contents import read_contents
    from cubit_jax.data.documents import documents
    from cubit_jax.data.pieces import bundles, split_files
    from cubit_jax.data.rules import CURRENT

    pieces = split_files(read_contents(reading := Source(path=source), CURRENT).files)
    books = [document.text for piece in pieces for document in documents(piece, reading)]
    for name in "books.jsonl", "web.parquet":
        (work / name).mkdir()
    for index, part in enumerate(bundles(repeated(books, None, megabytes), len, 25 * 10**6)):
        with zstd.open(work / "books.jsonl" / f"{index:04}.jsonl.zst", "wt") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in part)
    for index, part in enumerate(bundles(repeated(books, 4000, megabytes), len, 25 * 10**6)):
        pq.write_table(pa.table({"text": part}), work / "web.parquet" / f"{index:04}.parquet", row_group_size=1000)
    (work / "long.txt").write_text("\n".join(repeated(books, None, min(megabytes, 50))), "utf-8")


def work_once(kind: str, path: str, tokenizer: str, store: str, steps: str) -> None:
    """Runs under either version's code, and prints the tokens that it delivered and its peak memory."""
    from cubit_jax.cli import main
    from cubit_jax.data.corpus import open_corpus, read_tokens
    from cubit_jax.data.tokenizer import load_tokenizer

    # The two versions keep it in different modules.
    DataConfig = get_type_hints(open_corpus)["config"]
    if kind == "prepare":
        assert main(["prepare", path, "--tokenizer", tokenizer, "--out", store, "--json"]) == 0
        tokens = json.loads(Path(store, "store.json").read_text())["tokens"]
    elif kind == "read":
        tokens = len(read_tokens(path, load_tokenizer(tokenizer), DataConfig(), SCORED))
    else:
        keys = {"path": store} if kind == "load" else {"path": path, "tokenizer": tokenizer, "stream": True}
        corpus = open_corpus(DataConfig(seq_len=SEQ_LEN, batch_size=BATCH, **keys))
        with closing(corpus.batches(0, 0, range(BATCH), None)) as batches:
            tokens = sum(batch.tokens[:, 1:].size for batch in islice(batches, int(steps)))
    # Unlike getrusage, this does not start from the parent's peak.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(json.dumps({"tokens": tokens, "megabytes": int(peak.split()[1]) * 1024 / 1e6}))


def measure(python: str, code: Path, work: Path, kind: str, name: str, steps: int) -> dict[str, float]:
    """The time is the whole process's, with its start."""
    words = kind, work / name, work / "tokenizer", work / f"{name}-{code.name}-store", str(steps)
    env = os.environ | {"PYTHONPATH": str(code), "CUBIT_CACHE": str(work / "cache"), "JAX_PLATFORMS": "cpu"}
    began = time.perf_counter()
    done = subprocess.run([python, __file__, "--once", *words], env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1]) | {"seconds": time.perf_counter() - began}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("books")
    parser.add_argument("--release-python", required=True, type=os.path.abspath)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--megabytes", type=float, default=1000, help="of text in each corpus")
    args = parser.parse_args()

    import tokenizers

    from cubit_jax.data.tokenizer import load_tokenizer

    print(f"{args.megabytes:,.0f} MB, {args.tokenizer}, tokenizers {tokenizers.__version__}, {os.cpu_count()} cores\n")
    print("| Work | 0.1.0 | Now | Speed-up | Peak memory, 0.1.0 | Peak memory, now |\n" + "|---" * 6 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        (release := (work := Path(folder)) / RELEASE).mkdir()
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        load_tokenizer(args.tokenizer).save(work / "tokenizer")
        write_inputs(args.books, work, args.megabytes)
        epoch = 0  # In steps. The first row finds it.
        for label, (kind, name) in ROWS.items():
            before = measure(args.release_python, release, work, kind, name, epoch)
            now = measure(sys.executable, ROOT, work, kind, name, epoch)
            epoch = epoch or max(int(now["tokens"]) // (SEQ_LEN * BATCH), 1)
            rates = [result["tokens"] / result["seconds"] for result in (before, now)]
            speeds = [f"{rate / 1e6:.2f}M tokens/s" for rate in rates]
            if kind == "read":
                speeds = [f"{result['seconds']:.1f} s" for result in (before, now)]
            peaks = [f"{result['megabytes']:,.0f} MB" for result in (before, now)]
            print("| " + " | ".join([label, *speeds, f"{rates[1] / rates[0]:.1f}x", *peaks]) + " |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--once"]:
        work_once(*sys.argv[2:])
    else:
        main()
