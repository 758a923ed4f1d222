"""Files from the Hugging Face Hub, with a quick answer when it is out of reach."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from curlora.config import Source
from curlora.data.readers.arrow import dataset_table
from curlora.data.readers.base import Table, pick_split
from curlora.errors import InputError

TIMEOUT_SECONDS = 10


class HubError(Exception):
    """A file could not be had. The message is the reason, for the caller to put in context."""


class HubRefusalError(HubError):
    """What was asked for does not exist, so no cached copy may stand in for it."""


class NotOnHubError(HubRefusalError):
    """The repository is there, and has no such file."""


def cached_file(
    repo: str, name: str, *, revision: str | None = None, repo_type: str = "model"
) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(repo, name, revision=revision, repo_type=repo_type)
    except ValueError:  # not a possible repository id
        return None
    return Path(found) if isinstance(found, str) else None


def fetch_file(
    repo: str, name: str, *, revision: str | None = None, repo_type: str = "model"
) -> Path:
    """The Hub's current copy of a file, or the cached one if the Hub does not answer."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    try:
        with reasons(revision, name):
            # The download retries a dead connection for half a minute; this asks only once.
            url = hf_hub_url(repo, name, revision=revision, repo_type=repo_type)
            get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
            return Path(hf_hub_download(repo, name, revision=revision, repo_type=repo_type))
    except HubRefusalError:
        raise
    except HubError:
        if found := cached_file(repo, name, revision=revision, repo_type=repo_type):
            return found
        raise


@contextmanager
def reasons(revision: str | None, name: str = "such file") -> Iterator[None]:
    """Turns whatever a request to the Hub raises into a `HubError`."""
    from httpx2 import HTTPError
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError:
        raise HubRefusalError("that is not a possible Hub id") from None
    except errors.RemoteEntryNotFoundError:
        raise NotOnHubError(f"the repository has no {name}") from None
    except errors.RevisionNotFoundError:
        raise HubRefusalError(f'the repository has no revision "{revision}"') from None
    except errors.GatedRepoError:
        raise HubError(
            "it is gated: accept its terms on the Hub, then run `hf auth login`"
        ) from None
    except errors.RepositoryNotFoundError:
        raise HubError("the Hub has no such repository, or it is private") from None
    except errors.HfHubHTTPError as error:
        raise HubError(f"the Hub answered {error.response.status_code}") from None
    except errors.OfflineModeIsEnabled:
        raise HubError("HF_HUB_OFFLINE is set and it is not in the cache") from None
    except (HTTPError, OSError) as error:
        raise HubError(f"the Hub cannot be reached: {str(error) or type(error).__name__}") from None


def read_hub_dataset(repo: str, source: Source, role: str) -> Table:
    origin = " ".join(filter(None, (repo, source.config)))
    notices: tuple[str, ...] = ()
    try:
        _ask_once(repo, source.revision)
        splits = _load(repo, source)
    except HubRefusalError:
        raise
    except HubError as reason:
        if not (splits := _cached(repo, source)):
            raise
        notices = (f"{origin}: the latest cached copy is used, since {reason}.",)
    split = pick_split(origin, list(splits), source.split, role)
    return replace(dataset_table(f"{origin}, split {split}", splits[split]), notices=notices)


def _cached(repo: str, source: Source) -> Any:
    with _offline():
        try:
            splits = _load(repo, source)
        except InputError:
            return None
    # Offline, `datasets` takes its newest copy whatever the revision. The path has its commit.
    return splits if (source.revision or "") in str(splits.cache_files) else None


def _ask_once(repo: str, revision: str | None) -> None:
    """`datasets` retries a dead connection for a long time, and hides why a repository fails."""
    from huggingface_hub import HfApi

    with reasons(revision):
        HfApi().dataset_info(repo, revision=revision, timeout=TIMEOUT_SECONDS)


def _load(repo: str, source: Source) -> Any:
    from datasets import load_dataset

    try:
        # With the prefix, a local folder of the same name is not taken for the data set.
        return load_dataset(f"hf://datasets/{repo}", source.config, revision=source.revision)
    except Exception as error:  # it raises a dozen unrelated types
        reason = " ".join(str(error.__cause__ or error).split("Example of usage")[0].split())
        remedy = "Check `config` and `revision`."
        if "scripts are no longer supported" in reason:
            remedy = "Try `revision: refs/convert/parquet`, the Hub's own conversion."
        raise InputError(f"{repo}: cannot be loaded ({reason}). {remedy}") from None


@contextmanager
def _offline() -> Iterator[None]:
    """Makes `datasets` go straight to its cache."""
    from datasets import config
    from huggingface_hub import constants

    before = config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE
    config.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE = before
