"""The whole stack against code written elsewhere.

The expected values were recorded from transformers 5.27.1 and the Hugging Face back end of lm-eval 0.4.13, in float32.
"""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from cubit_jax.convert.importing import import_model
from cubit_jax.evaluate.perplexity import perplexities
from cubit_jax.model.decoding import Decoder
from cubit_jax.parallel.mesh import make_mesh
from cubit_jax.run import weights

pytestmark = pytest.mark.slow

TEXT = "Ridge regression adds a penalty to least squares. The naïve estimate, by contrast, has no bias: 2 + 2 = 4.\n"
QUESTION = "Question: What do plants need to make food?\nAnswer:"


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    run = import_model("HuggingFaceTB/SmolLM2-135M", str(tmp_path_factory.mktemp("smol")))
    trained = weights.load(run.folder, mesh=make_mesh(run.config, jax.devices()[:1]))
    with jax.default_matmul_precision("highest"):
        yield trained._replace(model=trained.model.abstract(run.config.model).with_params(trained.model.params()))


def test_logits_and_loss_are_those_of_transformers(smol):
    stream = np.r_[smol.tokenizer.eot, smol.tokenizer.encode([TEXT])[0]]
    assert perplexities(smol, stream, [32])[0].loss == pytest.approx(3.888021, abs=1e-4)
    wanted = [24.76952, 14.13366, 10.92863, 10.81011, 13.79970, 8.93017, 17.48773]
    np.testing.assert_allclose(Decoder(smol.model, [stream[:-1]]).step(stream[-1:])[0, ::8000], wanted, atol=1e-3)


def test_requests_are_answered_as_the_harness_answers_them(smol):
    pytest.importorskip("lm_eval")
    from cubit_jax.evaluate.harness import CubitLM

    def ask(kind, *requests):
        return getattr(CubitLM(smol), kind)([SimpleNamespace(args=request) for request in requests])

    answers = ask("loglikelihood", (QUESTION, " sunlight"), (QUESTION, " a pile of sand"), ("", "Hello there"))
    assert [value for value, _ in answers] == pytest.approx([-7.234319, -20.526218, -9.817327], rel=1e-4)
    assert ask("loglikelihood_rolling", (TEXT,)) == pytest.approx([-124.416687], rel=1e-4)
    options = {"until": ["."], "max_gen_toks": 10, "do_sample": False}
    assert ask("generate_until", ("The capital of France is", options)) == [" the capital of the country"]
