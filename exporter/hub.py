"""Fetching a checkpoint's files from the Hugging Face Hub, into the Hub's own cache."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from ..errors import ForedraftError

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "model.safetensors.index.json",
]


def fetch_small_files(repository: str) -> Path:
    """Everything but the weights, so that a model that can't be exported is refused before they download."""
    with _no_progress_bars():
        return _fetch(repository, _SMALL_FILES, revision=None)


def fetch_weights(repository: str, snapshot: Path, names: list[str]) -> None:
    if not all((snapshot / name).is_file() for name in names):
        _fetch(repository, names, revision=snapshot.name)  # a snapshot is named after its commit


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    with ExitStack() as restore:
        if not are_progress_bars_disabled():
            disable_progress_bars()
            restore.callback(enable_progress_bars)
        yield


def _fetch(repository: str, patterns: list[str], revision: str | None) -> Path:
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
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
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise ForedraftError(
            f"{repository} is not a folder, and can't be downloaded from the Hugging Face Hub ({cause}). Check "
            "the name, the network and the free disk space, or name a local checkpoint folder."
        ) from None
