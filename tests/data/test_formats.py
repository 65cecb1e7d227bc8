import csv
import gzip
import io
import json
import random
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pytest

from cubit_jax.config.data import DataConfig
from cubit_jax.data.archives import zstd
from cubit_jax.data.corpus import read_tokens
from cubit_jax.data.tokenizer import load_tokenizer
from cubit_jax.util.errors import DamageError, UserError


def awkward(count, seed=0):
    """Texts that hold every character that a format gives a meaning."""
    rng, parts = random.Random(seed), [*'",;\t\n|\\[]{}: é核', "text", "<|endoftext|> ", "word"]
    return [f"{i}." + "".join(rng.choices(parts, k=rng.randrange(40))) + "." for i in range(count)]


def table(texts, delimiter=",", **options):
    writer = csv.writer(out := io.StringIO(), delimiter=delimiter, **options)
    writer.writerows([("id", "text", "note"), *((i, text, "a,b") for i, text in enumerate(texts))])
    return out.getvalue()


def records(texts):
    return [{"id": i, "text": text} for i, text in enumerate(texts)]


def lines(texts):
    return "".join(json.dumps(record) + "\n" for record in records(texts))


def arrow(texts, writer):
    rows = pa.Table.from_pylist(records(texts))
    with writer(out := io.BytesIO(), rows.schema) as stream:
        stream.write_table(rows, max_chunksize=70)
    return out.getvalue()


WRITERS = {
    "a.csv": table,
    "semicolons.CSV": lambda texts: table(texts, ";") + ";;\r\n;;\r\n",
    "hinted.csv": lambda texts: "sep=;\r\n" + table(texts, ";", quoting=csv.QUOTE_ALL),
    "a.tsv": lambda texts: table(texts, "\t"),
    "tab delimited.txt": lambda texts: table(texts, "\t"),
    "a.json": lambda texts: json.dumps(records(texts)),
    "indented.json": lambda texts: "\n" + json.dumps(records(texts), indent=2, ensure_ascii=False) + "\n",
    "array.txt": lambda texts: json.dumps(records(texts), indent=2),
    **dict.fromkeys(["a.jl", "a.jsonl.1", "a.ldjson", "a.jsonl-00000-of-00001", "lines.json", "lines.txt", "x"], lines),
    "divided.txt": lambda texts: "<|endoftext|>\n" + "\n<|endoftext|> \n".join(texts) + "\n<|endoftext|>",
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_text_format_gives_the_same_documents_however_it_is_saved(name, kit, tmp_path, monkeypatch):
    monkeypatch.setattr("cubit_jax.data.formats.BLOCK", 50)
    monkeypatch.setattr("cubit_jax.data.formats.MAX_DOCUMENT", 1000)  # The limit is on a document, not on a file.
    monkeypatch.setattr("cubit_jax.data.pieces.PIECE_BYTES", 2000)
    content = WRITERS[name](texts := awkward(200))
    windows = content.replace("\r\n", "\n").replace("\n", "\r\n").encode("utf-8-sig")
    for saved, data in {
        name: content.encode(),
        f"windows {name}": windows,
        f"{name}.gz": gzip.compress(windows),
    }.items():
        (tmp_path / saved).write_bytes(data)
        assert kit.read(tmp_path / saved) == texts


def test_a_table_may_have_long_cells_one_column_or_a_filter(kit, tmp_path):
    (tmp_path / "long.csv").write_text(table(["word, " * 50_000]))
    assert kit.read(tmp_path / "long.csv") == ["word, " * 50_000]
    (tmp_path / "one.csv").write_text('text\none, two\n"three; ""four"""\n')
    assert kit.read(tmp_path / "one.csv") == ["one, two", 'three; "four"']
    (tmp_path / "some.csv").write_text("kind; body\na;first text\nb;second text\n")
    corpus = kit.corpus(tmp_path / "some.csv", text_field="body", filter="kind=b", validation_fraction=0)
    assert kit.documents(corpus.parts["validation"].training(0, corpus.tokens)) == ["second text"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "Dear reader, text, and more\nof it"),
        ("a.txt", "[1] A footnote\n{and} braces"),
        ("a.txt", "text\nalone on a line"),
        ("a.py", '{"text": 1}\n'),
        ("a.jl", "function f(x)\nend"),
        ("a.txt", "The token <|endoftext|>\n<|endoftext|> stays text."),
    ],
)
def test_prose_and_programs_are_not_taken_for_records(name, text, kit, tmp_path):
    (tmp_path / name).write_text(text)
    assert kit.read(tmp_path / name) == [text]


def test_arrow_files_and_saved_data_sets(kit, tmp_path):
    texts, saved = awkward(200), tmp_path / "saved"
    (tmp_path / "a.feather").write_bytes(arrow(texts, pa.ipc.new_file))
    assert kit.read(tmp_path / "a.feather") == texts
    for split, own in {"train": texts[:190], "validation": texts[190:]}.items():
        (saved / split).mkdir(parents=True)
        (saved / split / "data-00000-of-00001.arrow").write_bytes(arrow(own, pa.ipc.new_stream))
        (saved / split / "cache-1f.arrow").write_bytes(arrow(["cached"], pa.ipc.new_stream))
        for name in "state.json", "dataset_info.json", "../dataset_dict.json":
            (saved / split / name).write_text("{\n}")
    assert kit.read(saved) == texts
    assert sorted(kit.documents(kit.corpus(saved).validation()["validation"])) == sorted(texts[190:])


def pack(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name.replace("/", "\\"), data)  # As PowerShell names them.
        return path
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(f"./{name}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    compress = {".tar": bytes, ".tgz": gzip.compress, ".zst": zstd.compress}[path.suffix]
    path.write_bytes(compress(out.getvalue()))
    return path


ARCHIVES = "a.zip", "a.tar", "a.tgz", "a.tar.zst"


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_reads_as_its_folder_would(name, kit, tmp_path, small_shards):
    texts = awkward(300)
    kit.write(tmp_path / "a.parquet", texts[200:290])
    members = {f"set/train/{i}.txt": text.encode() for i, text in enumerate(texts[:100])}
    members["set/train/more.jsonl.gz"] = gzip.compress(lines(texts[100:200]).encode())
    members["set/train/rest.parquet"] = (tmp_path / "a.parquet").read_bytes()
    members["set/val.csv"] = table(texts[290:]).encode()
    members |= {"set/README.md": b"A card.", "__MACOSX/set/._val.csv": b"\0", "set/.DS_Store": b"\0"}
    path = pack(tmp_path / name, members)
    assert kit.read(path) == texts
    stream = kit.corpus(path, stream=True, seq_len=200)
    assert sorted(kit.documents(stream.validation()["validation"])) == sorted(texts[290:])
    batches = kit.take(stream, 12)
    np.testing.assert_array_equal(kit.tokens(stream, 1, step=11, cursors=batches[10].cursors)[0], batches[11].tokens)


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_cut_anywhere_is_damage(name, kit, tmp_path):
    path = pack(tmp_path / name, {f"{i}.txt": random.Random(i).randbytes(200).hex().encode() for i in range(5)})
    whole = path.read_bytes()
    for length in 0, 100, 1024, 1100, min(len(whole), 5600) - 2:
        path.write_bytes(whole[:length])
        with pytest.raises(DamageError, match="cut short"):
            kit.read(path)


def test_the_limits_hold_inside_an_archive(kit, tmp_path, monkeypatch):
    monkeypatch.setattr("cubit_jax.data.formats.MAX_DOCUMENT", 1000)
    members = {"long.txt": b"a" * 5000, "long.parquet": b"a" * 5000, "inner.zip": b"PK", "picture.png": b"\0"}
    for (name, data), message in zip(members.items(), ["limit", "unpack", "unpack", "binary"], strict=True):
        with pytest.raises(UserError, match=f"a.zip/{name}.*{message}"):
            kit.read(pack(tmp_path / "a.zip", {name: data}))
    assert kit.read(pack(tmp_path / "a.zip", members | {"z.txt": b"after"}), skip_bad=True) == ["after"]


def test_scoring_a_few_tokens_opens_and_encodes_little(kit, bpe, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("kernel ridge " * 100_000)
    kit.write(tmp_path / "b.parquet", ["never reached"])
    tokenizer, encoded = load_tokenizer(bpe), []
    expected, encode = tokenizer.encode(["kernel ridge " * 1000])[0][:99], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda texts: encoded.extend(texts) or encode(texts))
    monkeypatch.setattr("cubit_jax.data.pieces._footer", lambda file: pytest.fail("a footer was read"))
    np.testing.assert_array_equal(read_tokens(str(tmp_path), tokenizer, DataConfig(), 100)[1:], expected)
    assert sum(map(len, encoded)) < 20_000
