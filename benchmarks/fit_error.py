"""What `bypath fit` says of a model, beside the peak and the speed of a real run."""

import json
import random
import subprocess
import sys
from pathlib import Path

from harness import THREADS, Table, new_parser, run_bypath, short_name, watch_memory

from bypath.checkpoint.source import open_source
from bypath.evaluate.fit import SHORT_CHAT_TOKENS

NEW_TOKENS = 32
RUN = """
import json, sys, bypath
model, memory, prompt = json.load(sys.stdin)
engine = bypath.Engine(model, threads={threads}, memory_bytes=memory, draft=None)
ids = engine._encoder.encode(prompt)[:{length}]
stats = engine.generate([ids], {new}, 1.0, 0, ignore_eos=True)[0].stats
print((stats["new_tokens"] - 1) / stats["decode_seconds"])
"""


def real_run(model, memory, prompt):
    script = RUN.format(threads=THREADS, length=SHORT_CHAT_TOKENS - NEW_TOKENS, new=NEW_TOKENS)
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        with process.stdin:
            process.stdin.write(json.dumps([model, memory, prompt]).encode())
        return watch_memory(process), float(process.stdout.read())


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("cases", nargs="+", metavar="MODEL[@MB]", help="with a limit on memory after the @")
    parser.add_argument("--text", type=Path, required=True, help="for the prompt. With no tokenizer it is random ids")
    arguments = parser.parse_args()
    headings = "Peak, MB: fit / run", "Error", "Decode: fit / run", "Ratio"
    table, draw = Table("fit_error", arguments, "Model", "Limit, MB", *headings), random.Random(0)
    for model, _, megabytes in (case.partition("@") for case in arguments.cases):
        has_tokenizer = (open_source(model) / "tokenizer.json").is_file()
        prompt = (
            arguments.text.read_text("utf-8")[:8000] if has_tokenizer else [draw.randrange(10**5) for _ in range(2000)]
        )
        memory = int(megabytes) * 10**6 if megabytes else None
        real_run(model, memory, prompt[:1])  # it compiles and packs, which a later run need not
        said = run_bypath("fit", model, "--threads", THREADS, *[f"--memory={megabytes}MB"] * bool(megabytes))
        (peak, rate), (said_peak, said_rate) = (
            real_run(model, memory, prompt),
            (said["peak_bytes"], said["decode_tokens_per_second"]),
        )
        cells = (
            f"{said_peak / 1e6:,.0f} / {peak / 1e6:,.0f}",
            f"{said_peak / peak - 1:+.0%}",
            f"{said_rate:.1f} / {rate:.1f}",
        )
        table.add(
            short_name(model), megabytes or "none", *cells, f"{said_rate / rate:.2f}x", fit=said, peak=peak, decode=rate
        )
    table.settings["cases"] = [short_name(case) for case in arguments.cases]
    table.save()
