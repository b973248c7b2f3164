"""ik_llama.cpp as a peer, through the programs of an installed copy."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from common import THREADS, work_folder

from bypath.export.run import export

MERGING = ("-mqkv", "-muge")  # off by default: one matrix for q, k and v, and one for gate and up


class Rates(NamedTuple):
    prefill: float
    decode: float


class IkPeer:
    def __init__(self, programs: Path, source, quantisation):
        """`programs` is the folder with llama-quantize, llama-bench and llama-batched-bench."""
        self.programs, name = programs, source.rpartition("/")[2]
        self.path, whole = (work_folder() / f"{name}.{kind}.gguf" for kind in (f"ik-{quantisation}", "f16"))
        if not self.path.exists():
            if not whole.exists():
                export(source, "gguf", whole, None, False, "f16")
            self._run("llama-quantize", whole, self.path, quantisation)

    def time_one(self, prompt_tokens, steps, merged):
        """A prompt of random tokens, and then random tokens one at a time."""
        tests = ["-p", prompt_tokens, "-n", 0, "-gp", f"{prompt_tokens},{steps}", "-r", 1, "-o", "json"]
        flags = [part for flag in MERGING for part in (flag, int(merged))]
        printed = self._run("llama-bench", "-m", self.path, "-t", THREADS, "-rtr", 1, *flags, *tests)
        return Rates(*map(float, re.findall(r'"avg_ts": ([\d.]+)', printed)))

    def time_batch(self, requests, prompt_tokens, steps, merged):
        """Every token is id 0, which is all that this program feeds. So all the requests run the same experts."""
        shape = ["-npp", prompt_tokens, "-ntg", steps, "-npl", requests, "-c", requests * (prompt_tokens + steps) + 256]
        flags = MERGING if merged else ()
        printed = self._run("llama-batched-bench", "-m", self.path, "-t", THREADS, "-rtr", *flags, *shape)
        rows = [line.strip("| ").split("|") for line in printed.splitlines() if line.startswith("|")]
        figures = {name.strip(): float(value) for name, value in zip(rows[0], rows[-1], strict=True)}
        return Rates(figures["S_PP t/s"], figures["S_TG t/s"])

    def _run(self, program, *arguments):
        command = [self.programs / program, *map(str, arguments)]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
