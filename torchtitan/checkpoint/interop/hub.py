"""Models on the Hugging Face hub, by id. No torch here."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchtitan.errors import InputError, RunError
from torchtitan.progress import advance
from torchtitan.storage import locations
from torchtitan.storage.errors import is_transient
from torchtitan.storage.locations import HUB_SCHEME, HubName


def is_hub_id(location: str) -> bool:
    """Says whether it names a model, as `owner/name` or `owner/name@revision`. After `hf://`, it is never a path."""
    name = location.removeprefix(HUB_SCHEME)
    return ":" not in name and bool(HubName.parse(name)) and (name != location or locations.is_hub_id(name))


def not_a_folder(location: str) -> str:
    """Returns a sentence for a message about a bare `owner/name`, which may be a mistyped path."""
    if location.startswith(HUB_SCHEME) or "@" in location:
        return ""
    return f" If you meant a folder, {Path(location).absolute()} does not exist."


def _parse(location: str) -> HubName:
    name = HubName.parse(location.removeprefix(HUB_SCHEME))
    assert name
    return name


def at_commit(location: str, commit: str) -> str:
    return f"{location.partition('@')[0]}@{commit}"


def cached(location: str, files: Sequence[str]) -> Path | None:
    """Returns the folder in the hub's cache that holds all of those files, if there is one. It makes no request."""
    from huggingface_hub import try_to_load_from_cache

    name = _parse(location)
    with contextlib.suppress(OSError, ValueError):  # a download will say why
        found = [try_to_load_from_cache(name.repository, file, revision=name.revision) for file in files]
        if all(isinstance(path, str) for path in found):
            return Path(found[0]).parents[files[0].count("/")]
    return None


def download(location: str, patterns: Sequence[str]) -> Path:
    """Fetches the matching files, and returns their folder in the hub's cache. Offline, it uses what is there."""
    from huggingface_hub import errors, snapshot_download, utils

    class Advancing(utils.tqdm):
        def update(self, n: float | None = 1) -> Any:
            if n:
                advance()
            return super().update(n)

    name = _parse(location)
    quiet = len(patterns) == 1 and not utils.are_progress_bars_disabled()
    try:
        if quiet:
            utils.disable_progress_bars()
        options = {"revision": name.revision, "allow_patterns": list(patterns), "tqdm_class": Advancing}
        return Path(snapshot_download(name.repository, **options))
    except errors.GatedRepoError:
        cause = "it is gated. Accept its terms on the hub, and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        cause = "the hub has no such model. Check the name, or set HF_TOKEN if it is private"
    except Exception as error:  # its HTTP client's errors share no base class with its own
        cause = " ".join(str(error).split()).rstrip(".")
        if is_transient(error):
            failure = f"Could not fetch {location} from the Hugging Face hub: {cause}."
            raise RunError(failure + not_a_folder(location)) from None
    finally:
        if quiet:
            utils.enable_progress_bars()
    failure = f"{location} is not a folder, and cannot be fetched as a Hugging Face model: {cause}."
    raise InputError(failure + not_a_folder(location))
