"""Files from the Hugging Face Hub, with a quick answer when it is out of reach."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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
