"""Saves a checkpoint of random weights, with the draft's tokenizer. Usage: random_checkpoint.py FOLDER CONFIG_JSON"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from workload import DRAFT


def write_random(folder: Path, config: dict[str, Any]) -> Path:
    """In another process, so that this one stays small: a child's peak memory starts from its parent's."""
    subprocess.run([sys.executable, __file__, folder, json.dumps(config)], check=True)
    return folder


if __name__ == "__main__":
    import transformers

    transformers.set_seed(0)
    described = transformers.AutoConfig.for_model(**json.loads(sys.argv[2]))
    transformers.AutoModelForCausalLM.from_config(described, dtype="bfloat16").save_pretrained(sys.argv[1])
    transformers.AutoTokenizer.from_pretrained(DRAFT).save_pretrained(sys.argv[1])
