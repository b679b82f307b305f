"""Running a model in numpy as it is exported, for quantization's statistics and `verify`'s reference logits."""
