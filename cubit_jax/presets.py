"""Merges presets, YAML files and `key=value` overrides into one plain mapping."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from cubit_jax.errors import UserError
from cubit_jax.paths import shipped

LARGEST = 1 << 20  # Characters in a config, with its aliases written out.


class _Loader(yaml.SafeLoader):
    """Reads 6e-4 as a number, which YAML 1.1 does not, and refuses a key given twice."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > 10_000:
            raise yaml.YAMLError("a mapping has over 10,000 keys")


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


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


def presets(folders: Sequence[str] = (".", "corpora")) -> dict[str, Path]:
    """The shipped files in these folders of configs/, by name."""
    return {path.stem: path for folder in folders for path in (shipped("configs") / folder).glob("*.yaml")}


def read_config(name: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """`name` is presets and files joined by `+`. Later ones win, and then the overrides."""
    config = _read(name, Path(), ())
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or "." not in key:
            raise UserError(f"an override is written section.key=value, not {override!r}")
        *parents, leaf = key.strip().split(".")
        place = config
        for parent in parents:
            if not isinstance(place.get(parent), dict):
                place[parent] = {}
            place = place[parent]
        structured = re.fullmatch(r"""[\[{"'].*|[-+.\w]+""", text, re.DOTALL)
        place[leaf] = parse_yaml(text, f"the value of {key}") if structured else text
    return config


def _read(name: str, folder: Path, within: tuple[Path, ...]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for part in [name] if (folder / name).is_file() else name.split("+"):
        path = folder / part if (folder / part).is_file() else presets().get(part.lower())
        if path is None:
            raise UserError(f"{part} is neither a file nor a preset; {nearest(part, presets())}")
        if path.resolve() in within:
            raise UserError(f"{path} is its own base")
        if not isinstance(own := read_yaml(path) or {}, dict):
            raise UserError(f"{path} must be a mapping of sections, such as model: and data:")
        base = _read(str(own.pop("base")), path.parent, (*within, path.resolve())) if "base" in own else {}
        for section, keys in (*base.items(), *own.items()):
            if not isinstance(keys or {}, dict):
                raise UserError(f"in {path}, {section} must be a section, with its keys indented below it")
            merged[section] = merged.get(section, {}) | (keys or {})
    return merged
