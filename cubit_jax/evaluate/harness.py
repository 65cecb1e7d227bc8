"""A trained model, as lm-evaluation-harness sees one."""

from collections import defaultdict
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from cubit_jax.data.tokenizer import END_TOKENS
from cubit_jax.evaluate.generation import sample_tokens
from cubit_jax.evaluate.likelihood import log_likelihoods
from cubit_jax.model.sampling import Sampling
from cubit_jax.ops.partition import on_cpu
from cubit_jax.run.weights import Trained
from cubit_jax.util.progress import progress


class CubitLM(TemplateLM):
    """The model reads at most `max_length` tokens at once, by default its training length."""

    def __init__(self, trained: Trained, max_length: int | None = None) -> None:
        super().__init__()
        self.trained, self.max_length = trained, max_length or trained.config.data.seq_len

    @property
    def eot_token_id(self) -> int:
        return self.trained.tokenizer.eot

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        framed = add_special_tokens
        if framed is None:
            framed = not string.startswith(self.trained.tokenizer.start)
        return self.trained.tokenizer.encode_prompt(string, framed)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return log_likelihoods(self.trained, [request[1:] for request in requests], self.max_length)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        texts = [((), self.tok_encode(request.args[0])) for request in requests]
        return [value for value, _ in log_likelihoods(self.trained, texts, self.max_length)]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        groups = defaultdict(list)
        for i, request in enumerate(requests):
            options: Any = normalize_gen_kwargs(request.args[1])
            temperature = options.get("temperature", 1.0) if options["do_sample"] else 0.0
            sampling = Sampling(temperature, max(options.get("top_k") or 0, 0) or None, options.get("top_p") or 1.0)
            stops, count = tuple(filter(None, options["until"])), options["max_gen_toks"]
            room = self.max_length - count if count < self.max_length else self.max_length
            groups[stops, count, sampling].append((self.tok_encode(request.args[0])[-room:] or [self.eot_token_id], i))
        texts, size, done = [""] * len(requests), 8 if on_cpu() else 32, 0
        with progress("generating", len(requests)) as update:
            for (stops, count, sampling), group in groups.items():
                group.sort(key=lambda pair: -len(pair[0]))
                for first in range(0, len(group), size):
                    prompts, rows = zip(*group[first : first + size], strict=True)
                    for row, text in zip(rows, self._answers(prompts, stops, count, sampling, done), strict=True):
                        texts[row] = postprocess_generated_text(text, list(stops), None)
                    update(done := done + len(rows))
        return texts

    def _answers(self, prompts: Any, stops: Any, count: int, sampling: Sampling, seed: int) -> list[str]:
        """As in the harness's own back end, new tokens are decoded without their prompt or any special token."""
        tokenizer, texts = self.trained.tokenizer, [""] * len(prompts)
        ends = {index for index in tokenizer.special_ids if tokenizer.decode([index]) in (tokenizer.end, *END_TOKENS)}
        going: dict[int, list[int]] = {row: [] for row in range(len(prompts))}
        for tokens in sample_tokens(self.trained, prompts, count, sampling, seed):
            for row in list(going):
                if tokens[row] not in tokenizer.special_ids:
                    going[row].append(tokens[row])
                    texts[row] = tokenizer.decode(going[row])
                if tokens[row] in ends or any(stop in texts[row] for stop in stops):
                    del going[row]
            if not going:
                break
        return texts
