"""Merges presets, YAML files and `key=value` overrides into one plain mapping."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from cubit_jax.util.errors import UserError
from cubit_jax.util.paths import shipped

LARGEST = 1 << 20  # Characters in a config, with its aliases written out.
# What a preset of each kind decides, even where it is content with the default.
_DECIDES = {
    "size": ("model.layers", "model.width", "model.heads", "optimizer.learning_rate"),
    "corpus": ("data.path", "data.text_field", "data.filter", "data.validation_path"),
    "mixer": ("model.mixer", "model.reference"),
}
_KINDS = {"corpora": "corpus", "mixers": "mixer"}  # By a preset's folder. The rest are sizes.
_RIVALS = {"train.steps": "train.tokens", "train.tokens": "train.steps"}  # The later one sets the length.


class Layer(NamedTuple):
    """Dotted keys from one file, or from one preset with its bases."""

    keys: dict[str, Any]
    preset: str | None = None
    kind: str | None = None  # A key of `_DECIDES`.


class _Loader(yaml.SafeLoader):
    """Reads 6e-4 as a number, which YAML 1.1 does not, and 1e4 as a whole one. It refuses a key given twice."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node

    def construct_number(self, node: yaml.ScalarNode) -> float:
        number = self.construct_yaml_float(node)
        whole = "e" in node.value.lower() and abs(number) < 2**53 and number.is_integer()
        return int(number) if whole else number

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > 10_000:
            raise yaml.YAMLError("a mapping has over 10,000 keys")


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)


def parse_yaml(text: str | bytes, origin: object) -> Any:
    """Plain JSON-like data."""
    try:
        size, parts = len(text), []
        if size <= LARGEST:
            size = 0
            for part in json.JSONEncoder(default=str).iterencode(yaml.load(text, _Loader)):
                parts.append(part)
                if (size := size + len(part)) > LARGEST:
                    break
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        pasted = "\xa0" in (text if isinstance(text, str) else text.decode(errors="replace"))
        hint = "\nIt has non-breaking spaces, as text from a web page can. Retype them as plain ones." * pasted
        raise UserError(f"{origin} is not valid YAML: {error}{hint}") from None
    if size > LARGEST:
        raise UserError(f"{origin} is too large for a config: the limit is {LARGEST:,} characters")
    return json.loads("".join(parts))


def read_yaml(path: Any) -> Any:
    """`path` is a pathlib or an etils path."""
    with path.open("rb") as file:
        return parse_yaml(file.read(LARGEST + 1), path)


def dotted(sections: Mapping[str, Any]) -> dict[str, Any]:
    """Every value, under its `section.key`."""
    return {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}


def as_overrides(keys: Mapping[str, Any]) -> list[str]:
    """Dotted keys as the words of a command line, which read back as the same values."""
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()]


def nearest(word: str, choices: Iterable[str]) -> str:
    """A hint for a misspelt `word`."""
    choices = sorted(choices)
    close = get_close_matches(word, choices, n=1)
    return f"did you mean {close[0]}?" if close else f"the choices are {', '.join(choices)}"


def presets(folders: Sequence[str] = (".", *_KINDS)) -> dict[str, Path]:
    """The shipped files in these folders of configs/, by name."""
    return {path.stem: path for folder in folders for path in (shipped("configs") / folder).glob("*.yaml")}


def read_layers(name: str, folder: Path = Path(), within: tuple[Path, ...] = ()) -> list[Layer]:
    """`name` is presets, and files in `folder`, joined by `+`."""
    layers = []
    for part in [name] if (folder / name).is_file() else name.split("+"):
        preset = None if (folder / part).is_file() else part.lower()
        if not (path := presets().get(preset) if preset else folder / part):
            raise UserError(f"{part} is neither a file nor a preset; {nearest(part, presets())}")
        if path.resolve() in within:
            raise UserError(f"{path} is its own base")
        if not isinstance(own := read_yaml(path) or {}, dict):
            raise UserError(f"{path} must be a mapping of sections, such as model: and data:")
        bases = read_layers(str(own.pop("base")), path.parent, (*within, path.resolve())) if "base" in own else []
        keys = _file_keys(path, own)
        if preset in (None, "default"):
            layers += [*bases, Layer(keys)]
        else:
            layers.append(Layer(merge(bases) | keys, preset, _KINDS.get(path.parent.name, "size")))
    return layers


def _file_keys(path: Path, sections: dict[str, Any]) -> dict[str, Any]:
    for section, keys in sections.items():
        if not isinstance(keys or {}, dict):
            raise UserError(f"in {path}, {section} must be a section, with its keys indented below it")
    keys = dotted({section: keys or {} for section, keys in sections.items()})
    # A run names its own folder for a store's tokenizer, and may have been moved since.
    named = str(keys.get("data.tokenizer"))
    if os.path.isabs(named) and not os.path.exists(named) and path.with_name("validation.npz").exists():
        keys["data.tokenizer"] = str(path.parent.absolute())
    return keys


def merge(layers: Sequence[Layer]) -> dict[str, Any]:
    """Later layers win. A preset wins whole: nothing is left of an earlier one of its kind."""
    keys: dict[str, Any] = {}
    for index, layer in enumerate(layers):
        if layer.kind and any(later.kind == layer.kind for later in layers[index + 1 :]):
            continue
        for key in _DECIDES[layer.kind] if layer.kind else ():
            keys.pop(key, None)
        if len(lengths := [key for key in _RIVALS if layer.keys.get(key) is not None]) > 1:
            raise UserError("train.steps and train.tokens each set the run's length. Give only one")
        for key in lengths:
            keys.pop(_RIVALS[key], None)
        keys |= layer.keys
    return keys


def check_has_corpus(layers: Sequence[Layer], overrides: Sequence[str]) -> None:
    """The default corpus is a few megabytes of Python, which suits none of the presets but `demo`."""
    sizes = [layer.preset for layer in layers if layer.kind == "size"]
    named = any(key.strip().startswith("data.path") for key in (*merge(layers), *overrides))
    if sizes and sizes[-1] != "demo" and not named:
        raise UserError(
            f"{sizes[-1]} needs a corpus. Add data.path=YOUR_TEXT, or join a corpus preset to it, as in "
            f"{sizes[-1]}+fineweb-edu. The corpus presets are {', '.join(sorted(presets(['corpora'])))}"
        )


def read_config(name: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The sections that the layers of `name`, and then the overrides, come to."""
    config: dict[str, Any] = {}
    for key, value in merge(read_layers(name)).items():
        section, _, rest = key.partition(".")
        config.setdefault(section, {})[rest] = value
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"an override is written section.key=value, not {override!r}")
        *parents, leaf = key.strip().split(".")
        place = config
        for parent in parents:
            if not isinstance(place.get(parent), dict):
                place[parent] = {}
            place = place[parent]
        structured = re.fullmatch(r"""[\[{"'].*|[-+.\w]+""", text, re.DOTALL)
        place[leaf] = parse_yaml(text, f"the value of {key}") if structured else text
        if key.strip() in _RIVALS and place[leaf] is not None:
            place.pop(_RIVALS[key.strip()].removeprefix("train."), None)
        if not parents and isinstance(place[leaf], dict):  # It would replace a whole section.
            raise UserError(f"an override is written section.key=value, not {override!r}")
    return config
