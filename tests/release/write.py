"""What a user of the first release has on disk. That release's code runs this file, in an empty folder."""

import json
import random
import shutil
import signal
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

SMALL = (
    "demo model.layers=2 model.width=32 model.heads=2 model.vocab_size=320 data.seq_len=32 data.batch_size=8 "
    "train.steps=16 train.log_every=1 train.validation_batches=1"
)
TRAIN = {
    "stored": f"train {SMALL} data.path=store",
    "streamed": f"train {SMALL} data.path=corpus data.stream=true",
    "baseline": f"train {SMALL} data.path=store model.mixer=attention",
}
STOPPED = "stored", "streamed"
EVALUATE = "--lengths 32 --max-tokens 1000 --json"
MEASURE = {
    "stored": f"eval runs/stored {EVALUATE}",
    "streamed": f"eval runs/streamed {EVALUATE}",
    "baseline": f"eval runs/baseline {EVALUATE}",
    "export": f"eval export --data corpus/0.jsonl {EVALUATE}",
    "generate": "generate export --prompt kernel --max-tokens 8 --temperature 0 --json",
    "tasks": "tasks runs/stored --task-dir quiz --json",
}


def write_lines(path, records):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_inputs():
    from tokenizers import ByteLevelBPETokenizer

    rng, words = random.Random(0), ["ridge", "kernel", "solve", "token", "mixer", "naïve", "of", "the"]
    texts = [" ".join(rng.choices(words, k=rng.randrange(5, 40))) for _ in range(600)]
    for part in range(2):
        write_lines(f"corpus/{part}.jsonl", [{"text": text} for text in texts[part::2]])
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, vocab_size=280, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save("tokenizer.json")
    write_lines("quiz/items.jsonl", [{"text": text[:20], "label": i % 3} for i, text in enumerate(texts[:12])])
    task = {"task": "quiz", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"}
    task |= {"doc_to_text": "text", "doc_to_choice": words[:3], "doc_to_target": "label"}
    write_lines("quiz/quiz.yaml", [task | {"dataset_kwargs": {"data_files": {"test": "quiz/items.jsonl"}}}])


def write_all():
    from unittest.mock import patch

    import cubit_jax
    from cubit_jax.cli import main
    from cubit_jax.train.report import Report

    assert Path(cubit_jax.__file__).parents[1].name == "release"
    log_step = Report.step

    def stop_early(report, step, metrics):
        log_step(report, step, metrics)
        if step == 5:
            signal.raise_signal(signal.SIGTERM)  # The run saves one step later.

    def cubit(command, code=0):
        assert main(command.split()) == code, command

    cubit("prepare corpus --tokenizer tokenizer.json --out store")
    for name in STOPPED:
        with patch.object(Report, "step", stop_early):
            cubit(f"{TRAIN[name]} --run-dir runs/{name}", 143)
        shutil.copytree(f"runs/{name}", f"stopped/{name}")
    for name, command in TRAIN.items():
        cubit(f"{command} --run-dir runs/{name}")
    cubit("export runs/stored --out export")
    for name, command in MEASURE.items():
        if name != "tasks" or find_spec("lm_eval"):
            with open(f"{name}.json", "w") as file, redirect_stdout(file):
                cubit(command)
    cubit("compare runs --out report.csv")


if __name__ == "__main__":
    write_inputs()
    write_all()
