"""The data path against the tokenizer library alone, on the same cores and the same text.

    python benchmarks/data.py BOOKS                    # speed, in under 3 minutes on two cores
    python benchmarks/data.py BOOKS --memory 100,1000  # peak memory and speed of `cubit prepare` at these sizes in MB

BOOKS is any source of long documents. It is repeated to size, and cut into documents of 4 kB for the web-sized rows.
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

import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers

from cubit_jax.config.data import DataConfig, Source
from cubit_jax.data.corpus import open_corpus
from cubit_jax.data.prepare import prepare
from cubit_jax.data.sources import bundles, documents, source_files, split_files, zstd
from cubit_jax.data.tokenizer import load_tokenizer

SEQ_LEN, BATCH = 1024, 256


def repeated(books: list[str], kind: str, megabytes: float):
    """Each copy is numbered, so that copies are distinct documents."""
    left = int(megabytes * 1e6)
    for copy in count():
        for book in books:
            for text in [book] if kind == "books" else (book[at : at + 4000] for at in range(0, len(book), 4000)):
                yield f"{copy} {text}"
                left -= len(text.encode())
                if left <= 0:
                    return


def write(folder: Path, texts, kind: str) -> str:
    """Books as the Pile is laid out, and short documents as FineWeb-Edu is."""
    folder.mkdir()
    for index, part in enumerate(bundles(texts, len, 25 * 10**6)):
        if kind == "books":
            with zstd.open(folder / f"{index:04}.jsonl.zst", "wt") as file:
                file.writelines(json.dumps({"text": text}) + "\n" for text in part)
        else:
            pq.write_table(pa.table({"text": part}), folder / f"{index:04}.parquet", row_group_size=1000)
    return str(folder)


def library_rate(path: Path, texts: list[str]) -> float:
    """Tokens a second from text in memory, with the library's fastest call, and without fetching the ids."""
    library, began = tokenizers.Tokenizer.from_file(str(path / "tokenizer.json")), time.perf_counter()
    batches = (library.encode_batch_fast(batch, add_special_tokens=False) for batch in bundles(texts, len, 10**7))
    return sum(len(encoding) for batch in batches for encoding in batch) / (time.perf_counter() - began)


def deliver(config: DataConfig, steps: int, step: int = 0) -> tuple[float, float]:
    """Seconds from opening to the first batch, and tokens a second over all steps once open."""
    began = time.perf_counter()
    corpus, opened = open_corpus(config), time.perf_counter()
    with closing(corpus.batches(0, step, range(BATCH), None)) as batches:
        next(batches)
        first = time.perf_counter() - began
        for _ in islice(batches, steps - 1):
            pass
        return first, steps * BATCH * SEQ_LEN / (time.perf_counter() - opened)


def speed(books: list[str], work: Path, megabytes: float, store_megabytes: float) -> None:
    print("| Documents | Library, tokens/s | `prepare` | Streaming | Stream's first batch |\n|---|---|---|---|---|")
    for kind in "books", "web-sized":
        texts = list(repeated(books, kind, megabytes))
        path = write(work / kind, texts, kind)
        baseline = library_rate(work, texts)
        tokenizer, began = load_tokenizer(work), time.perf_counter()
        tokens = prepare(Source(path=path), work / f"{kind}-store", tokenizer)["tokens"]
        prepared = tokens / (time.perf_counter() - began)
        config = DataConfig(path=path, tokenizer=str(work), stream=True, seq_len=SEQ_LEN, batch_size=BATCH)
        first, streamed = deliver(config, max(tokens // (BATCH * SEQ_LEN), 1))
        rates = [f"{rate / 1e6:.2f}M ({rate / baseline:.0%})" for rate in (prepared, streamed)]
        print(f"| {kind} | {baseline / 1e6:.2f}M | {rates[0]} | {rates[1]} | {first:.2f} s |", flush=True)

    path = write(work / "large", repeated(books, "web-sized", store_megabytes), "web-sized")
    store = prepare(Source(path=path), work / "store", load_tokenizer("bytes"))
    config = DataConfig(path=str(work / "store"), seq_len=SEQ_LEN, batch_size=BATCH)
    deliver(config, 1)  # Imports Grain.
    print(f"\n| Store of {store['tokens'] / 1e6:,.0f}M tokens, shards: {len(store['shards'])} ", end="")
    print("| Open and first batch | Tokens/s |\n|---|---|---|")
    for step in 0, 10**6:
        first, rate = deliver(config, max(int(store_megabytes) // 3, 2), step)
        print(f"| from step {step + 1:,} | {first:.3f} s | {rate / 1e6:.1f}M |", flush=True)


def memory(books: list[str], work: Path, sizes: list[float]) -> None:
    # A small go-between, since a child's peak memory starts from its parent's.
    measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"
    print("| Documents | Text, MB | Peak memory, MB | Tokens/s, with start-up |\n|---|---|---|---|")
    for kind in "books", "web-sized":
        for size in sizes:
            path = write(work / f"{kind}-{size}", repeated(books, kind, size), kind)
            command = [sys.executable, "-c", measure, sys.executable, "-m", "cubit_jax", "prepare", path, "--json"]
            began = time.perf_counter()
            output = subprocess.check_output([*command, "--out", f"{path}-store", "--tokenizer", work], text=True)
            result, peak = map(json.loads, output.splitlines())
            rate = result["tokens"] / (time.perf_counter() - began)
            print(f"| {kind} | {size:,.0f} | {peak * 1024 / 1e6:.0f} | {rate / 1e6:.2f}M |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("books")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--megabytes", type=float, default=50, help="of text for each tokenizing row")
    parser.add_argument("--store-megabytes", type=float, default=1000, help="of text in the loader's store")
    parser.add_argument("--memory", type=lambda text: [float(size) for size in text.split(",")])
    args = parser.parse_args()
    source = Source(path=args.books)
    books = [document.text for piece in split_files(source_files(source)) for document in documents(piece, source)]
    print(f"{args.tokenizer}, tokenizers {tokenizers.__version__}, {os.cpu_count()} cores\n")
    with tempfile.TemporaryDirectory() as work:
        load_tokenizer(args.tokenizer).save(work)
        if args.memory:
            memory(books, Path(work), args.memory)
        else:
            speed(books, Path(work), args.megabytes, args.store_megabytes)


if __name__ == "__main__":
    main()
