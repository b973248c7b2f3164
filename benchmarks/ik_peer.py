"""ik_llama.cpp as a peer, through the programs of an installed copy."""

import re
import subprocess
import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import THREADS, work_folder

from bypath.export.run import export
from bypath.files import atomic_file

CALIBRATION_TOKENS = 16384  # as in `bypath quantize`
MERGING = ("-mqkv", "-muge")  # off by default: one matrix for q, k and v, and one for gate and up
# Whether it repacks the weights as it loads them, and whether it merges. Which is fastest depends on the type and CPU.
SETTINGS = list(product((False, True), repeat=2))


class Rates(NamedTuple):
    prefill: float
    decode: float


class IkPeer:
    def __init__(self, programs: Path, source, quantisation, calibration=None, threads=THREADS):
        """`programs` is the folder with llama-quantize, llama-bench and the like. `calibration` is a text file."""
        self.programs, self.threads, name = programs.resolve(), threads, source.rpartition("/")[2]
        calibration = None if quantisation == "Q8_0" else calibration  # which takes no importance matrix
        kinds = (f"ik-{quantisation}{'-calibrated' * bool(calibration)}.gguf", "f16.gguf", "imatrix")
        self.path, whole, importance = (work_folder() / f"{name}.{kind}" for kind in kinds)
        if self.path.exists():
            return
        if not whole.exists():
            export(source, "gguf", whole, None, False, "f16")
        if calibration and not importance.exists():
            exact = IkPeer(programs, source, "Q8_0", threads=threads).path
            text = ("-f", calibration.resolve(), "-c", 512, "--chunks", CALIBRATION_TOKENS // 512, "--no-ppl")
            with atomic_file(importance) as draft:
                self._run("llama-imatrix", "-m", exact, *text, "-t", threads, "-o", draft)
        with atomic_file(self.path) as draft:
            self._run(
                "llama-quantize",
                *(("--imatrix", importance) if calibration else ()),
                whole,
                draft,
                quantisation,
                threads,
            )

    def logprobs(self, text, count, size):
        """The ids of the text's first windows, and [count, size / 2 - 1, vocab] for the second half of each."""
        with tempfile.NamedTemporaryFile(dir=work_folder()) as file:
            windows = ("-f", text, "-c", size, "-b", size, "--chunks", count)
            self._run(
                "llama-perplexity", "-m", self.path, *windows, "-t", self.threads, "--kl-divergence-base", file.name
            )
            vocab = np.fromfile(file, np.int32, 5)[3]
            ids = np.fromfile(file, np.int32, count * size).reshape(count, size).tolist()
            rows = np.fromfile(file, np.uint16).reshape(count, size // 2 - 1, -1)
        step, least = np.split(rows[..., :4].copy().view(np.float32), 2, -1)  # each row's 16-bit scale
        return ids, rows[..., 4 : 4 + vocab] * step + least

    def time_one(self, prompt_tokens, steps, repacked, merged):
        """A prompt of random tokens, and then random tokens one at a time."""
        tests = ["-p", prompt_tokens, "-n", 0, "-gp", f"{prompt_tokens},{steps}", "-r", 1, "-o", "json"]
        flags = [part for flag in MERGING for part in (flag, int(merged))]
        printed = self._run("llama-bench", "-m", self.path, "-t", self.threads, "-rtr", int(repacked), *flags, *tests)
        return Rates(*map(float, re.findall(r'"avg_ts": ([\d.]+)', printed)))

    def time_batch(self, requests, prompt_tokens, steps, repacked, merged):
        """Every token is id 0, which is all that this program feeds. So all the requests run the same experts."""
        shape = ["-npp", prompt_tokens, "-ntg", steps, "-npl", requests, "-c", requests * (prompt_tokens + steps) + 256]
        flags = ("-rtr",) * repacked + MERGING * merged
        printed = self._run("llama-batched-bench", "-m", self.path, "-t", self.threads, *flags, *shape)
        rows = [line.strip("| ").split("|") for line in printed.splitlines() if line.startswith("|")]
        figures = {name.strip(): float(value) for name, value in zip(rows[0], rows[-1], strict=True)}
        return Rates(figures["S_PP t/s"], figures["S_TG t/s"])

    def _run(self, program, *arguments):
        command = [self.programs / program, *map(str, arguments)]
        return subprocess.run(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=True,
            cwd=work_folder(),
        ).stdout
