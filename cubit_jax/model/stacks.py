"""Takes a model's layers in order, in a program whose size does not grow with its depth.

Each mixer's blocks are one stack, with a leading axis of that mixer's layers.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import jax
from jax import Array

from cubit_jax.config.model import ModelConfig

Stacks = dict[str, Any]  # By the mixer's name.
Layer = Callable[[ModelConfig, Array, Any], tuple[Array, Any]]


class Stretch(NamedTuple):
    """Consecutive layers that one scan serves."""

    period: Sequence[ModelConfig]
    repeats: int


def stretches(layers: Sequence[ModelConfig]) -> list[Stretch]:
    """The shortest pattern that the layers repeat, and then what is left in runs of like layers."""
    for size in range(1, len(layers) // 2 + 1):
        if layers[size:] == layers[:-size]:
            repeats = len(layers) // size
            return [Stretch(layers[:size], repeats), *stretches(layers[size * repeats :])]
    return [Stretch([layer], len(list(run))) for layer, run in groupby(layers)]


def _dealt(stacks: Stacks, layers: Sequence[ModelConfig]) -> Iterator[tuple[Stretch, list[Any]]]:
    """For each stretch, a stack for each place in its period."""
    taken = Counter[str]()
    for stretch in stretches(layers):
        names, blocks = [layer.mixers[0] for layer in stretch.period], []
        for place, name in enumerate(names):
            first, stride = taken[name] + names[:place].count(name), names.count(name)
            last = first + stride * (stretch.repeats - 1)
            rows = partial(jax.lax.slice_in_dim, start_index=first, limit_index=last + 1, stride=stride)
            blocks.append(jax.tree.map(rows, stacks[name]))
        taken.update(names * stretch.repeats)
        yield stretch, blocks


def scan(layer: Layer, x: Array, stacks: Stacks, config: ModelConfig, unroll: bool = False) -> tuple[Array, list[Any]]:
    """`x, output = layer(its config, x, its block)`, for each layer. `in_order` separates the outputs."""
    outputs = []
    for stretch, blocks in _dealt(stacks, config.each_layer):

        def period(x: Array, blocks: list[Any], stretch: Stretch = stretch) -> tuple[Array, list[Any]]:
            found = []
            for own, block in zip(stretch.period, blocks, strict=True):
                x, output = layer(own, x, block)
                found.append(output)
            return x, found

        x, found = jax.lax.scan(period, x, blocks, unroll=unroll)
        outputs.append(found)
    return x, outputs


def in_order(outputs: list[Any], config: ModelConfig) -> list[Any]:
    """What `scan` gave, for one layer after another."""
    pairs = zip(stretches(config.each_layer), outputs, strict=True)
    return [row(stack, turn) for stretch, found in pairs for turn in range(stretch.repeats) for stack in found]


def unstacked(stacks: Stacks, config: ModelConfig) -> list[Any]:
    return in_order([blocks for _, blocks in _dealt(stacks, config.each_layer)], config)


def row(stack: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], stack)
