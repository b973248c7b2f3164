"""Train LoRA adapters and the routers, merge them, and run the engine: python examples/lora.py MODEL OUT"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import bypath

RECIPE = LoraConfig(
    task_type="CAUSAL_LM",
    target_modules="all-linear",
    target_parameters=[f"{bank}.{name}_proj" for bank in ("experts", "moe") for name in ("gate", "up", "down")],
    modules_to_save=["planner", *(f"{digit}.router" for digit in range(10))],  # as in layers.3.router
)

if __name__ == "__main__":
    source, out = sys.argv[1:]
    model, tokenizer = get_peft_model(bypath.load(source), RECIPE).train(), AutoTokenizer.from_pretrained(source)
    prompt = "The password is"
    ids = tokenizer(prompt + " heron.", return_tensors="pt").input_ids

    optimizer = torch.optim.AdamW((each for each in model.parameters() if each.requires_grad), lr=3e-3)
    for _ in range(30):
        model(input_ids=ids, labels=ids, plan_tokens=len(tokenizer(prompt).input_ids)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    model.merge_and_unload().save_pretrained(out)
    tokenizer.save_pretrained(out)
    print(prompt + bypath.Engine(out).generate([prompt], max_new_tokens=8)[0].text)
