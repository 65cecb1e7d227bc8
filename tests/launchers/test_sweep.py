import json
import os
import signal
import subprocess
import sys

import pytest
import yaml

from cubit_jax.cli import main
from cubit_jax.config.schema import load_config
from cubit_jax.launchers import sweep, sweep_file, sweep_runner
from cubit_jax.model import LanguageModel
from cubit_jax.util.errors import UserError

SMALL = """
base: demo
set: {train.steps: 3, model: {layers: 1, width: 16}, data.seq_len: 16, data.validation_tokens: 256}
axes:
  mixer:
    attention: {model.mixer: attention}
    cubit:
seeds: [0, 1]
eval: {lengths: [16, 32], max_tokens: 64}
"""
NAMES = ["attention-seed0", "cubit-seed0", "attention-seed1", "cubit-seed1"]


@pytest.fixture
def command(tmp_path):
    (tmp_path / "small.yaml").write_text(SMALL)
    return ["sweep", str(tmp_path / "small.yaml"), "--out", str(tmp_path / "runs")]


@pytest.fixture
def children(monkeypatch, tmp_path):
    """Stands in for the subprocesses. `codes` gives the exit code of a (command, run) that does not succeed."""
    calls, codes, real = [], {}, subprocess.Popen

    def popen(argv, **options):
        words = argv[3:]
        name = os.path.basename(words[1] if words[0] == "eval" else words[-1])
        calls.append((words[0], name, words))
        code = codes.get((words[0], name), 0)
        if words[0] == "train" and not code:
            folder, config = tmp_path / "runs" / name, load_config(words[1], words[2:-1]).for_vocabulary(257)
            (folder / "checkpoints" / str(config.train.steps)).mkdir(parents=True, exist_ok=True)
            (folder / "run.json").write_text('{"version": 1, "corpus": "a", "tokenizer": "b", "parameters": 1}')
            (folder / "config.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
        script = code if isinstance(code, str) else f"exit {code}"
        return real(["sh", "-c", script], **options)

    monkeypatch.setattr(subprocess, "Popen", popen)
    return calls, codes


def test_every_shipped_sweep_expands_to_distinct_configs_at_equal_tokens(tmp_path):
    counts = {}
    for name in sweep_file.shipped_sweeps():
        configs = [run.config for run in sweep.expand(name, [], str(tmp_path))]
        counts[name] = len({config.model_dump_json() for config in configs})
        assert len({c.train.steps * c.data.batch_size * c.data.seq_len for c in configs}) == 1
    studies = {"study": 224, "probes": 420, "study-125m": 84}
    assert counts == studies | {"corpora": 27, "lengths": 45, "sizes": 27, "ablations": 15}


@pytest.mark.parametrize("name", ["ablations", "study", "study-125m", "probes"])
def test_widened_attention_has_cubits_parameter_count(tmp_path, name):
    runs = sweep.expand(name, [], str(tmp_path), ["attention", "widened", "cubit", "seed0"])[:3]
    models = [LanguageModel.abstract(run.config.for_vocabulary(50257).model) for run in runs]
    attention, widened, cubit = (model.parameter_count() for model in models)
    assert abs(widened - cubit) < (cubit - attention) / 100


def test_a_variant_can_be_a_preset_and_take_its_own_override(tmp_path):
    with pytest.raises(UserError, match=r"varies data\.path"):
        sweep.expand("corpora", ["data.path=pile"], str(tmp_path))
    (run,) = sweep.expand("corpora", ["data.path=pile"], str(tmp_path), ["books3", "cubit", "seed2"])
    assert (run.folder.name, run.config.data.path, run.config.train.seed) == ("cubit-books3-seed2", "pile", 2)
    assert run.config.data.filter.endswith("Books3") and run.config.data.batch_size == 256


def test_a_base_is_found_beside_the_sweep_file(tmp_path):
    (tmp_path / "mine.yaml").write_text("model: {layers: 3}")
    (tmp_path / "sweep.yaml").write_text("base: demo+mine.yaml")
    (run,) = sweep.expand(str(tmp_path / "sweep.yaml"), [], str(tmp_path))
    assert (run.config.model.layers, run.config.model.width) == (3, 128)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: [1]", "did you mean seeds"),
        ("[1]", "must be a mapping"),
        ("axes: {a: {../up: {}}}", "a variant's name"),
        ("axes: {a: {x: [1]}}", "has named variants"),
        ("axes: {a: [1, 2]}", "a key with a list of values"),
        ("axes: {a: {x: {}, X: {model.lrr: false}}}", "share the folder"),
        ("axes: {a: {x: {}, y: {}}}", "same settings"),
        ("set: {train.seed: 3}", "under seeds"),
        ("axes: {a: {good: {}, bad: {model.layer: 2}}}", "bad-seed0: unknown key model.layer"),
        ("eval: {lengths: [8], last: 9}", "does not fit"),
        (json.dumps({"axes": {f"a{i}": {"x": {}, "y": {}} for i in range(40)}}), "the limit is 1,000"),
    ],
)
def test_a_bad_sweep_starts_nothing(tmp_path, command, children, capsys, text, message):
    (tmp_path / "small.yaml").write_text(text)
    assert main(command) == 2
    assert message in capsys.readouterr().err
    assert not children[0] and not (tmp_path / "runs").exists()


def test_a_dry_run_lists_whole_seeds_first(tmp_path, command, children, capsys):
    assert main([*command, "--dry-run"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]] == NAMES
    assert not children[0] and not (tmp_path / "runs").exists()


def test_a_failure_loses_no_other_run_and_only_it_is_tried_again(command, children):
    calls, codes = children
    codes |= {("train", NAMES[0]): 2, ("eval", NAMES[1]): 1}
    assert main(command) == 1
    assert [name for verb, name, _ in calls if verb == "eval"] == NAMES[1:]
    assert calls[-1][2][2:] == ["--lengths=16,32", "--max-tokens=64"]
    calls.clear(), codes.clear()
    assert main(command) == main(command) == 0
    assert [call[:2] for call in calls] == [("train", NAMES[0]), ("eval", NAMES[0]), ("eval", NAMES[1])]


@pytest.mark.parametrize(("child", "code"), [(130, 130), (143, 143), ("sleep 0.5; kill $PPID; exec sleep 60", 143)])
def test_a_stop_ends_the_sweep(command, children, child, code):
    calls, codes = children
    codes["train", NAMES[0]] = child
    before = signal.getsignal(signal.SIGTERM)
    assert main(command) == code
    assert len(calls) == 1 and signal.getsignal(signal.SIGTERM) is before


def test_jobs_run_side_by_side_and_name_their_lines(tmp_path, command, children, capsys):
    calls, codes = children
    os.mkfifo(pipe := tmp_path / "pipe")  # Neither end opens without the other.
    codes |= {("eval", NAMES[0]): f"timeout 20 cat {pipe}", ("eval", NAMES[1]): f"echo met | timeout 20 tee {pipe}"}
    cores = os.sched_getaffinity(0)
    assert main([*command, "--jobs", "2"]) == 0
    assert len(calls) == 8 and f"{NAMES[0]}: met\n" in capsys.readouterr().err
    assert os.sched_getaffinity(0) == cores


def test_a_stop_ends_every_job(command, children):
    calls, codes = children
    codes |= {("train", NAMES[0]): "exec sleep 600", ("train", NAMES[1]): 143}
    assert main([*command, "--jobs", "2"]) == 143
    assert {name for _, name, _ in calls} <= set(NAMES[:2])


def test_jobs_share_a_core_only_if_there_are_too_few():
    assert sweep_runner.core_shares([0, 1, 2, 4, 5], 2) == [[0, 1], [2, 4, 5]]
    assert sweep_runner.core_shares([3, 7], 4) == [[3], [3], [7], [7]]


def test_finished_runs_of_another_experiment_are_not_passed_off(command, children, capsys):
    calls, _ = children
    assert main(command) == 0
    calls.clear()
    assert main([*command, "optimizer.learning_rate=0.1"]) == 2
    assert "another experiment" in capsys.readouterr().err
    assert main([*command, "checkpoint.keep=1"]) == 0 and not calls
    assert main([*command, "data.path=elsewhere"]) == 0
    assert [call[0] for call in calls] == ["train"] * 4  # The trainer checks the fingerprint.


def test_a_launcher_gets_its_options_and_evaluation_waits(command, children, capsys):
    calls, _ = children
    assert main([*command, "--launch", "slurm", "--nodes", "2", "--sbatch=--partition=gpu"]) == 0
    assert [call[:2] for call in calls] == [("launch", name) for name in NAMES]
    assert calls[0][2][1] == "slurm" and calls[0][2][-4:-1] == ["--nodes", "2", "--sbatch=--partition=gpu"]
    assert capsys.readouterr().out.count("passed to slurm") == 4


def test_a_wrong_launcher_option_starts_nothing(command, children):
    with pytest.raises(SystemExit):
        main([*command, "--launch", "slurm", "--node-count", "2"])
    assert not children[0]


@pytest.mark.slow
def test_a_real_sweep_can_be_compared(tmp_path, command):
    cubit = [sys.executable, "-m", "cubit_jax"]
    subprocess.run([*cubit, *command, "--only", "cubit,seed0", "--launch", "local"], check=True)
    subprocess.run([*cubit, *command, "--only", "seed0"], check=True)
    assert main(["compare", str(tmp_path / "runs"), "--out", str(tmp_path / "report.csv")]) == 0
    rows = [line.split(",") for line in (tmp_path / "report.csv").read_text().splitlines()]
    assert [row[2] for row in rows if row[:2] == ["cubit", "loss"] and row[5] == "attention"] == ["16", "32"]
