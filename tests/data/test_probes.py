from collections import Counter, defaultdict
from contextlib import closing

import numpy as np
import pytest

from cubit_jax.config.data import DataConfig
from cubit_jax.data import probes
from cubit_jax.data.corpus import open_corpus
from cubit_jax.data.generated import Generated
from cubit_jax.util.errors import UserError


def examples(name, count=40, length=150):
    rng, probe = np.random.RandomState(0), probes.PROBES[name]
    return [probe.make(rng, length, int(rng.choice(probe.difficulties))) for _ in range(count)]


def looked_up(tokens, answers, width, choose):
    """Whether `choose` finds each answer among the values that followed its key before."""
    seen = defaultdict(list)
    for end in range(width - 1, len(tokens), width):
        key = tuple(tokens[end - width + 1 : end])
        if answers[end]:
            yield choose(seen[key]) == tokens[end]
        seen[key].append(tokens[end])


@pytest.mark.parametrize(("name", "width"), [("recall", 2), ("overwrite", 2), ("correlated", 3)])
def test_the_latest_value_of_each_key_is_the_answer(name, width):
    for tokens, answers in examples(name):
        assert sum(looked_up(tokens, answers, width, lambda values: values[-1])) == answers.sum() > 0


def test_a_vote_reaches_the_stated_best_score_and_the_latest_value_does_not():
    def score(choose):
        return np.mean([right for x in examples("noisy", 1500) for right in looked_up(*x, 2, choose)])

    assert score(lambda values: Counter(values).most_common(1)[0][0]) == pytest.approx(
        probes.PROBES["noisy"].best, abs=0.01
    )
    assert score(lambda values: values[-1]) == pytest.approx(2 / 3, abs=0.02)


def test_copying_keeps_the_order_and_drops_the_blanks():
    for tokens, answers in examples("copy"):
        assert [x for x in tokens[~answers] if x in probes.VALUES] == tokens[answers].tolist()


def test_a_batch_depends_on_the_seed_and_step_alone():
    corpus = open_corpus(DataConfig(path="probe://recall", seq_len=40, batch_size=4))

    def batch(seed, step, rows, skip=0):
        with closing(corpus.batches(seed, step, rows)) as batches:
            return [next(batches).tokens for _ in range(skip + 1)][-1].tolist()

    assert batch(0, 0, range(4), skip=3)[2:] == batch(0, 3, [2, 3]) != batch(1, 3, [2, 3])
    assert corpus.parts["validation"].difficulties == [4, 8]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("probe://recal", "only recall"),
        ("probe://recall@8,32", "difficulty 32 does not fit"),
        ("probe://recall@0", "probe://NAME"),
        (["probe://recall", "probe://copy"], "cannot be mixed"),
    ],
)
def test_impossible_probes_are_refused(path, message):
    with pytest.raises(UserError, match=message):
        open_corpus(DataConfig(path=path, seq_len=64))


def test_a_user_s_probe_is_one_function_and_an_edit_makes_another_corpus(monkeypatch):
    monkeypatch.setattr(probes, "PROBES", {})

    def fingerprint(top):
        @probes.register_probe("echo", [1], chance=1 / top)
        def echo(rng, length, difficulty):
            return np.full(length, rng.randint(top - 1, top)), np.arange(length) > 0

        return Generated("probe://echo", 8).fingerprint

    assert fingerprint(9) == fingerprint(9) != fingerprint(10)
    with pytest.raises(UserError, match="ids from 0 to 255"):
        fingerprint(300)
