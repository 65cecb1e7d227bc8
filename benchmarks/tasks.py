"""An imported model against transformers and the harness's Hugging Face back end, all in float32.

python benchmarks/tasks.py --python REFERENCE/bin/python --data FOLDER

The reference environment needs torch, transformers, accelerate and lm-eval. FOLDER holds arc_easy/,
arc_challenge/ and piqa/, each with a validation.jsonl whose rows are those of the hub's data set.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ARC = {
    "doc_to_text": "Question: {{question}}\nAnswer:",
    "doc_to_target": "{{choices.label.index(answerKey)}}",
    "doc_to_choice": "{{choices.text}}",
}
PIQA = {"doc_to_text": "Question: {{goal}}\nAnswer:", "doc_to_target": "label", "doc_to_choice": "{{[sol1, sol2]}}"}
TASKS = {"arc_easy": ARC, "arc_challenge": ARC, "piqa": PIQA}
LENGTH, WINDOWS = 512, 3


def harness(model, args):
    """Each request's log-likelihood, and the seconds inside the model's adapter, compilation included."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    inner, found = model.loglikelihood, {}

    def timed(requests):
        wall, cpu = time.perf_counter(), time.process_time()
        answers = inner(requests)
        found.update(wall=time.perf_counter() - wall, cpu=time.process_time() - cpu, items=[x for x, _ in answers])
        return answers

    model.loglikelihood = timed
    manager = TaskManager(include_path=args.work, include_defaults=False)
    simple_evaluate(model, tasks=list(TASKS), task_manager=manager, limit=args.limit)
    return found


def ours(args):
    import jax

    import cubit_jax
    from cubit_jax.convert.importing import import_model
    from cubit_jax.evaluate.harness import CubitLM
    from cubit_jax.evaluate.perplexity import perplexities, read_stream

    run = import_model(args.model, str(args.work / "run"))
    trained = cubit_jax.load(run.folder)
    trained = trained._replace(model=trained.model.abstract(run.config.model).with_params(trained.model.params()))
    with jax.default_matmul_precision("highest"):
        stream = read_stream(trained, run.folder, str(args.work / "text.txt"), LENGTH * WINDOWS).tokens
        loss = perplexities(trained, stream, [LENGTH])[0].loss
        logits = jax.jit(lambda model, x: model(x))(trained.model, stream[None, :256])[0]
        return harness(CubitLM(trained), args) | {"loss": loss, "logits": logits}


def reference(args):
    import torch
    from lm_eval.models.huggingface import HFLM

    lm = HFLM(args.model, dtype="float32", device="cpu", batch_size=args.batch_size)
    stream = torch.tensor([lm.prefix_token_id, *lm.tok_encode((args.work / "text.txt").read_text(), False)])
    with torch.no_grad():
        logits = lm.model(stream[: LENGTH * WINDOWS].view(WINDOWS, -1)).logits.flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, stream[1 : LENGTH * WINDOWS + 1]).item()
    return harness(lm, args) | {"loss": loss, "logits": logits[:256].numpy()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True)
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--limit", type=int, default=50, help="items of each task")
    parser.add_argument("--batch-size", type=int, default=16, help="the reference's")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        np.savez(args.work / f"{args.side}.npz", **{"ours": ours, "reference": reference}[args.side](args))
        return
    with tempfile.TemporaryDirectory() as name:
        work, results = Path(name), []
        for task, prompt in TASKS.items():
            files = {"data_files": {"test": str(args.data.resolve() / task / "validation.jsonl")}}
            data = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
            keys = {"task": task, "output_type": "multiple_choice"} | data | prompt
            (work / f"{task}.yaml").write_text(json.dumps(keys))
        rows = (args.data / "arc_challenge/validation.jsonl").read_text().splitlines()[:100]
        (work / "text.txt").write_text("\n".join(json.loads(row)["question"] for row in rows))
        for side, python in (("ours", sys.executable), ("reference", args.python)):
            command = [python, __file__, *sys.argv[1:], "--side", side, "--work", name]
            subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"HF_UPDATE_DOWNLOAD_COUNTS": "0"})
            results.append(dict(np.load(work / f"{side}.npz")))
    a, b = results
    print("| | cubit-jax | Reference | Largest difference |\n|---|---|---|---|")
    print(f"| Logits of 256 tokens | | | {np.abs(a['logits'] - b['logits']).max():.1e} |")
    print(
        f"| Loss of {LENGTH * WINDOWS} tokens | {a['loss']:.6f} | {b['loss']:.6f} | {abs(a['loss'] - b['loss']):.1e} |"
    )
    print(f"| {len(a['items'])} log-likelihoods | | | {np.abs(a['items'] / b['items'] - 1).max():.1e} relative |")
    print(f"| Seconds for them | {a['wall']:.1f} | {b['wall']:.1f} | |")
    print(f"| CPU seconds for them | {a['cpu']:.1f} | {b['cpu']:.1f} | |")


if __name__ == "__main__":
    main()
