"""The image encoders that are exported: one file each, and one row in `VISION_FAMILIES`."""

from .family import VisionFamily
from .gemma3 import Gemma3Vision
from .gemma4 import Gemma4Vision
from .gemma4_unified import Gemma4UnifiedVision
from .qwen3_vl import Qwen3VlVision, Qwen35Vision
from .smolvlm import SmolVlmVision

# By the `model_type` of the whole checkpoint.
VISION_FAMILIES: dict[str, type[VisionFamily]] = {
    "gemma3": Gemma3Vision,
    "gemma4": Gemma4Vision,
    "gemma4_unified": Gemma4UnifiedVision,
    "idefics3": SmolVlmVision,
    "qwen3_5": Qwen35Vision,
    "qwen3_5_moe": Qwen35Vision,
    "qwen3_vl": Qwen3VlVision,
    "smolvlm": SmolVlmVision,
}
