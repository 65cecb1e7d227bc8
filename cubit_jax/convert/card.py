"""The model card of an export. It names no path, and quotes no data."""

import json
import re
from collections.abc import Iterator

from etils import epath

from cubit_jax.convert.configs import is_llama
from cubit_jax.run import results
from cubit_jax.run.files import is_run
from cubit_jax.run.folder import Run
from cubit_jax.run.metrics import read_metrics
from cubit_jax.run.weights import Trained

_PAGE = """\
---
library_name: transformers
pipeline_tag: text-generation
tags: [cubit-jax]
---

# A language model of {size:,} parameters

{training} Its weights are in {dtype}.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(FOLDER{trust})
model = AutoModelForCausalLM.from_pretrained(FOLDER{trust})
print(tokenizer.decode(model.generate(**tokenizer("Once", return_tensors="pt"), max_new_tokens=50)[0]))
```

{form}{start}

## Architecture

| Setting | Value |
|---|---|
{settings}
"""
_OWN_CODE = "The architecture is in `modeling_cubit.py`, which needs only PyTorch and transformers 5."
_LLAMA = "The architecture is Llama's."
_UNMASKED = " It was trained to see one document at a time, which Llama does not enforce, so give it one at a time."
_UNSTARTED = " To make a prompt the start of a document, put `tokenizer.bos_token` before it."
_SHOWN = "mixer", "window", "layers", "width", "heads", "key_heads", "mlp", "norm", "positions", "vocab_size"


def card(source: epath.Path, trained: Trained, dtype: str) -> str:
    model, llama = trained.config.model, is_llama(trained.config.model)
    settings = {key.replace("key_", "kv_"): getattr(model, key) for key in _SHOWN} | {
        "length": trained.config.data.seq_len
    }
    page = _PAGE.format(
        size=trained.model.parameter_count(),
        training=_training(source, trained),
        dtype=dtype,
        trust="" if llama else ", trust_remote_code=True",
        form=_LLAMA + _UNMASKED * model.mask_documents if llama else _OWN_CODE,
        start="" if trained.tokenizer.imported or trained.tokenizer.encode_prompt("") else _UNSTARTED,
        settings="\n".join(f"| `{key}` | {_plain(json.dumps(x))} |" for key, x in settings.items() if x is not None),
    )
    rows = [f"| {what} | {value:.4f} |\n" for what, value in _measured(source, trained) if value is not None]
    return page + ("\n## Measured results\n\n| Measure | Value |\n|---|--:|\n" + "".join(rows) if rows else "")


def _training(source: epath.Path, trained: Trained) -> str:
    if not is_run(source):
        return f"It was trained with cubit-jax for {trained.step:,} steps."
    if Run.open(source).facts["corpus"] is None:
        return "It was converted with cubit-jax from another model, and not trained further."
    data, start = trained.config.data, ", from another model's weights" if trained.config.train.init_from else ""
    return f"It was trained with cubit-jax on {trained.step * data.batch_size * data.seq_len:,} tokens{start}."


def _measured(source: epath.Path, trained: Trained) -> Iterator[tuple[str, float | None]]:
    """Only what was measured on these very weights, as they are."""
    if not is_run(source):
        return
    for line in read_metrics(source):
        if line["step"] == trained.step and "validation_loss" in line:
            yield "Validation loss, in nats a token", line["validation_loss"]
    for kind, content in results.kept(source):
        if (
            content["step"] != trained.step
            or content.get("weights") not in (None, trained.weights)
            or "applied" in content
        ):
            continue
        for row in content["results"]:
            if kind == "tasks":
                yield f"{_plain(row['task'])} {_plain(row['metric'])}, on {row['items']:,} items", row["value"]
            elif kind == "perplexity":
                text = "validation text" if content["data"] == "validation" else f"the text {content['stream'][:8]}"
                last = f", the last {content['last']:,} of each span" if content["last"] else ""
                yield (
                    f"Perplexity at length {row['length']:,}, on {row['tokens']:,} tokens of {text}{last}",
                    row["perplexity"],
                )


def _plain(text: str) -> str:
    """With nothing that Markdown or HTML would act on."""
    return re.sub(r"[^\w,. -]", "", text)
