"""Lists datasets on the Hugging Face Hub, and downloads models and tokenizers into its client's own cache."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gptjax.data.sources.remote import hub_endpoint, may_pass
from gptjax.system.errors import Error, Outage


def is_hub_name(name: str) -> bool:
    """For a name that is no path. Under a local folder such as runs/, a missing name is a slip, not a repository."""
    named = re.fullmatch(r"(\w[\w.-]*)(/[\w.-]+)?", name)
    return named is not None and not Path(named[1]).is_dir()


def dataset_files(repository: str, revision: str, folder: str) -> Iterator[tuple[str, str, int, str]]:
    """The path, URL, size and content hash of each file under `folder`."""
    from huggingface_hub import HfApi, hf_api, hf_hub_url

    endpoint, where = hub_endpoint(), dict[str, Any](repo_type="dataset", revision=revision)
    try:
        for file in HfApi(endpoint).list_repo_tree(repository, folder, recursive=True, **where):
            if isinstance(file, hf_api.RepoFile):
                yield file.path, hf_hub_url(repository, file.path, endpoint=endpoint, **where), file.size, file.blob_id
    except Exception as error:
        raise _kind_of(error)(
            f"Cannot list {f'hf://datasets/{repository}/{folder}'.rstrip('/')} ({_cause(error)}). Check the name "
            "and the connection. For a private or gated dataset, run `hf auth login` or set HF_TOKEN."
        ) from None


def download_file(repository: str, name: str) -> Path | None:
    """None only if the repository is known to lack the file, so that an outage never passes for that."""
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    with _asking(repository, name):
        try:
            return Path(hf_hub_download(repository, name, endpoint=hub_endpoint()))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError:  # The Hub gave no answer. The cache remembers what it once denied.
            denied = try_to_load_from_cache(repository, name) is not None
            if denied or (constants.HF_HUB_OFFLINE and try_to_load_from_cache(repository, "config.json")):
                return None
            raise


def download_files(repository: str, patterns: list[str], what: str) -> str:
    """The folder that holds them."""
    from huggingface_hub import snapshot_download, utils

    class NoBar(utils.tqdm):  # Bars would show even for cached files.
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    with _asking(repository, what):
        return snapshot_download(repository, allow_patterns=patterns, endpoint=hub_endpoint(), tqdm_class=NoBar)


@contextlib.contextmanager
def _asking(repository: str, what: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise Error(f"{repository} is gated. Ask for access on the Hub, then run `hf auth login`.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise Error(
            f"{repository} is no file or folder, and no model on the Hugging Face Hub. Check the name, or for a "
            "private model, run `hf auth login`."
        ) from None
    except Exception as error:  # Those of its HTTP and Xet libraries share no base class.
        raise _kind_of(error)(
            f"{repository} is no file or folder, and the Hugging Face Hub did not give its {what} ({_cause(error)}). "
            "Check the name, the connection and the free space. To use only what is cached, set HF_HUB_OFFLINE=1."
        ) from None


def _kind_of(error: Exception) -> type[Error]:
    from huggingface_hub import constants

    return Outage if may_pass(error) and not constants.HF_HUB_OFFLINE else Error


def _cause(error: Exception) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
