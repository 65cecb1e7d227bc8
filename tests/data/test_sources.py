import errno
import gzip
import io
import json
from itertools import count

import numpy as np
import pytest
import yaml

from cubit_jax.cli import main
from cubit_jax.config.data import DataConfig
from cubit_jax.data.archives import zstd
from cubit_jax.data.corpus import read_tokens
from cubit_jax.data.tokenizer import load_tokenizer
from cubit_jax.util.errors import DamageError, UserError
from cubit_jax.util.paths import shipped


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json.gz", "a.jsonl.zst", "A.JSONL.ZST", "a.parquet"])
def test_every_format_gives_the_same_documents(name, kit, tmp_path, small_shards):
    texts = kit.texts(120)
    assert kit.read(kit.write(tmp_path / name, [*texts[:50], "", " \n", *texts[50:]])) == texts


@pytest.mark.parametrize("size", [1, 2, 7, 14, 15, 16, 40])
def test_byte_ranges_read_each_line_once_and_know_its_number(size, kit, tmp_path, monkeypatch):
    monkeypatch.setattr("cubit_jax.data.pieces.PIECE_BYTES", size)
    texts = ["ab", "c" * 50, "de", "f", "gh"]
    path = kit.write(tmp_path / "a.jsonl", texts)
    assert kit.read(path) == texts
    with open(path, "a") as file:
        file.write("\n{oops")
    with pytest.raises(UserError, match=r"a.jsonl, line 7: it is not JSON"):
        kit.read(path)


def test_marks_line_ends_and_blank_lines_are_ordinary(kit, tmp_path):
    (tmp_path / "a.TXT").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    (tmp_path / "b.jsonl").write_bytes(b'\xef\xbb\xbf{"text": "one\\r\\ntwo\\n"}\r\n\r\n\n{"text": "one\\ntwo\\n"}')
    (tmp_path / "c.txt.gz").write_bytes(gzip.compress(b"one\ntwo\n"))
    (tmp_path / "d.jsonl.zst").write_bytes(zstd.compress(b'{"text": "one\\ntwo\\n"}\n') * 2)
    (tmp_path / "empty.txt").touch()
    assert kit.read(tmp_path) == ["one\ntwo\n"] * 6


def test_folders_are_sorted_and_leave_out_what_is_not_data(kit, tmp_path):
    root = tmp_path / "my [1] texts"
    skipped = ".hidden", ".git/x", "run/config.yaml", "run/checkpoints/1", "new/logs/1", "a/__pycache__/x"
    for name in "b.txt", "a/z.md", "a/deep/y", *skipped:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    (root / "run/run.json").write_text(json.dumps(dict.fromkeys(["version", "corpus", "tokenizer", "parameters"])))
    (root / "new/lease.json").write_text(json.dumps(dict.fromkeys(["id", "machine", "pid"])))
    (root / "a" / "loop").symlink_to(root)
    assert main(["prepare", str(root), "--out", str(root / "store")]) == 0
    assert kit.read(root) == kit.read(root / "store") == ["a/deep/y", "a/z.md", "b.txt"]
    (root / "a" / "loop").unlink()
    root.rename(tmp_path / "texts")
    assert kit.read(tmp_path / "texts/**/*") == ["a/deep/y", "a/z.md", "b.txt"]
    assert kit.read(tmp_path / "texts/*.txt") == ["b.txt"]


def test_another_tools_run_json_makes_no_run_folder(kit, tmp_path):
    kit.write(tmp_path / "theirs" / "run.json", [{"text": "one", "version": 1}])
    assert kit.read(tmp_path) == ["one"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "a.txt"])
def test_a_failed_read_is_never_skipped(name, kit, tmp_path, monkeypatch):
    class Failing(io.FileIO):
        def readinto(self, buffer):
            raise OSError(errno.EIO, "Input/output error")

    path = kit.write(tmp_path / name, ["one"])
    monkeypatch.setattr("cubit_jax.data.files.File.open", lambda file, buffer=1: io.BufferedReader(Failing(file.path)))
    assert main(["prepare", path, "--skip-bad", "--out", str(tmp_path / "out")]) == 75


def test_a_data_sets_readme_is_no_document(kit, tmp_path):
    kit.write(tmp_path / "data" / "a.parquet", ["one"])
    (tmp_path / "README.md").write_text("A data set card.")
    assert kit.read(tmp_path) == ["one"]


def test_a_broken_link_is_not_passed_over(kit, tmp_path):
    (tmp_path / "a.txt").write_text("one")
    (tmp_path / "b.txt").symlink_to(tmp_path / "gone")
    with pytest.raises(UserError, match=r"b.txt is a broken link"):
        kit.read(tmp_path)


GOOD = b'{"text": "fine"}\n'


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("x.jsonl", GOOD + b'{"text": "cut', "line 2: it is not JSON"),
        ("x.jsonl", GOOD + b'{"body": "x"}', "line 2: it has no field 'text', only 'body'"),
        ("x.jsonl", GOOD + b'{"text": null}', "line 2: its field 'text' holds None"),
        ("x.jsonl", GOOD + b'{"text": "caf\xe9"}', "line 2: it is not UTF-8"),
        ("x.jsonl", GOOD + b'{"text": "\\ud800"}', "line 2: it is not UTF-8"),
        ("x.jsonl", b"[" * 900, "line 1: it is not JSON"),
        ("x.jsonl", b'{"text": "' + b"a" * 5000 + b'"}\n' + GOOD, "line 1: it is over the limit"),
        ("x.jsonl", b'[{"text": "a"}]', "line 1: it holds a list"),
        ("x.json", b'[{"text": "a"}, "b"]', "record 2: it is not an object"),
        ("x.json", b'[{"text": "a"},\n{"text": "b"', "record 2: from here on it is not JSON"),
        ("x.json", b'[{"text": "a"}]\n[{"text": "b"}]', "record 2: more follows the array"),
        ("x.csv", b"id,body\n1,one\n", "it has no column 'text', for its header is 'id,body'"),
        ("x.csv", b'id,text\n1,"one\ntwo"\n2,three, four\n', "line 4: it has 3 cells under 2 columns"),
        ("x.csv", b'id,text\n1,"one\n2,two\n', "line 2: from here on it is not CSV"),
        ("x.csv", b"id,text\n1,caf\xe9\n", "line 2: it is not UTF-8"),
        ("x.csv", b"text,text\na,b\n", "two columns named 'text'"),
        ("x.tsv", "id\ttext\n1\tone\n".encode("utf-16"), "binary or UTF-16"),
        ("x.txt", b"one\n<|endoftext|>\n" + b"a\n" * 900 + b"<|endoftext|>\ntwo", "line 3: it is over the limit"),
        ("x.arrow", b"no Arrow file", "cut short"),
        ("x.zip", b"PK\3\4 and no more", "cut short"),
        ("x.bin", bytes(range(100)), "token files cannot be read among text"),
        ("x.txt", b"one\ntwo\ncaf\xe9", "line 3: it is not UTF-8"),
        ("x.txt", b"a" * 5000, "over the limit"),
        ("x.txt", "text".encode("utf-16"), "binary or UTF-16"),
        ("x.png", b"\x89PNG\0\0", "binary"),
        ("x.jsonl.gz", gzip.compress(GOOD * 9)[:-9], r"line \d+: the file is cut short"),
        ("x.jsonl.zst", zstd.compress(GOOD * 9)[:-3], "cut short"),
        ("x.jsonl.zst", b"", "cut short"),
        ("x.jsonl.gz", b"", "cut short"),
        ("x.parquet", b"PAR1 and no more", "cut short"),
    ],
    ids=count(),
)
def test_bad_input_names_its_place_or_is_skipped_and_counted(name, data, message, kit, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("cubit_jax.data.formats.MAX_DOCUMENT", 1000)
    (tmp_path / name).write_bytes(data)
    (tmp_path / "z.txt").write_text("after")
    with pytest.raises(DamageError if "cut short" in message else UserError, match=f"{name}.*{message}.*skip_bad"):
        kit.read(tmp_path)
    assert main(["prepare", str(tmp_path), "--out", str(tmp_path / "out"), "--skip-bad", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["skipped"] == 1
    assert kit.read(tmp_path / "out")[-1] == "after"


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_fields_and_filters_may_be_nested(name, kit, tmp_path):
    records = [{"page": {"body": f"t{i}"}, "meta": {"set": "abc"[i % 3]}, "score": i} for i in range(6)]
    path = kit.write(tmp_path / name, records)
    for index, (rule, kept) in enumerate(
        {"meta.set=b": "t1 t4", "meta.set = a, c": "t0 t2 t3 t5", "score=5": "t5"}.items()
    ):
        out = str(tmp_path / str(index))
        assert main(["prepare", path, "--out", out, "--text-field", "page.body", "--filter", rule]) == 0
        assert kit.read(out) == kept.split()
    with pytest.raises(UserError, match=r"no text with meta.set=d"):
        kit.corpus(path, text_field="page.body", filter="meta.set=d")
    with pytest.raises(UserError, match="no field 'text', only 'page', 'meta', 'score'"):
        kit.read(path)


def test_reading_stops_at_the_limit(kit, tmp_path):
    kit.write(tmp_path / "a.jsonl", texts := kit.texts(50))
    (tmp_path / "b.jsonl").write_text("never reached")
    tokens = read_tokens(str(tmp_path), load_tokenizer("bytes"), DataConfig(), 500)
    assert len(tokens) == 500 and kit.documents(tokens)[0] == texts[0]


LAYOUTS = {
    "fineweb-edu": ("sample/10BT/000_00000.parquet", {"id": "<urn>", "dump": "CC-MAIN-2013-20", "score": 3.1}),
    "fineweb-edu-100bt": ("sample/100BT/000_00000.parquet", {"id": "<urn>", "token_count": 7}),
    "arxiv": ("arxiv-papers-0000.json.gz", {"id": "0704.0001", "metadata": {"license": "CC BY"}}),
    "books3": ("train/00.jsonl.zst", {"meta": {"pile_set_name": "Books3"}}),
}


@pytest.mark.parametrize("preset", LAYOUTS)
def test_presets_read_files_of_their_layout(preset, kit, tmp_path):
    (name, fields), texts = LAYOUTS[preset], kit.texts(60)
    others = [{"text": "no book", "meta": {"pile_set_name": "ArXiv"}}] * (preset == "books3")
    kit.write(tmp_path / name, others + [{"text": text, **fields} for text in texts])
    keys = yaml.safe_load((shipped("configs") / "corpora" / f"{preset}.yaml").read_text())["data"]
    path = str(tmp_path.joinpath(*keys["path"].split("/")[-name.count("/") - 1 :]))
    assert kit.tokens(kit.corpus(**keys | {"path": path}), 1).shape == (1, 8, 17)
    assert main(["prepare", preset, path, "--out", str(tmp_path / "store")]) == 0
    assert kit.read(tmp_path / "store") == texts


@pytest.fixture
def pg19(kit, tmp_path, monkeypatch):
    """A data set with the name, features and splits of the real one."""
    import tensorflow_datasets as tfds

    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    books = {"train": kit.texts(40), "validation": kit.texts(3, seed=2), "test": kit.texts(5, seed=1)}

    class Books(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name, VERSION = "pg19", tfds.core.Version("0.1.1")

        def _info(self):
            features = {"book_text": tfds.features.Text(), "book_id": np.int32, "book_title": np.str_}
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, manager):
            return {split: self._generate_examples(texts) for split, texts in books.items()}

        def _generate_examples(self, texts):
            return ((i, {"book_text": text, "book_id": i, "book_title": "A"}) for i, text in enumerate(texts))

    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
    Books(data_dir=tmp_path, file_format="array_record").download_and_prepare(download_config=config)
    return tmp_path / "pg19" / "0.1.1", books


def test_tfds_by_preset_name_split_and_folder(pg19, kit, tmp_path, monkeypatch):
    monkeypatch.setattr("cubit_jax.data.pieces.PIECE_BYTES", 30_000)
    folder, books = pg19
    assert main(["prepare", "pg19", "--out", str(tmp_path / "store")]) == 0
    assert sorted(kit.read(tmp_path / "store")) == sorted(books["train"] + books["validation"])
    assert sorted(kit.documents(kit.corpus(tmp_path / "store").validation()["validation"])) == sorted(
        books["validation"]
    )
    assert kit.read(folder, text_field="book_text") == kit.read(tmp_path / "store")[:40]
    assert sorted(kit.read("tfds://pg19@test", text_field="book_text")) == sorted(books["test"])
    stream = kit.corpus("tfds://pg19", text_field="book_text", stream=True)
    batches = kit.take(stream, 30)
    np.testing.assert_array_equal(kit.tokens(stream, 1, step=29, cursors=batches[28].cursors)[0], batches[29].tokens)
    for path, message in {"tfds://pg19@dev": "only test, train", "tfds://pg20": "tfds build pg20"}.items():
        with pytest.raises(UserError, match=message):
            kit.read(path)


def test_tfds_in_another_format_or_with_a_shard_missing_names_the_remedy(pg19, kit):
    folder, _ = pg19
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    shards = [path.rename(str(path).replace("array_record", "tfrecord")) for path in folder.glob("*-train.*")]
    with pytest.raises(UserError, match=r"tfrecord format.*tfds build pg19 --file_format=array_record"):
        kit.read("tfds://pg19")
    shards[0].unlink()
    with pytest.raises(UserError, match="missing"):
        kit.read(folder)
