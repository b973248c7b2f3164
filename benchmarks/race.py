"""Our weight formats against the quantisations of llama.cpp and ik_llama.cpp: KL from the f32 model, and speed.

`files` and `quality` time nothing, and keep what they have done. `speed` needs an idle machine.
"""

import argparse
import random
import statistics
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from common import (
    THREADS,
    column,
    interleaved,
    mean_kl,
    median,
    print_row,
    random_prompts,
    ratio,
    text_windows,
    work_folder,
)
from ik_peer import SETTINGS, IkPeer

from bypath.checkpoint.source import find_folder
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.engine.runtime import Runtime
from bypath.evaluate.speed import read_bandwidth, time_requests
from bypath.evaluate.stickiness import FullScoring
from bypath.files import digest_of, read_json, write_json

PEER_TYPES = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_KS")
SHARED_TYPES = PEER_TYPES[:4]  # llama.cpp runs the same files
WINDOW = 512  # of which ik_llama.cpp scores the second half, and so does everybody here
PROMPT, STEPS, WARMING_TOKENS = 256, 32, 32
WRONG_LOSS = 6  # nats; any model here does far better


class Race:
    def __init__(self, arguments):
        self.arguments, self.model, self.name = arguments, arguments.model, arguments.model.rpartition("/")[2]
        self.figures = read_json(arguments.out).get(self.name, {}) if arguments.out.exists() else {}

    def ours(self):
        """By label, how to open each."""
        opened = {}
        for each in self.arguments.weights:
            if Path(each).is_dir():
                label = f"{read_json(Path(each, 'config.json'))['quantised']}, calibrated"
                opened[f"Bypath {label}"] = partial(Runtime, each, threads=self.arguments.threads)
            else:
                opened[f"Bypath {each}"] = partial(Runtime, self.model, each, self.arguments.threads)
        return opened

    def peer(self, kind):
        return IkPeer(self.arguments.programs, self.model, kind, self.arguments.calibration, self.arguments.threads)

    def files(self):
        windows, logprobs = self.peer("Q8_0").logprobs(self._text(), 1, WINDOW)
        if (loss := -logprobs[0, range(WINDOW // 2 - 1), windows[0][WINDOW // 2 + 1 :]].mean()) > WRONG_LOSS:
            raise SystemExit(f"The peer's loss is {loss:.1f}, so it computes this model wrongly.")
        for kind in PEER_TYPES:
            self.peer(kind)

    def quality(self):
        """The peer cuts the text into windows, and all the others score those very ids."""
        text, count = self._text(), self.arguments.windows
        windows, first = self.peer("Q8_0").logprobs(text, count, WINDOW)
        exact = work_folder() / f"{self.name}.{digest_of(windows)[:16]}.npy"
        if not exact.exists():
            np.save(exact, _logprobs(partial(Runtime, self.model, "f32", self.arguments.threads), windows))
        scorers = {label: partial(_logprobs, open_, windows) for label, open_ in self.ours().items()}
        for kind in PEER_TYPES:
            scorers[f"ik_llama.cpp {kind}"] = lambda kind=kind: self.peer(kind).logprobs(text, count, WINDOW)[1]
        scorers["ik_llama.cpp Q8_0"] = lambda: first
        for label, scorer in scorers.items():
            if "kl" not in self.figures.get(label, {}):
                kls = list(map(mean_kl, np.load(exact), scorer()))
                self._keep(label, kl=statistics.fmean(kls), window_kls=kls)
                print_row(label, f"{statistics.fmean(kls):.4f}")

    def speed(self):
        """Everybody decodes random tokens, as the peers' own benchmark does."""
        from llama_peer import LlamaPeer

        runtimes = {label: open_() for label, open_ in self.ours().items()}
        vocab, draw = next(iter(runtimes.values())).spec.vocab, random.Random(0)
        (prompt,), sample = random_prompts(1, PROMPT, vocab), lambda logits: draw.randrange(vocab)
        contenders = {("memory", 0): partial(read_bandwidth, THREADS)}
        for label, runtime in runtimes.items():
            contenders[label, 0] = partial(_warmed, partial(_time_ours, runtime), prompt, sample)
        for kind in SHARED_TYPES:
            peer = LlamaPeer(self.peer(kind).path, PROMPT + STEPS + 1)
            contenders[f"llama.cpp {kind}", 0] = partial(_warmed, peer.time, prompt, sample)
        for kind, setting in product(PEER_TYPES, SETTINGS):
            contenders[f"ik_llama.cpp {kind}", setting] = partial(self.peer(kind).time_one, PROMPT, STEPS, *setting)
        runs = interleaved(contenders, self.arguments.rounds, warm_up=False)
        memory = runs.pop(("memory", 0))
        for label in dict(runs.keys()):
            variants = [rounds for (name, _), rounds in runs.items() if name == label]
            for measure in ("decode", "prefill"):
                self._keep(label, **{measure: column(max(variants, key=partial(median, name=measure)), measure)})
            if label in runtimes:
                shares = [run.step_bytes * run.decode / rate for run, rate in zip(variants[0], memory)]
                self._keep(label, bandwidth=statistics.median(shares), bytes=runtimes[label].backend.weight_bytes.total)
            else:
                kind = label.split()[1]
                self._keep(
                    label, bytes=self.peer(kind).path.stat().st_size, kl=self.figures[f"ik_llama.cpp {kind}"]["kl"]
                )

    def table(self):
        print_row("Weights", "MB", "KL", "Prefill", "Decode", "Of the bandwidth")
        for label, row in sorted(self.figures.items()):
            rates = f"{statistics.median(row['prefill']):.0f}", f"{statistics.median(row['decode']):.1f}"
            share = f"{row['bandwidth']:.0%}" if "bandwidth" in row else ""
            print_row(label, f"{row['bytes'] / 1e6:,.0f}", f"{row['kl']:.4f}", *rates, share)
        print_row("ik_llama.cpp", "Our fastest with no higher KL", "Decode ratio")
        ours = {label: row for label, row in self.figures.items() if label.startswith("Bypath")}
        for kind in PEER_TYPES:
            theirs = self.figures[f"ik_llama.cpp {kind}"]
            as_good = [label for label, row in ours.items() if row["kl"] <= theirs["kl"]]
            best = max(as_good, key=lambda label: statistics.median(ours[label]["decode"]), default=None)
            print_row(kind, best or "none", ratio(ours[best]["decode"], theirs["decode"]) if best else "")

    def _text(self):
        """Spans from all over the text, as a file."""
        path, folder = work_folder() / f"{self.name}.windows.txt", find_folder(self.model)
        spans = text_windows(folder, self.arguments.text, self.arguments.windows + 1, WINDOW).tolist()
        path.write_text("".join(read_tokenizer(folder).decode_batch(spans)), encoding="utf-8")
        return path

    def _keep(self, label, **figures):
        self.figures.setdefault(label, {}).update(figures)
        stored = read_json(self.arguments.out) if self.arguments.out.exists() else {}
        write_json(self.arguments.out, stored | {self.name: self.figures})


def _time_ours(runtime, prompt, steps, sample):
    return time_requests(runtime, [prompt], steps, sample=sample)


def _warmed(time, prompt, sample):
    """As ik_llama.cpp's benchmark warms up for each run. Mapped weights may have been paged out since their turn."""
    time(prompt[:WARMING_TOKENS], 1, sample)
    return time(prompt, STEPS, sample)


def _logprobs(open_runtime, windows):
    runtime, found = open_runtime(), []
    for ids in windows:
        runtime.finish([request := FullScoring(ids[: WINDOW // 2 + 1], ids[WINDOW // 2 + 1 :])])
        found.append(np.stack(request.distributions).astype(np.float32))
    return np.stack(found)


PARTS = ("files", "quality", "speed", "table")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder with ik_llama.cpp's programs")
    parser.add_argument("model")
    parser.add_argument("weights", nargs="+", help="formats, or folders that `bypath quantize` wrote")
    parser.add_argument(
        "--calibration", type=Path, required=True, help="the text that those folders were calibrated on"
    )
    parser.add_argument("--text", type=Path, required=True, help="WikiText-2's wiki.test.raw")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_suffix(".json"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--windows", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=THREADS)
    race = Race(parser.parse_args())
    for part in race.arguments.parts:
        getattr(race, part)()
