from types import SimpleNamespace

import numpy as np
import pytest

from cubit_jax.data.tokenizer import Tokenizer
from cubit_jax.evaluate import generation
from cubit_jax.model.sampling import Sampling
from tests.vocabularies import unigram


def test_greedy_text_is_that_of_the_full_pass(cubit, random_run, trained, log_probabilities):
    prompts, wanted = ["Kernel ridge é", ""], []
    for prompt in prompts:
        tokens = [256, *prompt.encode()]
        for _ in range(12):
            tokens.append(int(log_probabilities(tokens)[-1].argmax()))
        wanted.append({"prompt": prompt, "continuation": bytes(tokens[-12:]).decode()})
    words = "generate", random_run, "--prompt", prompts[0], "--prompt", "", "--max-tokens", 12, "--temperature", 0
    assert cubit(*words, "--json") == wanted
    assert cubit(*words) == "\n\n---\n\n".join(row["prompt"] + row["continuation"] for row in wanted) + "\n"


def test_a_seed_fixes_the_text_and_rows_differ(trained):
    first, again, other = (list(generation.generate(trained, ["a", "a"], 12, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert any(a != b for a, b in first)


@pytest.fixture
def scripted(monkeypatch):
    """The pieces of text for a model that says `tokens`."""

    def run(trained, tokens):
        logits = iter(np.eye(trained.tokenizer.vocab_size, dtype=np.float32)[[*tokens, 0], None])
        decoder = SimpleNamespace(logits=next(logits), step=lambda _: setattr(decoder, "logits", next(logits)))
        monkeypatch.setattr(generation, "Decoder", lambda *_, **__: decoder)
        return [piece for (piece,) in generation.generate(trained, ["a"], len(tokens), Sampling(0))]

    return run


def test_characters_stream_whole_until_the_document_ends(trained, scripted):
    assert scripted(trained, [*"aé核".encode(), 256, 65]) == ["a", "", "é", "", "", "核", ""]
    assert scripted(trained, "a核".encode()[:3]) == ["a", "", ""]


def test_streaming_keeps_the_spaces_of_sentencepiece(trained, scripted):
    tokenizer = Tokenizer(unigram(["</s>", "▁a", "▁b", "c"]))
    assert scripted(trained._replace(tokenizer=tokenizer), [2, 3, 1]) == [" b", "c", " a"]


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--top-p", 2], "top-p"), (["--seed", -1], "--seed"), (["--prompt", "\udcff"], "UTF-8")],
)
def test_mistakes_are_named(cubit, random_run, words, message):
    assert message in cubit("generate", random_run, *words, fails=True)
