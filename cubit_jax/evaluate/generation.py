"""Text from prompts, as it is generated."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from cubit_jax.evaluate.perplexity import LONGEST
from cubit_jax.model.decoding import Decoder
from cubit_jax.model.sampling import Sampling, sample
from cubit_jax.run.weights import Trained
from cubit_jax.util.errors import UserError


def generate(
    trained: Trained, prompts: Sequence[str], max_tokens: int = 256, sampling: Sampling | None = None, seed: int = 0
) -> Iterator[list[str]]:
    """The new text of each prompt, a token at a time. A prompt is the start of a document."""
    if isinstance(prompts, str):
        raise TypeError("prompts is a list of strings")
    tokenizer = trained.tokenizer
    if tokenizer.imported:
        tokens = [tokenizer.encode_prompt(prompt) or [tokenizer.eot] for prompt in prompts]
    else:
        tokens = [[tokenizer.eot, *row.tolist()] for row in tokenizer.encode(prompts)]
    return continue_tokens(trained, tokens, max_tokens, sampling or Sampling(), seed)


def sample_tokens(
    trained: Trained, prompts: Sequence[Sequence[int]], max_tokens: int, sampling: Sampling, seed: int
) -> Iterator[np.ndarray]:
    """The next token of every row, at each step."""
    if max(map(len, prompts), default=0) + max_tokens > LONGEST:
        raise UserError(f"a prompt and its continuation may have at most {LONGEST:,} tokens")
    tokenizer, key = trained.tokenizer, jax.random.key(seed)
    decoder = Decoder(trained.model, prompts, tokenizer.eot, room=min(max_tokens, 1024))
    for step in range(max_tokens):
        yield (tokens := np.asarray(sample(decoder.logits, key, step, sampling, tokenizer.vocab_size)))
        decoder.step(tokens)


def continue_tokens(
    trained: Trained, prompts: Sequence[Sequence[int]], max_tokens: int, sampling: Sampling, seed: int
) -> Iterator[list[str]]:
    """A row ends at a special token. A character that spans several tokens waits until it is whole."""
    tokenizer = trained.tokenizer
    anchor = len(tokenizer.decode([tokenizer.eot]))  # Decoders drop the space before a first token.
    waiting: dict[int, list[int]] = {row: [] for row in range(len(prompts))}
    for step, tokens in enumerate(sample_tokens(trained, prompts, max_tokens, sampling, seed)):
        pieces, final = [""] * len(prompts), step + 1 == max_tokens
        for row in list(waiting):
            ended = tokens[row] in tokenizer.special_ids
            held = waiting.pop(row) + ([] if ended else [tokens[row]])
            text = tokenizer.decode([tokenizer.eot, *held])[anchor:]
            if ended or final:
                pieces[row] = text.rstrip("\ufffd")
            else:
                pieces[row], waiting[row] = ("", held) if text.endswith("\ufffd") else (text, [])
        yield pieces
        if not waiting:
            return
