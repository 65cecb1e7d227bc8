"""Files from the Hugging Face hub."""

import os
import re
from pathlib import Path
from typing import Any

from cubit_jax.util.errors import PassingError


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(?<!\.json)", name)) and not os.path.exists(name)


def download(repository: str, name: str) -> Path | None:
    """A model's file, or None if it has no such file. Raises `ValueError` if the hub refuses the model.

    The cached answer comes first, so that a restart needs no network and sees the same revision.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if (cached := try_to_load_from_cache(repository, name)) is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(repository, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        answer: Any = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        status = getattr(getattr(answer, "response", None), "status_code", None)
        kind = ValueError if status in (400, 401, 403, 404) else PassingError
        raise kind(f"it is not a folder here, and the hub did not supply {name}: {answer or error}") from None
