"""Synthetic tasks that tell mixers apart. Each makes one example: `length` tokens, and which of them are answers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import RandomState  # NumPy has frozen its output, so a seed gives the same examples for good.

from cubit_jax.config.plugins import import_plugins
from cubit_jax.util.errors import UserError

Example = tuple[np.ndarray, np.ndarray]
Maker = Callable[[RandomState, int, int], Example]

BLANK, MARK, KEYS, VALUES = 0, 1, np.arange(2, 128), np.arange(128, 256)
CHANCE = 1 / len(VALUES)


class TooHard(Exception):
    """An example of this difficulty does not fit in this length, or in the vocabulary."""


class Probe(NamedTuple):
    make: Maker
    difficulties: tuple[int, ...]
    chance: float  # The accuracy of a guess that ignores the example.
    best: float


PROBES: dict[str, Probe] = {}


def register_probe(name: str, difficulties: Sequence[int], chance: float, best: float = 1) -> Callable[[Maker], Maker]:
    """Makes a function available as `data.path=probe://NAME`."""

    def register(make: Maker) -> Maker:
        PROBES[name] = Probe(make, tuple(difficulties), chance, best)
        return make

    return register


def find_probe(name: str) -> Probe:
    if name not in PROBES:
        import_plugins()
    if name not in PROBES:
        raise UserError(f"there is no probe {name!r}, only {', '.join(PROBES)}. CUBIT_PLUGINS loads one of your own")
    return PROBES[name]


def _some(rng: RandomState, choices: np.ndarray, count: int) -> np.ndarray:
    if count > len(choices):
        raise TooHard
    return rng.permutation(choices)[:count]


def _shown_then_asked(rng: RandomState, length: int, shown: np.ndarray, asked: np.ndarray) -> Example:
    """The rows of `shown`, and then those of `asked` at random places among blanks. An asked row ends in its answer."""
    tokens, answers, width = np.full(length, BLANK), np.zeros(length, bool), asked.shape[1]
    places = _some(rng, np.arange(shown.size, length - width + 1, width), len(asked))
    tokens[: shown.size] = shown.ravel()
    tokens[places[:, None] + np.arange(width)] = asked
    answers[places + width - 1] = True
    return tokens, answers


@register_probe("recall", (4, 8, 16, 32), CHANCE)
def recall(rng: RandomState, length: int, pairs: int) -> Example:
    """Multi-query associative recall: pairs of a key and a value, and then each key again."""
    rows = np.column_stack([_some(rng, KEYS, pairs), rng.choice(VALUES, pairs)])
    return _shown_then_asked(rng, length, rows, rows)


@register_probe("overwrite", (2, 4, 8, 16), CHANCE)
def overwrite(rng: RandomState, length: int, keys: int) -> Example:
    """Each key is given three values, and only the latest counts."""
    rows = np.column_stack([rng.permutation(_some(rng, KEYS, keys).repeat(3)), rng.choice(VALUES, 3 * keys)])
    latest = dict(rows.tolist())
    return _shown_then_asked(rng, length, rows, np.array(list(latest.items())))


@register_probe("correlated", (4, 9, 16, 25), CHANCE)
def correlated(rng: RandomState, length: int, pairs: int) -> Example:
    """A key is two tokens, each of which it shares with other keys."""
    side = int(np.ceil(np.sqrt(pairs)))
    first, second = _some(rng, KEYS, 2 * side).reshape(2, side)
    cells = _some(rng, np.arange(side**2), pairs)
    rows = np.column_stack([first[cells // side], second[cells % side], rng.choice(VALUES, pairs)])
    return _shown_then_asked(rng, length, rows, rows)


_WRONG = (1 - CHANCE) / 3  # How often a noisy value is not the true one.
# A vote wins if two or three values are true, and wins a third of the time if all three differ and one is true.
_BY_VOTE = (1 - _WRONG) ** 2 * (1 + 2 * _WRONG) + (1 - _WRONG) * _WRONG**2 * (1 - 1 / (len(VALUES) - 1))


@register_probe("noisy", (2, 4, 8, 16), CHANCE, _BY_VOTE)
def noisy(rng: RandomState, length: int, keys: int) -> Example:
    """Each pair is shown three times, and a third of the values shown are random. A vote is the best estimate."""
    rows = np.column_stack([_some(rng, KEYS, keys), rng.choice(VALUES, keys)])
    shown = rng.permutation(rows.repeat(3, axis=0))
    shown[:, 1] = np.where(rng.rand(len(shown)) < 1 / 3, rng.choice(VALUES, len(shown)), shown[:, 1])
    return _shown_then_asked(rng, length, shown, rows)


@register_probe("copy", (4, 8, 16, 32), CHANCE)
def copy(rng: RandomState, length: int, count: int) -> Example:
    """Selective copying: values scattered among blanks, a mark, and then those values in order."""
    places, values = np.sort(_some(rng, np.arange(length - count - 1), count)), rng.choice(VALUES, count)
    tokens = np.full(length, BLANK)
    tokens[places], tokens[-count - 1], tokens[-count:] = values, MARK, values
    return tokens, np.arange(length) >= length - count
