"""What quantisation costs: perplexity on the same windows in each of our formats and in llama.cpp's."""

import argparse
import math
import statistics
from pathlib import Path

from common import SMALL, THREADS, print_row, text_windows

import bypath
from bypath.checkpoint.source import find_folder
from bypath.data.corpus import PROMPT_TOKENS
from bypath.evaluate.scoring import WINDOW_TOKENS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="WikiText-2's wiki.test.raw")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--formats", nargs="+", default=["f32", "int8", "int4", "Q8_0", "Q4_0"])
    arguments = parser.parse_args()
    windows = text_windows(find_folder(arguments.model), arguments.text, arguments.windows, WINDOW_TOKENS).tolist()

    print_row("Weights", "Perplexity", f"Above {arguments.formats[0]}", "Standard error")
    first = None
    for name in arguments.formats:
        if name.startswith("Q"):
            from llama_peer import LlamaPeer, gguf_file

            scorer = LlamaPeer(gguf_file(arguments.model, name), WINDOW_TOKENS)
        else:
            scorer = bypath.Engine(arguments.model, name, THREADS)
        losses = [-statistics.fmean(scorer.score(ids[:PROMPT_TOKENS], ids[PROMPT_TOKENS:])) for ids in windows]
        first = first or losses
        gaps = [loss - base for loss, base in zip(losses, first)]
        above, error = math.expm1(statistics.fmean(gaps)), statistics.stdev(gaps) / math.sqrt(len(gaps))
        print_row(name, f"{math.exp(statistics.fmean(losses)):.2f}", f"{above:.2%}", f"{error:.2%}")
