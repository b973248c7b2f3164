"""What the benchmarks share: interleaved runs, ratios with their spread, and random models of a given shape."""

import statistics
from pathlib import Path

import numpy as np

import bypath
from bypath.cache import cache_folder
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.data.sources import find_sources

THREADS = 2
SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M-Instruct"
MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
RANDOM_SHAPE = {
    **{"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 16, "tie_word_embeddings": False},
    **{"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64},
    **{"scale_residual_init": True, "embedding_scale": 50.0},  # so that routes follow the tokens and do not drift
}


def interleaved(contenders, rounds, warm_up=True):
    """Run each in turn, again and again, so that all meet the same noise. A round to warm up does not count."""
    results = [{name: run() for name, run in contenders.items()} for _ in range(warm_up + rounds)][warm_up:]
    return {name: [result[name] for result in results] for name in contenders}


def ratio(ours, theirs):
    """The median of the rounds' ratios, and their range."""
    ratios = [a / b for a, b in zip(ours, theirs)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def median(runs, name):
    return statistics.median(column(runs, name))


def column(runs, name):
    return [getattr(run, name) for run in runs]


def random_prompts(count, length, vocab):
    return np.random.default_rng(0).integers(vocab, size=(count, length)).tolist()


def text_windows(folder, path, count, size):
    """[count, size] ids, spread evenly over a text file."""
    ids = read_tokenizer(folder).encode(path.read_text("utf-8")).ids
    stride = (len(ids) - size) // count
    return np.array([ids[number * stride :][:size] for number in range(count)])


def add_text_arguments(parser, windows):
    parser.add_argument("--prose", nargs="+", required=True, help="text files")
    parser.add_argument("--maths", required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--windows", type=int, default=windows, help="of each kind of text")


def text_samples(folder, arguments, size):
    """Windows of prose, maths and code, spread evenly over each. The code is Python's own library."""
    kinds = {"prose": (arguments.prose, ()), "maths": ([arguments.maths], ("question", "answer")), "code": ([], ())}
    tokenizer, samples = read_tokenizer(folder), {}
    for name, (data, columns) in kinds.items():
        text = "".join(piece.text for source in find_sources(data, columns) for piece in source.pieces())
        starts = np.linspace(0, len(text), arguments.windows + 2, dtype=int)[1:-1]
        samples[name] = [tokenizer.encode(text[start:][: 20 * size]).ids[:size] for start in starts]
    return samples


def mean_kl(wanted, found):
    """Of [positions, vocab] logprobs."""
    return float((np.exp(wanted) * (wanted - found)).sum(1).mean())


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def work_folder() -> Path:
    folder = cache_folder("benchmarks")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def random_model(name, **fields):
    """A saved model of hidden size 768 and 16 layers. Its depth routers are set to run their capacity."""
    folder = work_folder() / name
    if (folder / "config.json").exists():
        return folder
    import torch

    torch.manual_seed(0)
    model = bypath.BypathForCausalLM(bypath.BypathConfig(**RANDOM_SHAPE | fields)).eval()
    if routers := model.model.depth_routers():
        with torch.no_grad():
            ids = torch.tensor(random_prompts(4, 512, model.config.vocab_size))
            for layer, route in model.model(ids, depth_rule="top_k").routes.items():
                routers[layer].track(route.scores.flatten(), rate=1)
    model.bfloat16().save_pretrained(folder)
    return folder


def expert_model(experts):
    """Half of the FFN is shared, and a plan's two experts are the other half."""
    fields = {"intermediate_size": 1024, "expert_intermediate_size": 512, "experts_per_plan": 2}
    return random_model(f"experts-{experts}", num_experts=experts, **fields)
