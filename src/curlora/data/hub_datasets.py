"""Any data set on the Hub, through the `datasets` library."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from curlora.data.hub import TIMEOUT_SECONDS, HubError, HubRefusalError, reasons
from curlora.data.readers.arrow import dataset_table
from curlora.data.readers.base import Table, pick_split
from curlora.errors import InputError
from curlora.experiment import Source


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
