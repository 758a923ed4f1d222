"""Download files and data sets from the Hugging Face Hub, failing fast if it is unreachable."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from curlora.config import DataSource, file_name
from curlora.data.readers.arrow import dataset_table, pick_split
from curlora.data.tables import Table
from curlora.errors import InputError
from curlora.names import format_names

TIMEOUT_SECONDS = 10

_RETRY_SECONDS = (1, 2, 4, 8)
_PARQUET_REVISION = "refs/convert/parquet"
_Found = TypeVar("_Found")


class HubError(Exception):
    """A download failed. The message is only the reason; the caller adds the context."""


class HubBusyError(HubError):
    """The Hub answered with a rate limit (429) or a server error (5xx), so a retry may work."""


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

    def download() -> Path:
        with _as_hub_errors(revision, name):
            # The download retries a dead connection for half a minute; this asks only once.
            url = hf_hub_url(repo, name, revision=revision, repo_type=repo_type)
            get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
            return Path(hf_hub_download(repo, name, revision=revision, repo_type=repo_type))

    return _online_or_cached(
        download, lambda _: cached_file(repo, name, revision=revision, repo_type=repo_type)
    )


def cached_file(
    repo: str, name: str, *, revision: str | None = None, repo_type: str = "model"
) -> Path | None:
    """Return the path of a file in the local Hub cache, or None if it is not cached.

    No request is made. The arguments are as in `fetch_file`.
    """
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(repo, name, revision=revision, repo_type=repo_type)
    except ValueError:  # not a possible repository id
        return None
    return Path(found) if isinstance(found, str) else None


def read_hub_dataset(repo: str, source: DataSource, role: str) -> Table:
    """Return one split of a Hub data set as a table, from the cache if the download fails.

    Args:
        repo: The data set's id.
        source: Gives the `config`, `split` and `revision`.
        role: If "train", a data set with several splits defaults to its training split.
    """
    from datasets import config
    from huggingface_hub import HfApi

    origin = " ".join(filter(None, (repo, source.config)))
    # Each split has a separate cache, since `datasets` would mistake it for the whole data set.
    cache = Path(config.HF_DATASETS_CACHE, f"split-{file_name(source.split or role)}")

    def download() -> Table:
        # `datasets` retries a dead connection for a long time and hides the cause, so ask first.
        with _as_hub_errors(source.revision):
            info = HfApi().dataset_info(repo, revision=source.revision, timeout=TIMEOUT_SECONDS)
        files = [file.rfilename for file in info.siblings or ()]
        builder = _dataset_builder(repo, source, cache, _converted_folder(repo, source, files))
        split = pick_split(origin, list(map(str, builder.config.data_files)), source.split, role)
        builder.config.data_files = {split: builder.config.data_files[split]}
        with _as_input_errors(repo):
            builder.download_and_prepare(verification_mode="no_checks")
        return dataset_table(f"{origin}, split {split}", builder.as_dataset(split))

    def cached(reason: HubError) -> Table | None:
        splits = _cached_splits(repo, source, cache) or _cached_splits(repo, source)
        if not splits:
            return None
        split = pick_split(origin, list(splits), source.split, role)
        notice = f"{origin}: the latest cached copy is used, since {reason}."
        return replace(dataset_table(f"{origin}, split {split}", splits[split]), notices=(notice,))

    return _online_or_cached(download, cached)


def _online_or_cached(
    download: Callable[[], _Found], cached: Callable[[HubError], _Found | None]
) -> _Found:
    """Return the result of `download`, falling back to `cached` if that raises `HubError`.

    If nothing is cached and the Hub is busy, the download is retried after growing delays.
    `HubNotFoundError` is always raised, without a look at the cache.
    """
    waits = iter(_RETRY_SECONDS)
    while True:
        try:
            return download()
        except HubNotFoundError:
            raise
        except HubError as reason:
            found = cached(reason)
            if found is not None:
                return found
            seconds = next(waits, None)
            if not isinstance(reason, HubBusyError) or seconds is None:
                raise
            time.sleep(seconds)


def _converted_folder(repo: str, source: DataSource, files: list[str]) -> str | None:
    """Return the folder of the source's `config` in the Hub's automatic Parquet conversion.

    Without that folder, `datasets` would join all the configurations. Returns None for any other
    revision, or if `files` has no folders. Raises `InputError` if `config` selects no folder.
    """
    folders = sorted({file.partition("/")[0] for file in files if "/" in file})
    if source.revision != _PARQUET_REVISION or not folders:
        return None
    if source.config in folders:
        return source.config
    if source.config in (None, "default") and len(folders) == 1:
        return folders[0]
    raise InputError(
        f"{repo}: has the configurations {format_names(folders)}. Name one as `config`."
    )


def _dataset_builder(
    repo: str, source: DataSource, cache: Path | None, folder: str | None = None
) -> Any:
    """Return the `datasets` builder of a Hub data set, limited to `folder` if one is given."""
    from datasets import load_dataset_builder

    with _as_input_errors(repo):
        return load_dataset_builder(
            f"hf://datasets/{repo}",  # so that a local folder of that name is not taken for it
            None if folder else source.config,
            data_dir=folder,
            revision=source.revision,
            cache_dir=str(cache) if cache else None,
        )


def _cached_splits(repo: str, source: DataSource, cache: Path | None = None) -> Any:
    """Return the cached splits of the requested revision, or None. Makes no request."""
    from datasets import config
    from huggingface_hub import constants

    before = config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE
    config.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE = True
    try:
        with _as_input_errors(repo):
            splits = _dataset_builder(repo, source, cache).as_dataset()
    except InputError:
        return None
    finally:
        config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE = before
    # Offline, `datasets` takes its newest copy whatever the revision. The path has its commit.
    return splits if (source.revision or "") in str(splits.cache_files) else None


@contextmanager
def _as_input_errors(repo: str) -> Iterator[None]:
    """Convert any exception from loading the data set `repo` into an `InputError` with advice."""
    try:
        yield
    except Exception as error:  # `datasets` raises a dozen unrelated types
        reason = " ".join(str(error.__cause__ or error).split("Example of usage")[0].split())
        remedy = "Check `config` and `revision`."
        if "scripts are no longer supported" in reason:
            remedy = f"Try `revision: {_PARQUET_REVISION}`, the Hub's own conversion."
        raise InputError(f"{repo}: cannot be loaded ({reason}). {remedy}") from None


@contextmanager
def _as_hub_errors(revision: str | None, name: str = "such file") -> Iterator[None]:
    """Convert the exceptions of a request to the Hub into `HubError`."""
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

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
        status = error.response.status_code
        kind = HubBusyError if status == 429 or status >= 500 else HubError
        raise kind(f"the Hub answered {status}") from None
    except errors.OfflineModeIsEnabled:
        raise HubError("HF_HUB_OFFLINE is set and it is not in the cache") from None
    except (httpx.HTTPError, OSError) as error:
        raise HubError(f"the Hub cannot be reached: {str(error) or type(error).__name__}") from None
