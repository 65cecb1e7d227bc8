from tests.train.conftest import *  # noqa: F403
