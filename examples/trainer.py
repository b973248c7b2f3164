"""Fine-tune on a file's lines with transformers' Trainer: python examples/trainer.py MODEL TEXT OUT"""

import sys

from datasets import load_dataset
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, Trainer, TrainingArguments

import bypath

source, text, out = sys.argv[1:]
model, tokenizer = bypath.load(source), AutoTokenizer.from_pretrained(source)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

# A plan reads the first `plan_prefix` tokens of a row, and only what follows them is scored.
rows = load_dataset("text", data_files=text, split="train").batch(16)
rows = rows.map(lambda row: tokenizer("\n".join(row["text"]), truncation=True, max_length=64))
rows = rows.train_test_split(0.1, seed=0)

trainer = Trainer(
    model,
    TrainingArguments(out, max_steps=10),
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    rows["train"],
    rows["test"],
    processing_class=tokenizer,
)
trainer.train()
print(trainer.evaluate())
trainer.save_model()
