"""Drives ik_llama.cpp, and llama.cpp for its speed, through the programs of an installed copy."""

import json
import re
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np
import psutil
from harness import THREADS, WINDOW, run_bypath, short_name, work_path

CALIBRATION_TOKENS = 16384  # as in `bypath quantize`
# Both are off by default, and whether they help depends on the type and the CPU. -rtr repacks the weights as they load.
# -mqkv merges the matrices for q, k and v, and -muge those for up and gate.
SETTINGS = [f"-rtr {repack} -mqkv {merge} -muge {merge}" for repack, merge in product((0, 1), repeat=2)]
BATCH = 512  # the tokens that it runs at once


class Rates(NamedTuple):
    prefill: float  # tokens a second
    decode: float


class IkPeer:
    def __init__(self, programs, model, quant_type, calibration):
        """Make the GGUF file unless it is there. Every type but Q8_0 gets an importance matrix from `calibration`."""
        self.programs, name = programs.resolve(), f"{short_name(model)}.{calibration.stem}"
        self.path, importance = work_path(f"{name}.{quant_type}.gguf"), work_path(f"{name}.imatrix")
        if self.path.exists():
            return
        if not (f16 := work_path(f"{short_name(model)}.f16.gguf")).exists():
            run_bypath("export", model, "--format", "gguf", "--precision", "f16", "--out", f16)
        temp_path = work_path("unfinished")  # so that an interrupted run leaves nothing that looks whole
        if quant_type != "Q8_0" and not importance.exists():
            q8_0 = IkPeer(programs, model, "Q8_0", calibration).path
            text = "-f", calibration.resolve(), "-c", WINDOW, "--chunks", CALIBRATION_TOKENS // WINDOW, "--no-ppl"
            self._run("llama-imatrix", "-m", q8_0, *text, "-t", THREADS, "-o", temp_path)
            temp_path.rename(importance)
        flags = () if quant_type == "Q8_0" else ("--imatrix", importance)
        self._run("llama-quantize", *flags, f16, temp_path, quant_type, THREADS)
        temp_path.rename(self.path)

    def score(self, text_path, count):
        """The ids of the text's first windows, and [count, WINDOW / 2 - 1, vocab] logprobs of their second halves."""
        with tempfile.NamedTemporaryFile(dir=self.path.parent) as file:
            flags = "-f", text_path, "-c", WINDOW, "-b", WINDOW, "--chunks", count, "--kl-divergence-base", file.name
            self._run("llama-perplexity", "-m", self.path, "-t", THREADS, *flags)
            vocab = np.fromfile(file, np.int32, 5)[3]
            windows = np.fromfile(file, np.int32, count * WINDOW).reshape(count, WINDOW).tolist()
            rows = np.fromfile(file, np.uint16).reshape(count, WINDOW // 2 - 1, -1)
        scale, offset = np.split(rows[..., :4].copy().view(np.float32), 2, -1)  # two floats start each row
        return windows, rows[..., 4 : 4 + vocab] * scale + offset

    def time(self, prompt_tokens, steps, setting):
        """The second of two runs counts, since llama-bench warms up with only one token."""
        tests = "-p", prompt_tokens, "-n", 0, "-gp", f"{prompt_tokens},{steps}", "-r", 2, "-o", "json"
        printed = self._run("llama-bench", "-m", self.path, "-t", THREADS, *setting.split(), *tests)
        prefill, decode = (json.loads(each)[-1] / 1e9 for each in re.findall(r'"samples_ns": (\[.*?\])', printed))
        return Rates(prompt_tokens / prefill, steps / decode)

    def _run(self, program, *arguments):
        command = [self.programs / program, *map(str, arguments)]
        # The programs leave logs in the folder that they run in.
        done = subprocess.run(command, capture_output=True, errors="replace", cwd=self.path.parent, check=False)
        if done.returncode:
            raise SystemExit(f"{program} failed:\n{done.stderr[-2000:]}")
        return done.stdout


def sweep(programs, path, setting, lengths, steps):
    """By length, the rates of reading a prompt of so many random tokens, and of decoding after it."""
    rows = [row for row, _ in _sweep_rows(programs, path, setting, max(lengths) + BATCH, steps)]
    seconds = np.cumsum([row["t_pp"] for row in rows])
    return {each: Rates(each / seconds[each // BATCH - 1], rows[each // BATCH]["speed_tg"]) for each in lengths}


def upstream_rates(programs, path, setting, lengths, steps):
    """As `sweep` gives them, from llama.cpp itself. Its llama-bench warms up first, and draws random tokens."""
    found = {}
    for length in lengths:
        rates = []
        for test in (("-p", length, "-n", 0), ("-p", 0, "-n", steps, "-d", length)):
            flags = "-m", path.resolve(), "-t", THREADS, "-r", 1, "-o", "json", *test, *setting.split()
            printed = subprocess.check_output([programs / "llama-bench", *map(str, flags)], stderr=subprocess.DEVNULL)
            rates.append(json.loads(printed)[0]["avg_ts"])
        found[length] = Rates(*rates)
    return found


def from_disk(programs, path, setting, steps):
    """One batch and some decoding, after a batch that warms it up; and the bytes read for a decoded token."""
    ((row, samples),) = _sweep_rows(programs, path, setting, BATCH, steps)
    times, counts = zip(*samples)
    end = times[-1] - row["t_pp"]  # it decodes first
    before, after = np.interp([end - row["t_tg"], end], times, counts)
    return {"prefill": row["speed_pp"], "decode": row["speed_tg"], "read": (after - before) / steps}


def _sweep_rows(programs, path, setting, context, steps):
    """Each row of llama-sweep-bench, with the times and the bytes read from disk up to it."""
    flags = (
        "-m",
        path.resolve(),
        "-t",
        THREADS,
        "-c",
        context,
        "-n",
        steps,
        "--no-warmup",
        "--warmup-batch",
        "--output-format",
        "jsonl",
    )
    command, samples = [programs.resolve() / "llama-sweep-bench", *map(str, flags), *setting.split()], []
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with subprocess.Popen(command, cwd=work_path(""), **streams) as process:

        def sample():
            with suppress(psutil.Error):
                while process.returncode is None:
                    samples.append((time.perf_counter(), psutil.Process(process.pid).io_counters().read_bytes))
                    time.sleep(0.1)

        threading.Thread(target=sample).start()
        lines = [(line, len(samples)) for line in process.stdout]
    if process.returncode:
        raise SystemExit(f"llama-sweep-bench {setting} failed:\n{''.join(line for line, _ in lines[-6:])}")
    return [(json.loads(line), samples[:count]) for line, count in lines if line.startswith('{"n_kv_max')]
