import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from cubit_jax.model import LanguageModel, ModelConfig, decoding
from cubit_jax.model.decoding import Decoder
from cubit_jax.model.prefixes import Trees, score_trees
from cubit_jax.model.sampling import Sampling, sample
from cubit_jax.util.errors import UserError
from tests.model import plugged  # noqa: F401

TINY = ModelConfig(layers=2, width=32, heads=4, vocab_size=50, implementation="dense")
MIXERS = [
    {"kv_heads": 2, "ridge": 0.05},
    {"mixer": "attention", "kv_heads": 2, "mask_documents": False, "norm": "rms", "tie_embeddings": True},
    {"mixer": ("deltaformer", "local_linear"), "layers": 3, "window": (5, 12), "qk_norm": True, "head_size": 6},
    {"mixer": "everything", "kv_heads": 2, "window": (None, 7)},
]
TEXT = np.random.default_rng(0).integers(1, 50, (3, 170))
TEXT[0, 9] = TEXT[1, 11] = 0  # A document starts inside one prompt, and inside another's continuation.


def build(changes, dtype="float32"):
    """Weights large enough that every token's mixing shows in the logits."""
    model, rng = LanguageModel.abstract(replace(TINY, **changes), dtype), np.random.default_rng(1)

    def fill(path, x):
        name = jax.tree_util.keystr(path)
        mean = 1 if "'scale'" in name else np.log(model.config.ridge) if "ridge" in name else 0
        return jax.device_put(rng.normal(mean, 0.12, x.shape).astype(np.float32))

    return model.with_params(jax.tree.map_with_path(fill, model.params()))


@jax.jit
def forward(model, tokens):
    return model(tokens, model.segments(tokens, 0))


def decode(model, steps, lengths=(30, 1, 17)):
    """The cached logits and the full pass's."""
    rows, lengths = np.arange(3), np.array(lengths)
    decoder = Decoder(model, [TEXT[i, :n] for i, n in enumerate(lengths)], eot=0, room=1)
    got = [decoder.logits] + [decoder.step(TEXT[rows, lengths + i]) for i in range(steps)]
    return np.array(got), np.asarray(forward(model, TEXT))[rows, lengths - 1 + np.arange(steps + 1)[:, None]]


@pytest.mark.parametrize("changes", [*MIXERS[:3], pytest.param(MIXERS[3], marks=pytest.mark.slow)])
def test_cached_logits_equal_the_full_pass(changes):
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(*decode(build(changes), 20), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "dtype", "error"),
    [
        (MIXERS[0], "bfloat16", 0.05),
        (MIXERS[2], "float32", 1e-4),
        ({"lrr": False, "reference": "key"}, "float32", 1e-4),
    ],
)
def test_cached_logits_equal_the_fast_back_end(changes, dtype, error):
    with jax.default_matmul_precision("highest"):
        got, wanted = decode(build(changes | {"implementation": "auto"}, dtype), 135)  # Outgrows the cache.
    assert np.linalg.norm(got - wanted) < error * np.linalg.norm(wanted)


def test_a_mixer_that_goes_around_its_context_is_not_decoded():
    with pytest.raises(UserError, match=r"cannot be decoded.*context\.shift"):
        Decoder(build({"mixer": "padded"}), [[1, 2]])


def test_a_step_never_copies_the_cache():
    decoder = Decoder(build({"layers": 1}), [TEXT[0, :30]], room=2048)
    (cache,) = decoder._caches
    before = [x.unsafe_buffer_pointer() for x in cache.slots]
    arguments = decoder._structure, decoder._weights, [cache], np.ones(1, np.int32), 32, decoder._first, decoder._start
    read = decoding._step.lower(*arguments).compile()
    write = decoding._write.lower([cache], read.out_info[1], 32).compile()
    shape = ",".join(map(str, cache.slots[0].shape[1:]))
    assert all(shape in x.as_text() and not re.search(rf"{shape}\]\S* copy\(", x.as_text()) for x in (read, write))
    decoder.step([1])
    assert [x.unsafe_buffer_pointer() for x in decoder._caches[0].slots] == before and len(before) == 3


@pytest.mark.parametrize("changes", MIXERS)
def test_a_shared_prefix_scores_as_whole_sequences_do(changes):
    model, text = build(changes), TEXT[[2, 2, 2]]
    text[1, 4:] = TEXT[0, 4:]
    text[1, 5] = 0
    nodes = np.array([[*text[0, :7], *text[1, 4:7]], [*range(7), 4, 5, 6], [0] * 7 + [1] * 3])
    paths = np.array([range(7), [0, 1, 2, 3, 7, 8, 9]])
    with jax.default_matmul_precision("highest"):
        wanted = jax.nn.log_softmax(np.asarray(forward(model, text))[:2, :7]).reshape(14, -1)
        targets = np.where(np.arange(14) % 2, np.argmax(wanted, 1), np.argmin(wanted, 1))
        values, greedy = jax.jit(score_trees)(
            model, Trees(*(x[None] for x in (*nodes, paths, paths.ravel(), targets))), 0
        )
    np.testing.assert_allclose(values[0], np.asarray(wanted)[np.arange(14), targets], atol=1e-4)
    assert greedy[0].tolist() == [False, True] * 7


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), [1, 5, 3, 1]),
        (Sampling(temperature=0), [0, 1, 0, 0]),
        (Sampling(temperature=0.5, top_k=99), [1, 25, 9, 1]),
        (Sampling(top_p=0.6), [0, 5, 3, 0]),
        (Sampling(top_k=2, top_p=0.6), [0, 1, 0, 0]),
    ],
)
def test_samples_follow_the_cut_distribution(sampling, weights):
    logits = np.log(np.tile([0.1, 0.5, 0.3, 0.1, 9], (4000, 1)))  # The last id is beyond the vocabulary.
    shares = np.bincount(sample(logits, jax.random.key(0), 0, sampling, 4), minlength=4) / 4000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.025)
    assert ((shares > 0) == np.greater(weights, 0)).all()


@pytest.mark.parametrize("bad", [{"temperature": -1}, {"temperature": np.nan}, {"top_k": 0}, {"top_p": 0}])
def test_impossible_sampling_is_refused(bad):
    with pytest.raises(ValueError, match="must be"):
        Sampling(**bad)
