"""A mixture of experts in part of its memory: the peak, the bytes read from disk, and what stickiness costs in KL."""

import argparse
import inspect
import json
import statistics
from pathlib import Path

from harness import MOE, THREADS, Table, new_parser, run_bypath, text_windows

from bypath.engine.runtime import Runtime
from bypath.evaluate.stickiness import bytes_read_decoding, summed_kl

PROMPT = 128
CASES = ["608:0", "608:0.1", "608:0.2", "304:0", "304:0.2", "61:0"]  # Granite has 1,214 MB of experts at int8


def read_texts(arguments):
    problems = map(json.loads, arguments.maths.read_text("utf-8").splitlines())
    return {
        "prose": arguments.prose.read_text("utf-8"),
        "maths": "\n\n".join(f"{problem['question']}\n{problem['answer']}" for problem in problems),
        "code": "".join(map(inspect.getsource, (argparse, inspect, statistics))),
    }


def generate(model, prompt, *flags):
    """In a new process, so that the peak memory is this case's alone."""
    flags = "--max-new-tokens", 32, "--ignore-eos", "--threads", THREADS, *flags
    return run_bypath("generate", model, "--prompt", prompt, *flags)


def measure(runtime, windows, stickiness):
    """For each token after the prompt: the KL from the exact model, and the MB of experts that decoding reads."""
    scored = len(windows[0]) - PROMPT
    kl = statistics.fmean(summed_kl(runtime, window, PROMPT) for window in windows) if stickiness else 0
    read = statistics.fmean(bytes_read_decoding(runtime, window, PROMPT, stickiness) for window in windows)
    return kl / scored, read / (scored - 1) / 1e6


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("--prose", type=Path, required=True, help="a text file")
    parser.add_argument("--maths", type=Path, required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--model", default=MOE)
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="MB:STICKINESS")
    parser.add_argument("--windows", type=int, default=2, help="of each kind of text")
    parser.add_argument("--new-tokens", type=int, default=128)
    arguments = parser.parse_args()
    model, texts, size = arguments.model, read_texts(arguments), PROMPT + arguments.new_tokens
    samples = [text_windows(model, text, arguments.windows, size) for text in texts.values()]
    prompt, kinds = texts["prose"][:2000], " / ".join(texts)
    generate(model, prompt)  # packs the weights if need be, which must not count in the peak
    whole = generate(model, prompt)
    headings = "Expert cache, MB", "Stickiness", "Peak memory, MB", f"MB read a token: {kinds}", f"KL: {kinds}"
    table = Table("experts", arguments, *headings)
    table.add("No limit", 0, f"{whole['peak_mb']:,.0f}", "0", "0", peak_mb=whole["peak_mb"])
    for case in arguments.cases:
        megabytes, stickiness = map(json.loads, case.split(":"))
        limited = generate(model, prompt, "--expert-mb", megabytes, "--stickiness", stickiness)
        assert stickiness or limited["token_ids"] == whole["token_ids"], "The size of the cache changed the tokens."
        runtime = Runtime(model, threads=THREADS, expert_bytes=megabytes * 10**6, stickiness=stickiness)
        kls, reads = zip(*(measure(runtime, windows, stickiness) for windows in samples))
        cells = (
            " / ".join(f"{read:.0f}" for read in reads),
            " / ".join(f"{kl:.3f}" for kl in kls) if stickiness else "0",
        )
        peak = limited["peak_mb"]
        table.add(megabytes, stickiness, f"{peak:,.0f}", *cells, peak_mb=peak, read_mb=reads, kl=kls)
    table.save()
