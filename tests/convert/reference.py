"""Runs in an environment that has PyTorch, transformers and the harness, and neither JAX nor this package.

    python reference.py FOLDER ...

It measures the model in each FOLDER into FOLDER.json. A folder without weights gets random ones first.
"""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

ASKED = json.loads(Path(__file__).with_name("asked.json").read_text("utf-8"))


def fill(folder):
    torch.manual_seed(0)
    given = (folder / "config.json").read_bytes()
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    for name, weight in model.named_parameters():
        weight.data.normal_("norm" in name, 0.3)
    model.save_pretrained(folder)
    (folder / "config.json").write_bytes(given)


def measure(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    model, loading = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, output_loading_info=True)
    assert not any(loading.values()), loading
    ids = tokenizer(ASKED["long"], return_tensors="pt").input_ids
    output = model(ids, labels=ids)
    output.loss.backward()
    found = {
        "class": type(model).__name__,
        "dtype": str(model.dtype),
        "ids": ids[0].tolist(),
        "loss": output.loss.item(),
    }
    found["logits"] = output.logits[0].tolist()
    found["gradient"] = torch.cat([weight.grad.flatten() for weight in model.parameters()]).double().norm().item()
    lm = HFLM(model, tokenizer=tokenizer, max_length=ASKED["max_length"], batch_size=2)
    found["prefix"] = lm.prefix_token_id
    for kind, requests in ASKED["requests"].items():
        found[kind] = getattr(lm, kind)([Instance(kind, {}, tuple(x), 0) for x in requests], disable_tqdm=True)
    tokenizer.padding_side = "left"
    batch = tokenizer(ASKED["prompts"], return_tensors="pt", padding=True, return_token_type_ids=False)
    found["greedy"] = model.generate(**batch, max_new_tokens=12)[:, batch.input_ids.shape[1] :].tolist()
    beams = [model.generate(**batch, max_new_tokens=4, num_beams=2, use_cache=x).tolist() for x in (True, False)]
    found["beams_agree"] = beams[0] == beams[1]
    tokenizer.padding_side = "right"
    padded = tokenizer(
        [ASKED["prompts"][0], ASKED["long"]], return_tensors="pt", padding=True, return_token_type_ids=False
    )
    alone = model(tokenizer(ASKED["prompts"][0], return_tensors="pt").input_ids).logits[0]
    found["padding_error"] = (model(**padded).logits[0, : len(alone)] - alone).abs().max().item()
    return found


if __name__ == "__main__":
    assert not find_spec("jax") and not find_spec("cubit_jax")
    for folder in map(Path, sys.argv[1:]):
        if not any(folder.glob("*.safetensors")):
            fill(folder)
        folder.with_suffix(".json").write_text(json.dumps(measure(folder)))
