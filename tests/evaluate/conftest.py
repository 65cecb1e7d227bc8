import json

import jax
import numpy as np
import pytest

from cubit_jax.cli import main
from cubit_jax.config.schema import validate
from cubit_jax.data.tokenizer import load_tokenizer
from cubit_jax.model import LanguageModel
from cubit_jax.parallel.mesh import make_mesh
from cubit_jax.run import checkpoint, weights
from cubit_jax.run.files import resolve
from cubit_jax.run.folder import Run


@pytest.fixture(scope="session")
def random_run(tmp_path_factory):
    """A byte-level Cubit run with random weights at steps 1 and 2, and 99 validation targets."""
    folder, rng = resolve(tmp_path_factory.mktemp("run")), np.random.default_rng(0)
    model = {"layers": 1, "width": 16, "heads": 2, "vocab_size": 260, "implementation": "dense"}
    data = {"seq_len": 32, "path": "/private/corpus"}
    config = validate({"model": model, "data": data, "train": {"dtype": "float32"}})
    Run.create(
        folder,
        config,
        load_tokenizer("bytes"),
        1000,
        {"corpus": "corpus"},
        {"validation": np.r_[256, rng.integers(0, 256, 99)]},
    )
    saver, shapes = checkpoint.Saver(folder, keep=2), LanguageModel.abstract(config.model).params()
    for step in (1, 2):
        params = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(x.dtype), shapes)
        params["head"][128:] /= 10  # So that its greedy text is ASCII.
        saver.save(step, {"params": params}, {})
    saver.close()
    return folder


@pytest.fixture(scope="session")
def trained(random_run):
    """On one device. Commands use them all."""
    return weights.load(random_run, mesh=make_mesh(Run.open(random_run).config, jax.devices()[:1]))


@pytest.fixture(scope="session")
def log_probabilities(trained):
    """Of the token after each of `tokens`, from the model's plain forward pass."""
    forward = jax.jit(lambda model, x: jax.nn.log_softmax(model(x, model.segments(x, 256))))
    return lambda tokens: np.asarray(forward(trained.model, np.resize(tokens, (1, 128))))[0, : len(tokens)]


@pytest.fixture
def cubit(capsys):
    """Runs a command. Returns its output, parsed after --json, or its message if it `fails`, with 2 or that code."""

    def run(*words, fails=False):
        capsys.readouterr()
        code, (out, err) = main(list(map(str, words))), capsys.readouterr()
        assert code == (2 if fails is True else fails), err
        return err if fails else json.loads(out) if "--json" in words else out

    return run
