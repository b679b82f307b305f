"""Running Optimum's exporter. The only module that imports torch and transformers, and only when it is called."""

import logging
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from ...engines.backend import Floats
from ...errors import ForedraftError, install_hint
from ..checkpoint.reader import Checkpoint
from ..layers.rope import rope_section
from ..refusals import needs_remote_code

_TASK = "text-generation-with-past"


def require_support(checkpoint: Checkpoint) -> None:
    """Raises ForedraftError if Optimum is missing or can't export this architecture. It needs no weights."""
    if not (find_spec("optimum") and find_spec("optimum.exporters") and find_spec("optimum.exporters.onnx")):
        raise ForedraftError(
            f"`--via optimum` needs the optimum-onnx package. {install_hint('optimum')} It holds transformers below "
            "version 5, so it may need an environment of its own."
        )
    with _calling():
        import optimum.exporters.onnx.model_configs  # noqa: F401  (fills the table below)
        import transformers
        from optimum.exporters.tasks import TasksManager

    model_type = str(checkpoint.outer_config.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING and checkpoint.outer_config.get("auto_map"):
        raise needs_remote_code(model_type)
    known = [
        name
        for name in transformers.CONFIG_MAPPING.keys()  # noqa: SIM118  (a lazy mapping)
        if _TASK in TasksManager._SUPPORTED_MODEL_TYPE.get(name, {}).get("onnx", ())
    ]
    if model_type not in known:
        raise ForedraftError(
            f"Optimum can't export the architecture {model_type!r} with past key values. Upgrade optimum-onnx, or "
            f"choose one of: {', '.join(sorted(known))}."
        )


def older_spelling(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config's `rope_parameters` as the settings that transformers 4 reads.

    Optimum needs that version, which silently ignores the `rope_parameters` that version 5 writes.
    """
    given = config.get("rope_parameters")
    if not isinstance(given, dict):
        return {}
    if any(isinstance(value, dict) for value in given.values()):
        raise ForedraftError(
            "its `rope_parameters` differ by type of layer, which the transformers that Optimum needs can't read. "
            "Name a copy of the checkpoint that transformers 4 saved."
        )
    section = rope_section({"rope_parameters": given})
    theta = section.pop("rope_theta", None)
    share = section.pop("partial_rotary_factor", None)
    spelled = {"rope_theta": theta, "rotary_emb_base": theta, "partial_rotary_factor": share, "rotary_pct": share}
    scaling = None if section["rope_type"] == "default" else section
    return {name: value for name, value in spelled.items() if value is not None} | {"rope_scaling": scaling}


def trace(checkpoint: Checkpoint, folder: Path, sample: Sequence[int]) -> Floats:
    """Writes Optimum's files to `folder`, and returns transformers' own logits for `sample`."""
    with _calling():
        import torch
        import transformers
        from optimum.exporters.onnx import onnx_export_from_model

        settings = checkpoint.outer_config
        if transformers.__version__.startswith("4."):
            settings = settings | older_spelling(settings)
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings | {"use_cache": True})
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            config=config,
            torch_dtype=torch.float32,
            attn_implementation="eager",
            trust_remote_code=False,
            output_loading_info=True,
        )
        if missing := loading["missing_keys"]:  # transformers has filled them with random numbers
            raise ForedraftError(
                f"it has no tensor {min(missing)}, which its config.json calls for. Check that the config belongs to "
                "these weights, and that every shard is there."
            )
        with torch.no_grad(), threadpool_limits(1):  # on more threads, the last bits depend on how many
            expected: Floats = model(torch.tensor([sample])).logits[0].numpy()
        model.config.name_or_path = str(folder)  # where Optimum looks for a tokenizer to copy, which is not needed
        onnx_export_from_model(model, folder, task=_TASK, do_validation=False)
    return expected


@contextmanager
def _calling() -> Iterator[None]:
    """A context for calls to Optimum, which turns failures into ForedraftError and silences warnings.

    Those warn that a trace may not generalize, and the result is checked for that.
    """
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (ForedraftError, MemoryError):
        raise
    except Exception as error:  # three libraries, with no common base class
        cause = textwrap.shorten(str(error) or type(error).__name__, 300).rstrip(".")
        raise ForedraftError(
            f"Optimum failed ({cause}). Check that this environment's transformers can load the checkpoint, and that "
            "there is free memory and disk space of twice its size in float32."
        ) from error
    finally:
        logging.disable(before)
