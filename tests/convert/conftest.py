from tests.evaluate.conftest import *  # noqa: F403
