"""Imports and exports against transformers and the harness's own back end, which CUBIT_TORCH_PYTHON has installed."""

import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

from cubit_jax.config.schema import validate
from cubit_jax.convert import exporting
from cubit_jax.convert.importing import import_model
from cubit_jax.data.tokenizer import Tokenizer, load_tokenizer
from cubit_jax.evaluate.generation import sample_tokens
from cubit_jax.model.sampling import Sampling
from cubit_jax.run import checkpoint, weights
from cubit_jax.run.files import resolve
from cubit_jax.run.folder import Run
from tests import vocabularies
from tests.model.test_decoding import build

PYTHON = os.environ.get("CUBIT_TORCH_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="CUBIT_TORCH_PYTHON is not set")]
ASKED = json.loads(Path(__file__).with_name("asked.json").read_text("utf-8"))

TINY = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY |= {"intermediate_size": 48, "max_position_embeddings": 256, "bos_token_id": None, "eos_token_id": None}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}
FAST = {"tokenizer_class": "PreTrainedTokenizerFast"}
LEFT = {"strategy": {"Fixed": 8}, "direction": "Left", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
CUT = {"direction": "Right", "max_length": 5, "strategy": "LongestFirst", "stride": 0}
PIECES, BYTES = vocabularies.sentencepiece(), vocabularies.byte_level()
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
EXTRA = {str(len(BYTES["model"]["vocab"]) + 1): {"content": "<x>", "special": False}}
# config.json, tokenizer.json and tokenizer_config.json.
THEIRS = {
    "llama3": (
        {
            "model_type": "llama",
            "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, **STRETCH},
        },
        PIECES | {"padding": LEFT, "truncation": CUT},
        FAST | NAMED,
    ),
    "linear": (
        {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 2.0}, "tie_word_embeddings": True},
        PIECES | {"post_processor": None, "padding": LEFT},
        FAST | NAMED | {"add_bos_token": True},
    ),
    "mistral": ({"model_type": "mistral", "sliding_window": 9}, PIECES, {"tokenizer_class": "LlamaTokenizer"} | NAMED),
    "llama2": ({"model_type": "llama"}, PIECES, {"tokenizer_class": "LlamaTokenizer"}),
    "qwen2": (
        {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
        BYTES,
        FAST | {"eos_token": "<|endoftext|>"},
    ),
    "qwen3": (
        {"model_type": "qwen3", "head_dim": 16, "rope_parameters": {"rope_type": "yarn", "rope_theta": 500, **STRETCH}},
        BYTES,
        FAST | {"eos_token": "<|endoftext|>", "added_tokens_decoder": EXTRA},
    ),
}
LLAMA = {"mixer": "attention", "norm": "rms", "mlp": "swiglu", "mask_documents": False}
OURS = {
    "cubit": {"kv_heads": 2, "ridge": 0.05},
    "llama": LLAMA | {"kv_heads": 2, "tie_embeddings": True, "rope_scaling": {"type": "yarn", **STRETCH}},
    "hybrid": {
        "mixer": ["deltaformer", "local_linear", "cubit"],
        **{"layers": 4, "window": [None, 9], "qk_norm": True, "qkv_bias": True, "head_size": 6, "lrr": False},
        **{"reference": "key", "tie_embeddings": True, "rope_scaling": {"type": "yarn", **STRETCH}, "ridge": 0.3},
    },
    "plain": {"mixer": "attention", "positions": "none", "vocab_size": 300},
}


def measure(folders):
    env = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    env["HF_MODULES_CACHE"] = str(folders[0].parent / "modules")
    done = subprocess.run(
        [PYTHON, Path(__file__).with_name("reference.py"), *folders], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


def write_run(folder, changes, tokenizer):
    model = build({"vocab_size": tokenizer.vocab_size} | changes)
    config = validate({"data": {"seq_len": 256}}).model_copy(update={"model": model.config})
    Run.create(resolve(folder), config, tokenizer, 1, {"corpus": "corpus"}, {})
    saver = checkpoint.Saver(resolve(folder), keep=1)
    saver.save(3, {"params": model.params()}, {})
    saver.close()


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """NAME is a model of transformers, NAME.json what it measured there, and NAME-run the same model here."""
    work = tmp_path_factory.mktemp("transformers")
    for name, (config, definition, settings) in THEIRS.items():
        vocabularies.save(definition, work / name)
        size = Tokenizer(definition).vocab_size + ("added_tokens_decoder" in settings)
        (work / name / "config.json").write_text(json.dumps(TINY | config | {"vocab_size": size}))
        (work / name / "tokenizer_config.json").write_text(json.dumps(settings))
    for name, changes in OURS.items():
        (run := work / f"{name}-run").mkdir()
        write_run(run, changes, Tokenizer(PIECES) if name == "llama" else load_tokenizer("bytes"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(exporting, "SHARD_BYTES", 50_000 if name == "hybrid" else 10**9)
            exporting.export(str(run), str(work / name))
    exporting.export(str(work / "cubit-run"), str(work / "half"), dtype="bfloat16")
    measure([work / name for name in (*THEIRS, *OURS, "half")])
    for name in THEIRS:
        import_model(str(work / name), str(work / f"{name}-run"))
    return work


def both(work, name):
    return weights.load(work / f"{name}-run", mesh=weights.one_device()), json.loads(
        (work / f"{name}.json").read_text()
    )


@pytest.mark.parametrize("name", [*THEIRS, *OURS])
def test_ids_logits_loss_and_gradient_agree(work, name):
    trained, theirs = both(work, name)
    assert trained.tokenizer.encode_prompt(ASKED["long"]) == theirs["ids"] and trained.tokenizer.eot == theirs["prefix"]
    ids = np.array([theirs["ids"]])

    def loss(model):
        logits = model(ids, model.segments(ids, trained.tokenizer.eot))[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits[:-1], ids[0, 1:]).mean(), logits

    (value, logits), gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(
        trained.model.changed(implementation="dense")
    )
    np.testing.assert_allclose(logits, theirs["logits"], atol=1e-4, rtol=0)
    assert (value, optax.tree.norm(gradients)) == pytest.approx((theirs["loss"], theirs["gradient"]), rel=1e-4)
    assert theirs["padding_error"] < 1e-4 and theirs["beams_agree"]


@pytest.mark.parametrize("name", ["llama2", "llama3", "linear", "qwen3", "cubit", "llama", "hybrid"])
def test_greedy_text_and_the_harness_s_answers_agree(work, name):
    pytest.importorskip("lm_eval")
    from cubit_jax.evaluate.harness import CubitLM

    trained, theirs = both(work, name)
    prompts = list(map(trained.tokenizer.encode_prompt, ASKED["prompts"]))
    for ours, wanted in zip(
        np.transpose(list(sample_tokens(trained, prompts, 12, Sampling(0), 0))), theirs["greedy"], strict=True
    ):
        length = [*wanted, trained.tokenizer.end_id].index(trained.tokenizer.end_id)
        assert ours[:length].tolist() == wanted[:length]
    lm = CubitLM(trained, ASKED["max_length"])
    got = {
        kind: getattr(lm, kind)([SimpleNamespace(args=x) for x in asked]) for kind, asked in ASKED["requests"].items()
    }
    np.testing.assert_allclose(got["loglikelihood"], theirs["loglikelihood"], rtol=1e-4)
    assert got["loglikelihood_rolling"] == pytest.approx(theirs["loglikelihood_rolling"], rel=1e-4)
    assert got["generate_until"] == theirs["generate_until"]


def test_only_what_llama_cannot_express_comes_with_code(work):
    classes = {name: json.loads((work / f"{name}.json").read_text())["class"] for name in OURS}
    assert classes == dict.fromkeys(OURS, "CubitForCausalLM") | {"llama": "LlamaForCausalLM"}
    assert not list((work / "llama").glob("*.py")) and len(list((work / "hybrid").glob("*.safetensors"))) > 2


def test_bfloat16_weights_load_as_such(work):
    half, whole = (json.loads((work / f"{name}.json").read_text()) for name in ("half", "cubit"))
    assert half["dtype"] == "torch.bfloat16" and half["loss"] == pytest.approx(whole["loss"], abs=0.02)
