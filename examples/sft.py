"""Teach answers with TRL's SFTTrainer, packed and scored on the answers only: python examples/sft.py MODEL OUT"""

import sys

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import bypath

source, out = sys.argv[1:]
# Each plan reads its own prompt, and none of the completion.
sums = [{"prompt": f"What is {a} plus {b}?", "completion": f" It is {a + b}."} for a in range(8) for b in range(8)]

settings = SFTConfig(out, max_steps=10, packing=True, max_length=64, bf16=torch.cuda.is_available())
trainer = SFTTrainer(bypath.load(source), settings, train_dataset=Dataset.from_list(sums))
trainer.train()
trainer.save_model()
