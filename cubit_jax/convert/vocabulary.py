"""A tokenizer as transformers 5 builds it from a model's files, and the files from which it builds ours."""

from collections.abc import Callable
from typing import Any

from cubit_jax.data.tokenizer import Tokenizer, listed_ids, special_token

_LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_QWEN_TOKENS = {"eos_token": "<|endoftext|>"}
_QWEN_WORD = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_STEPS = [
    {"type": "Split", "pattern": {"Regex": _QWEN_WORD}, "behavior": "Isolated", "invert": False},
    {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False},
]
_QWEN_WORDS = {"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": _QWEN_STEPS}}
# A class of transformers overrides parts of tokenizer.json. These model types ignore the class that the files name.
_FORCED_CLASSES = {"qwen2": "Qwen2Tokenizer", "mistral": "TokenizersBackend"}


def ours(read: Callable[[str], dict[str, Any]], model_type: str) -> Tokenizer:
    """`read` gives a JSON file's content, which is empty if there is no such file.

    A document starts with the token that the tokenizer puts before a text, or else with its start token, or else with
    its end token. As in transformers, tokenizer.json alone says what is put there, and `add_bos_token` does not.
    """
    if not (definition := read("tokenizer.json")):
        raise ValueError("it has no tokenizer.json")
    settings = read("tokenizer_config.json")
    if settings.get("split_special_tokens"):
        raise ValueError("unsupported in tokenizer_config.json: split_special_tokens")
    added = {token["content"]: token for token in definition.get("added_tokens", [])}
    if "added_tokens_decoder" in settings:
        for index, token in settings["added_tokens_decoder"].items():
            added[token["content"]] = special_token(token["content"], int(index)) | token
    else:
        settings |= read("special_tokens_map.json")
        older = read("added_tokens.json").items()
        added = {x: special_token(x, index) | {"special": False, "normalized": True} for x, index in older} | added
    kind = _FORCED_CLASSES.get(model_type) or str(settings.get("tokenizer_class"))
    if kind.startswith("LlamaTokenizer") and definition["model"].get("byte_fallback"):
        definition, settings = definition | _llama_spaces(settings), _LLAMA_TOKENS | settings
    elif kind.startswith("Qwen2Tokenizer"):
        definition, settings = definition | _QWEN_WORDS, _QWEN_TOKENS | settings
    ids = listed_ids(definition | {"added_tokens": list(added.values())})
    named = {key: _content(token) for key, token in settings.items() if key.endswith("_token")}
    named = {key: token for key, token in named.items() if token in ids}
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    for token in (*named.values(), *map(_content, extra.values() if isinstance(extra, dict) else extra)):
        if token in ids:
            added[token] = added.get(token, special_token(token, ids[token])) | {"special": True}
    definition |= {"added_tokens": list(added.values())}
    plain = Tokenizer(definition, named.get("eos_token") or named.get("bos_token"))
    start = plain.opening or named.get("bos_token") or plain.end
    return Tokenizer(definition, plain.end if plain.end in ids else start, start)


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _llama_spaces(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers replaces how a SentencePiece-style file marks the start of a text."""
    scheme = "never" if settings.get("add_prefix_space") is False else "always" if settings.get("legacy") else "first"
    marks = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return {"normalizer": None, "pre_tokenizer": marks}


def theirs(tokenizer: Tokenizer) -> dict[str, dict[str, Any]]:
    """By file name. With them, transformers gives the ids of `Tokenizer.encode_prompt`."""
    definition, start = tokenizer.definition, tokenizer.start
    if not tokenizer.imported:
        single = [{"SpecialToken": {"id": start, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        pair = [*single, single[0], {"Sequence": {"id": "B", "type_id": 0}}]
        tokens = {start: {"id": start, "ids": [tokenizer.eot], "tokens": [start]}}
        template = {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens}
        definition = definition | {"post_processor": template if tokenizer.encode_prompt("") else None}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": start,
        "eos_token": tokenizer.end,
        "pad_token": tokenizer.end,
        "padding_side": "left",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    return {"tokenizer.json": definition, "tokenizer_config.json": settings}
