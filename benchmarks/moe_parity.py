"""A real MoE at f32 against transformers, and a server at half its experts against lone requests."""

import argparse
from concurrent.futures import ThreadPoolExecutor

import openai
import torch
from common import MOE, THREADS, print_row
from server_process import serving
from transformers import AutoModelForCausalLM

import bypath
from bypath.engine.runtime import Runtime

TOKENS = 64
TOPICS = ["tides", "binary search", "bread", "prime numbers", "volcanoes", "chess", "inflation", "bees"]


def against_transformers(model):
    with bypath.Engine(model, "f32", THREADS) as engine:
        prompt = engine.chat_prompt([{"role": "user", "content": f"Explain {TOPICS[0]} in detail."}])
        (done,) = engine.generate([prompt], TOKENS, ignore_eos=True, logprobs=0)
    stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():  # if each of our tokens is its likeliest, its greedy text is ours
        logprobs = stock(torch.tensor([prompt + done.token_ids[:-1]])).logits[0, -TOKENS:].log_softmax(-1)
    gap = max(abs(ours[token] - theirs[token]) for token, ours, theirs in zip(done.token_ids, done.logprobs, logprobs))
    print_row(f"The same {TOKENS} greedy tokens", logprobs.argmax(1).tolist() == done.token_ids)
    print_row("The largest gap in a logprob", f"{gap:.1e}")


def served_together(model, stickiness):
    layout = Runtime(model).backend.runner.model.layout
    half = layout.expert_count * layout.expert_bytes // 2 // 10**6
    with serving(model, "--expert-mb", half, "--stickiness", stickiness) as (_, port):
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")

        def answer(topic):
            messages = [{"role": "user", "content": f"Explain {topic}."}]
            found = client.chat.completions.create(model=model, messages=messages, max_tokens=24, seed=0, logprobs=True)
            return found.choices[0].logprobs.content

        with ThreadPoolExecutor(len(TOPICS)) as clients:
            together = list(clients.map(answer, TOPICS))
        print_row(
            f"Eight clients get their lone tokens and logprobs, at stickiness {stickiness}",
            together == list(map(answer, TOPICS)),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MOE)
    arguments = parser.parse_args()
    for stickiness in (0, 0.2):
        served_together(arguments.model, stickiness)
    against_transformers(arguments.model)
