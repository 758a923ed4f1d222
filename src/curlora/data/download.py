"""Put a model into the Hugging Face cache, for machines that will be offline."""

from curlora.data.model_files import ModelFiles
from curlora.errors import InputError

_NEEDED = ["*.json", "model*.safetensors", "*.jinja", "*.txt", "*.model"]


def download_model(files: ModelFiles) -> None:
    if files.folder:
        return
    from httpx2 import HTTPError
    from huggingface_hub import snapshot_download

    settings = files.settings
    patterns = _NEEDED + ["*.py"] * settings.trust_remote_code
    try:
        snapshot_download(
            settings.name, revision=files.commit, allow_patterns=patterns, ignore_patterns="*/*"
        )
    except (HTTPError, OSError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"model {settings.name}: could not download it ({reason}).") from None
