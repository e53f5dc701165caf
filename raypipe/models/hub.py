"""Downloads from the Hugging Face Hub, and the error message for a download that fails."""

from collections.abc import Iterator
from contextlib import contextmanager

from raypipe.errors import InputError


def fetch_hub_file(repo_id: str, filename: str) -> str:
    """Return the local path of a Hugging Face Hub file. A cached file causes no network request."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached_path = try_to_load_from_cache(repo_id, filename)
    return cached_path if isinstance(cached_path, str) else hf_hub_download(repo_id, filename)


@contextmanager
def translate_download_errors(
    subject: str, *, download_arguments: str, config_key: str, local_path: str, fallback_hint: str
) -> Iterator[None]:
    """Convert any exception into an `InputError` that explains how to download the weights on another machine.

    Args:
        subject: The start of the message, such as "The pretrained weights of resnet18".
        download_arguments: The arguments of the `hf download` command that fetches the weights.
        config_key: The config key that accepts local weights.
        local_path: The file or directory that the command creates.
        fallback_hint: The end of the message, which says how to continue without these weights.
    """
    try:
        yield
    except Exception as error:  # the hub client propagates the exceptions of its HTTP library
        raise InputError(
            f"{subject} are not cached and could not be downloaded ({type(error).__name__}).\n"
            f"On a machine that is online, run: hf download {download_arguments}\n"
            f"Then copy {local_path} here and add --set {config_key}={local_path}\n{fallback_hint}"
        ) from None
