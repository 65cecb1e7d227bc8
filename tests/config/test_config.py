import subprocess
import sys
from itertools import permutations

import pytest

from cubit_jax.cli import main
from cubit_jax.config.effects import Effect
from cubit_jax.config.presets import presets
from cubit_jax.config.schema import Config, effect_of, load_config
from cubit_jax.model import LanguageModel
from cubit_jax.util.errors import UserError
from cubit_jax.util.paths import shipped


def count(*args):
    return LanguageModel.abstract(load_config(args[0], args[1:]).for_vocabulary(50257).model).parameter_count()


@pytest.mark.parametrize("name", sorted(presets()))
def test_every_preset_builds_its_model(name):
    assert count(name) > 0


@pytest.mark.parametrize(
    ("name", "layers", "width", "heads", "nominal"),
    [("125m", 12, 768, 12, 125e6), ("350m", 24, 1024, 16, 350e6), ("1.3b", 24, 2048, 16, 1.3e9)],
)
def test_parameter_counts(name, layers, width, heads, nominal):
    attention = layers * (12 * width**2 + 4 * width) + 2 * width + 2 * 50257 * width
    assert count(name, "model.mixer=attention") == attention
    assert count(name) == attention + layers * (width**2 + width * heads + 4 * heads)
    assert attention - 50257 * width == pytest.approx(nominal, rel=0.02)


@pytest.mark.parametrize("name", ["350m+shared-key+arxiv", "shared-key+350m+arxiv"])
def test_the_shared_key_preset_changes_nothing_else(name):
    assert load_config(name) == load_config("350m+arxiv", ["model.reference=key"])


def test_files_presets_and_overrides_compose(tmp_path):
    text = "base: 350m\r\noptimizer:\r\n  learning_rate: 6e-4\r\nmesh:\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode("utf-8-sig"))
    config = load_config(f"demo+{tmp_path}/mine.yaml", ["model.lrr=false", "data.path=my books: #2"])
    assert (config.optimizer.learning_rate, config.model.layers, config.data.seq_len) == (6e-4, 24, 1024)
    assert (config.model.lrr, config.data.path) == (False, "my books: #2")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.layer=2", r"did you mean model\.layers"),
        ("train.learning_rate=1", r"did you mean optimizer\.learning_rate"),
        ("modle.layers=2", "did you mean model"),
        ("train.steps=many", r"train\.steps: must be a valid integer"),
        ("train.steps=true", r"train\.steps: must be a valid integer"),
        ("model.heads=0", "heads must be above 0"),
        ("model.heads=5", "even head size"),
        ("model.mixer=mamba", "one of cubit"),
        ("model.ridge=.nan", "finite"),
        ("data.learning_rat=1", r"did you mean optimizer\.learning_rate"),
        ("model.seq_len=8", r"did you mean data\.seq_len"),
        ("steps=100", r"did you mean train\.steps"),
        ("train.steps=1.5e0", r"train\.steps: must be a valid integer"),
        ("steps", r"section\.key=value"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(UserError, match=message):
        load_config("demo", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {layers: 1}\nmodel: {width: 8}", "given twice"),
        ("base: bad.yaml", "its own base"),
        ("- 1", "mapping of sections"),
        ("steps: 1", "must be a section"),
        ("a: " + "[" * 5000, "not valid YAML"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)), "too large"),
    ],
    ids=range(7),
)
def test_bad_files_are_refused(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(str(tmp_path / "bad.yaml"))


@pytest.mark.parametrize("text", ["1e4", "1E+4", "1.0e+4", "0.1e5", "10_000"])
def test_whole_numbers_as_people_write_them(text):
    assert load_config("demo", [f"train.steps={text}"]).train.steps == 10_000


@pytest.mark.parametrize("kind", [["demo", "125m", "350m", "1.3b"], sorted(presets(["corpora"]))])
def test_the_later_preset_of_a_kind_wins_whole(kind):
    for earlier, later in permutations(kind, 2):
        assert load_config(f"{earlier}+{later}") == load_config(later)


def test_a_preset_overrides_an_earlier_file_and_leaves_the_rest(tmp_path):
    (tmp_path / "a.yaml").write_text("model: {layers: 3, mixer: attention}\ndata: {filter: a=b}")
    config = load_config(f"{tmp_path}/a.yaml+arxiv+125m")
    assert (config.model.layers, config.model.mixer, config.data.filter) == (12, "attention", None)
    assert config.data.path == load_config("arxiv").data.path


@pytest.mark.parametrize("command", [["train", "125m"], ["train", "demo+1.3b"], ["launch", "local", "350m"]])
def test_a_large_preset_needs_a_corpus(command, tmp_path, capsys):
    assert main([*command, "--run-dir", str(tmp_path / "run")]) == 2
    assert "fineweb-edu, fineweb-edu-100bt, pg19" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_the_manual_lists_every_key():
    manual = "".join((shipped("docs") / page).read_text() for page in ("config.md", "data.md"))
    assert [key for key in Config().flat() if f"`{key}`" not in manual] == []


def test_each_key_says_what_it_changes():
    keys = {effect: {key for key in Config().flat() if effect_of(key) is effect} for effect in Effect}
    speed = {"model.remat", "model.unroll", "model.implementation", "train.accumulation"}
    assert keys[Effect.SPEED] == speed | {key for key in Config().flat() if key.startswith("mesh.")}
    assert {"model.options", "train.seed", "data.seq_len", "data.stream", "optimizer.name"} <= keys[Effect.IDENTITY]
    assert {"train.steps", "train.dtype", "optimizer.learning_rate"} <= keys[Effect.EXPERIMENT]
    assert {"checkpoint.every", "train.log_every", "data.validation_tokens"} <= keys[Effect.WATCHING]
    assert {"data.path", "data.tokenizer"} <= keys[Effect.NAME]


def test_help_does_not_import_jax():
    code = "import sys; sys.modules['jax'] = None; from cubit_jax.cli import main; main(['--help'])"
    assert "train" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_a_non_breaking_space_is_named(tmp_path):
    (tmp_path / "pasted.yaml").write_text("base:\xa0demo\nmodel:\n  layers: 1\n")
    with pytest.raises(UserError, match="non-breaking spaces"):
        load_config(str(tmp_path / "pasted.yaml"))
