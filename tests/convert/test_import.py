import json
from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import cubit_jax
from cubit_jax.config.data import DataConfig
from cubit_jax.data.corpus import open_corpus
from cubit_jax.data.tokenizer import byte_definition, load_tokenizer
from cubit_jax.evaluate.perplexity import read_stream
from tests.vocabularies import save, special, template

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 24,
    "vocab_size": 260,
    "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50},
}
LAYER = {
    **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (16,)),
    **{f"self_attn.{name}_proj": (8 if name in "kv" else 16, 16) for name in "qkvo"},
    **{"mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16), "mlp.down_proj": (16, 24)},
}
SHAPES = {"model.embed_tokens": (260, 16), "lm_head": (260, 16), "model.norm": (16,)}
SHAPES |= {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in LAYER.items()}
RNG = np.random.default_rng(0)
TENSORS = {f"{name}.weight": RNG.normal(0, 0.5, shape).astype(jnp.bfloat16) for name, shape in SHAPES.items()}


def llama(folder, config=None, tensors=None):
    load_tokenizer("bytes").save(folder)
    (folder / "config.json").write_text(json.dumps(CONFIG | (config or {})))
    save_file({k: x for k, x in (TENSORS | (tensors or {})).items() if x is not None}, folder / "model.safetensors")
    return folder


def llama_logits(tokens):
    def weight(name):
        return TENSORS[f"{name}.weight"].astype(float)

    def norm(x, name):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 0.01) * weight(name)

    def rotate(x):
        x = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * np.arange(len(x))[:, None, None] / [1, 50**0.5])
        return np.concatenate([x.real, x.imag], -1)

    x = weight("model.embed_tokens")[tokens]
    for layer in ("model.layers.0", "model.layers.1"):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = ((h @ weight(f"{layer}.self_attn.{n}_proj").T).reshape(len(x), -1, 4) for n in "qkv")
        p = np.tril(np.exp(np.einsum("ihd,jhd->hij", rotate(q), rotate(k).repeat(2, 1)) / 2))
        z = np.einsum("hij,jhd->ihd", p / p.sum(2, keepdims=True), v.repeat(2, 1))
        x = x + z.reshape(-1, 16) @ weight(f"{layer}.self_attn.o_proj").T
        gate, up = (
            norm(x, f"{layer}.post_attention_layernorm") @ weight(f"{layer}.mlp.{n}_proj").T for n in ("gate", "up")
        )
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weight(f"{layer}.mlp.down_proj").T
    return norm(x, "model.norm") @ weight("lm_head").T


def logits(trained, tokens):
    model = type(trained.model).abstract(trained.config.model).with_params(trained.model.params())  # In float32.
    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(lambda model, x: model(x, model.segments(x, trained.tokenizer.eot)))(model, tokens))


def test_a_sharded_llama_keeps_its_logits_and_its_start_token(cubit, tmp_path):
    source = llama(tmp_path / "llama")
    (source / "model.safetensors").unlink()
    files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(TENSORS)}
    for file in set(files.values()):
        save_file({name: x for name, x in TENSORS.items() if files[name] == file}, source / file)
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    added = [special("<|endoftext|>", 256), special("<s>", 257)]
    save(byte_definition() | {"added_tokens": added, "post_processor": template(("<s>", 257))}, source)
    cubit("import", source, "--run-dir", tmp_path / "run")
    trained, tokens = cubit_jax.load(tmp_path / "run"), np.array([257, 5, 80, 257, 3, 200, 9])
    assert (trained.config.model.mixer, trained.tokenizer.eot) == ("attention", 257)
    np.testing.assert_allclose(logits(trained, tokens[None])[0], llama_logits(tokens), atol=1e-4)
    for taken in (tmp_path / "run", source):
        assert "another --run-dir" in cubit("import", source, "--run-dir", taken, fails=True)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "gemma"}, {}, "gemma"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 8}}, {}, "rope_scaling"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 8, "mscale": 0.7}}, {}, "mscale"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, {}, "layer_types"),
        ({"model_type": "cubit", "format_version": 2}, {}, "upgrade"),
        ({"rope_parameters": {"rope_type": "yarn"}}, {}, "yarn"),
        ({"attention_bias": True, "mlp_bias": True}, {}, "attention_bias = True; mlp_bias"),
        ({"sliding_window": 64}, {}, "sliding_window"),
        ({"hidden_act": "gelu"}, {}, "hidden_act"),
        ({"head_dim": 8}, {}, "k_proj"),
        ({"quantization_config": {"bits": 4}}, {}, "quantization_config"),
        ({"hidden_size": "16"}, {}, "hidden_size"),
        ({"vocab_size": 100}, {}, "tokenizer has 257"),
        ({"tie_word_embeddings": True}, {}, "lm_head.weight differs"),
        ({}, {"model.layers.0.self_attn.q_norm.weight": np.ones(4, np.float32)}, "q_norm"),
        ({}, {"model.norm.weight": None}, "model.norm.weight is missing"),
        ({}, {"model.norm.weight": np.ones(16, np.int8)}, "int8"),
        ({"intermediate_size": 32}, {}, "down_proj"),
    ],
)
def test_what_would_be_wrong_is_refused_by_name(cubit, tmp_path, config, tensors, message):
    source = llama(tmp_path / "llama", config, tensors)
    assert message in cubit("import", source, "--run-dir", tmp_path / "run", fails=True)
    assert not (tmp_path / "run").exists()


def test_unreadable_files_are_refused(cubit, tmp_path):
    source = llama(tmp_path / "llama")
    words, file = ("import", source, "--run-dir", tmp_path / "run"), source / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    assert "damaged" in cubit(*words, fails=True)
    file.rename(source / "pytorch_model.bin")
    assert "Pickled" in cubit(*words, fails=True)
    (source / "config.json").write_text("[1]")
    assert "config.json is not a JSON object" in cubit(*words, fails=True)
    assert "neither a folder nor a hub name" in cubit("import", tmp_path / "absent", *words[2:], fails=True)


def test_tied_weights_may_be_stored_only_as_the_head(cubit, tmp_path):
    source = llama(tmp_path / "llama", {"tie_word_embeddings": True}, {"model.embed_tokens.weight": None})
    cubit("import", source, "--run-dir", tmp_path / "run")
    np.testing.assert_array_equal(cubit_jax.load(tmp_path / "run").model.table, TENSORS["lm_head.weight"].astype("f"))


@pytest.mark.parametrize("stream", [False, True])
def test_each_document_ends_with_the_end_token_if_another_starts_it(cubit, tmp_path, stream):
    source, run = llama(tmp_path / "llama"), tmp_path / "run"
    save(byte_definition() | {"added_tokens": [special("<s>", 256), special("</s>", 257)]}, source)
    (source / "special_tokens_map.json").write_text(json.dumps({"bos_token": {"content": "<s>"}, "eos_token": "</s>"}))
    cubit("import", source, "--run-dir", run)
    (text := tmp_path / "text.jsonl").write_text("".join(f'{{"text": "a</s>{i:03}"}}\n' for i in range(300)))
    keys = {"path": str(text), "tokenizer": str(run), "seq_len": 39, "batch_size": 1, "stream": stream}
    corpus = open_corpus(DataConfig(**keys))
    with closing(corpus.batches(0, 0, [0])) as batches:
        for tokens in next(batches).tokens[0], corpus.validation()["validation"]:
            starts, ends = (np.flatnonzero(tokens[:-1] == 257), np.flatnonzero(tokens[1:] == 256))
            assert starts.tolist() == ends.tolist() and set(np.diff(ends)) == {10}
    scored = read_stream(cubit_jax.load(run), run, str(text), None).tokens
    assert scored[:11].tolist() == [256, *b"a</s>000", 257, 256] and len(scored) == 300 * 10 - 1
