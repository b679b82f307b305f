"""Saves a checkpoint with the draft's shape and tokenizer, and random weights. Usage: useless_draft.py FOLDER"""

import sys

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed
from workload import DRAFT

if __name__ == "__main__":
    set_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(DRAFT)).save_pretrained(sys.argv[1])
    AutoTokenizer.from_pretrained(DRAFT).save_pretrained(sys.argv[1])
