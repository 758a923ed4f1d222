"""Download files and data sets from the Hugging Face Hub, failing fast if it is unreachable."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from curlora.config import Source
from curlora.data.readers.arrow import dataset_table, pick_split
from curlora.data.tables import Table
from curlora.errors import InputError

TIMEOUT_SECONDS = 10


class HubError(Exception):
    """A download failed. The message is only the reason; the caller adds the context."""


class HubNotFoundError(HubError):
    """The id, revision or file does not exist, so a cached copy must not be used instead."""


class HubFileNotFoundError(HubNotFoundError):
    """The repository exists, but the file does not."""


def fetch_file(
    repo: str, name: str, *, revision: str | None = None, repo_type: str = "model"
) -> Path:
    """Download a file and return its path. Use the cached copy if the Hub does not answer.

    Args:
        repo: The repository's id.
        name: The file's path in the repository.
        revision: A branch, tag or commit; by default the main branch.
        repo_type: "model" or "dataset".
    """
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    try:
        with _as_hub_errors(revision, name):
            # The download retries a dead connection for half a minute; this asks only once.
            url = hf_hub_url(repo, name, revision=revision, repo_type=repo_type)
            get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
            return Path(hf_hub_download(repo, name, revision=revision, repo_type=repo_type))
    except HubNotFoundError:
        raise
    except HubError:
        if found := cached_file(repo, name, revision=revision, repo_type=repo_type):
            return found
        raise


def cached_file(
    repo: str, name: str, *, revision: str | None = None, repo_type: str = "model"
) -> Path | None:
    """Return the path of a file in the local Hub cache, or None. Makes no request."""
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(repo, name, revision=revision, repo_type=repo_type)
    except ValueError:  # not a possible repository id
        return None
    return Path(found) if isinstance(found, str) else None


def read_hub_dataset(repo: str, source: Source, role: str) -> Table:
    """Read one split of a data set. Use the cached copy if the Hub does not answer."""
    from huggingface_hub import HfApi

    origin = " ".join(filter(None, (repo, source.config)))
    notices: tuple[str, ...] = ()
    try:
        # `datasets` retries a dead connection for a long time and hides the cause, so ask first.
        with _as_hub_errors(source.revision):
            HfApi().dataset_info(repo, revision=source.revision, timeout=TIMEOUT_SECONDS)
        splits = _load_dataset(repo, source)
    except HubNotFoundError:
        raise
    except HubError as reason:
        if not (splits := _load_cached_dataset(repo, source)):
            raise
        notices = (f"{origin}: the latest cached copy is used, since {reason}.",)
    split = pick_split(origin, list(splits), source.split, role)
    return replace(dataset_table(f"{origin}, split {split}", splits[split]), notices=notices)


def _load_dataset(repo: str, source: Source) -> Any:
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


def _load_cached_dataset(repo: str, source: Source) -> Any:
    """Return the cached splits of the requested revision, or None. Makes no request."""
    from datasets import config
    from huggingface_hub import constants

    before = config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE
    config.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE = True
    try:
        splits = _load_dataset(repo, source)
    except InputError:
        return None
    finally:
        config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE = before
    # Offline, `datasets` takes its newest copy whatever the revision. The path has its commit.
    return splits if (source.revision or "") in str(splits.cache_files) else None


@contextmanager
def _as_hub_errors(revision: str | None, name: str = "such file") -> Iterator[None]:
    """Convert the exceptions of a request to the Hub into `HubError`."""
    from httpx2 import HTTPError
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError:
        raise HubNotFoundError("that is not a possible Hub id") from None
    except errors.RemoteEntryNotFoundError:
        raise HubFileNotFoundError(f"the repository has no {name}") from None
    except errors.RevisionNotFoundError:
        raise HubNotFoundError(f'the repository has no revision "{revision}"') from None
    except errors.GatedRepoError:
        remedy = "accept its terms on the Hub, then run `hf auth login`"
        raise HubError(f"it is gated: {remedy}") from None
    except errors.RepositoryNotFoundError:
        raise HubError("the Hub has no such repository, or it is private") from None
    except errors.HfHubHTTPError as error:
        raise HubError(f"the Hub answered {error.response.status_code}") from None
    except errors.OfflineModeIsEnabled:
        raise HubError("HF_HUB_OFFLINE is set and it is not in the cache") from None
    except (HTTPError, OSError) as error:
        raise HubError(f"the Hub cannot be reached: {str(error) or type(error).__name__}") from None
