"""Fetching a checkpoint's files from the Hugging Face Hub, into the Hub's own cache."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from huggingface_hub import (
    constants,
    errors,
    hf_hub_download,
    list_repo_files,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from ...errors import ForedraftError, gguf_refusal

SMALL_FILES = [
    "adapter_config.json",
    "added_tokens.json",
    "config.json",
    "generation_config.json",
    "modules.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "model.safetensors.index.json",
]


def fetch_small_files(repository: str, revision: str | None) -> Path:
    """Downloads a checkpoint's configs, tokenizer and templates, and returns the snapshot's folder.

    The weights are left for later, so that a model that can't be exported is refused before they download.
    """
    if revision is not None and not revision.strip():
        raise ForedraftError(f"The revision of {repository} is empty. Name a branch, a tag or a commit.")
    with _no_progress_bars(), _explaining(repository, revision):
        for name in ("config.json", "adapter_config.json"):
            if commit := _commit_of(repository, name, revision):
                return Path(snapshot_download(repository, revision=commit, allow_patterns=SMALL_FILES))
        is_gguf = any(name.endswith(".gguf") for name in list_repo_files(repository, revision=revision))
    if is_gguf:
        raise gguf_refusal(repository)
    raise ForedraftError(f"{repository} has no config.json. Name a Hugging Face checkpoint, by id or folder.")


def fetch_weights(repository: str, snapshot: Path, names: list[str]) -> None:
    """Downloads the files `names` into `snapshot`, from the commit that the snapshot's folder is named after."""
    if not all((snapshot / name).is_file() for name in names):
        with _explaining(repository, snapshot.name):
            snapshot_download(repository, revision=snapshot.name, allow_patterns=names)


def fetch_optional(repository: str, snapshot: Path, patterns: list[str]) -> None:
    """Downloads any small files that match `patterns` into `snapshot`, from the same commit."""
    with _no_progress_bars(), _explaining(repository, snapshot.name):
        snapshot_download(repository, revision=snapshot.name, allow_patterns=patterns)


def cached_commit(name: str) -> str | None:
    """The commit that the cache last found at `id` or `id@revision`, without the network."""
    repository, _, revision = name.partition("@")
    for file in ("config.json", "adapter_config.json"):
        if isinstance(path := try_to_load_from_cache(repository, file, revision=revision or None), str):
            return Path(path).parent.name
    return None


def list_files(repository: str, snapshot: Path) -> list[str]:
    """Asks the Hub for the names of the repository's files at the snapshot's commit.

    Unlike a download, this doesn't fall back on the cache, so it tells a missing file from a missing network.
    """
    with _explaining(repository, snapshot.name):
        return list_repo_files(repository, revision=snapshot.name)


def _commit_of(repository: str, name: str, revision: str | None) -> str | None:
    """Downloads the file `name` at `revision` and returns its commit, or None if there is no such file.

    transformers finds the commit the same way. A mirror's model page may name a commit that the mirror lacks.
    """
    try:
        return Path(hf_hub_download(repository, name, revision=revision)).parent.name
    except errors.LocalEntryNotFoundError:  # the Hub was not reached
        raise
    except errors.EntryNotFoundError:
        return None


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    with ExitStack() as restore:
        if not are_progress_bars_disabled():
            disable_progress_bars()
            restore.callback(enable_progress_bars)
        yield


@contextmanager
def _explaining(repository: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.RevisionNotFoundError:
        raise ForedraftError(
            f"{repository} has no revision {revision!r}. Name a branch, a tag or a commit that is listed at "
            f"https://huggingface.co/{repository}/tree/main."
        ) from None
    except errors.GatedRepoError:
        raise ForedraftError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, then run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ForedraftError(
            f"{repository} is neither a folder nor a model on the Hugging Face Hub. Check the spelling, or run "
            "`hf auth login` if it is private."
        ) from None
    except Exception as error:  # the client's transport errors differ between its versions
        cause, remedy = _diagnose(error, revision)
        raise ForedraftError(
            f"{repository} is not a folder, and can't be downloaded from the Hugging Face Hub: {cause}. {remedy}, or "
            "name a local checkpoint folder."
        ) from None


def _diagnose(error: BaseException, revision: str | None) -> tuple[str, str]:
    """Returns the cause of a failed download and a remedy, as phrases for the error message.

    The Hub's client reports most failures as a miss in its cache, with the real failure as `__cause__`.
    """
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set, and its files are not all in the cache", "Unset that"
    if status := getattr(getattr(error, "response", None), "status_code", None):
        if status in (401, 403):
            return f"access was refused (HTTP {status})", "Check the name, and that `hf auth login` has a token for it"
        if status == 404:  # a mirror doesn't say what it lacks
            what = "no such model" + (f", or no revision {revision!r} of it" if revision else "")
            return f"the server has {what} (HTTP 404)", "Check the spelling"
        return f"the server answered HTTP {status}", "Check the name, try again later"
    cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    return cause, "Check the network, any proxy and the free disk space"
