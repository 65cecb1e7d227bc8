from tests.evaluate.conftest import *  # noqa: F403
from tests.train.conftest import *  # noqa: F403
