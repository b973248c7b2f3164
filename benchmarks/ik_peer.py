"""Drives ik_llama.cpp, and llama.cpp for its speed, through the programs of an installed copy."""

import json
import math
import re
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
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
TURN_SECONDS = 0.2  # the speed of memory on a shared machine drifts from one second to the next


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


def sweep(programs, path, setting, length, steps, take_turn):
    """The rates of reading a prompt of so many random tokens and of decoding after it, and what `take_turn` returned.

    While it decodes, the peer is stopped again and again for `take_turn` to run, and those pauses come off its clock.
    """
    pauses, last = [], length // BATCH
    with _sweeping(programs, path, setting, length + BATCH, steps) as (process, rows):
        while len(rows) <= last and process.poll() is None:
            time.sleep(TURN_SECONDS)
            if len(rows) == last and time.perf_counter() > rows[-1]["printed_at"] + TURN_SECONDS:
                process.suspend()
                try:
                    start, result = time.perf_counter(), take_turn()
                    pauses.append((start, time.perf_counter(), result))
                finally:
                    process.resume()
    # A row decodes first, and then reads a batch. The pauses of the last row's batch count for neither engine.
    decoded_at = rows[last - 1]["printed_at"] + rows[last]["t_tg"]
    pauses = [(end - start, result) for start, end, result in pauses if (start + end) / 2 < decoded_at]
    seconds = rows[last]["t_tg"] - sum(pause for pause, _ in pauses)
    return Rates(length / sum(row["t_pp"] for row in rows[:last]), steps / seconds), [result for _, result in pauses]


def upstream_rates(programs, path, setting, length, steps, take_turn):
    """As `sweep`, for llama.cpp itself. Its llama-bench does not say when it decodes, so the turns come after it."""
    rates = []
    for test in (("-p", length, "-n", 0), ("-p", 0, "-n", steps, "-d", length)):
        flags = "-m", path.resolve(), "-t", THREADS, "-r", 1, "-o", "json", *test, *setting.split()
        printed = subprocess.check_output([programs / "llama-bench", *map(str, flags)], stderr=subprocess.DEVNULL)
        rates.append(json.loads(printed)[0]["avg_ts"])
    return Rates(*rates), [take_turn() for _ in range(math.ceil(steps / rates[1] / TURN_SECONDS))]


def from_disk(programs, path, setting, steps):
    """One batch and some decoding, after a batch that warms it up; and the bytes read for a decoded token."""
    samples = []
    with _sweeping(programs, path, setting, BATCH, steps) as (process, rows), suppress(psutil.Error):
        while process.poll() is None:
            samples.append((time.perf_counter(), process.io_counters().read_bytes))
            time.sleep(0.1)
    (row,) = rows
    end = row["printed_at"] - row["t_pp"]  # it decodes first
    before, after = np.interp([end - row["t_tg"], end], *zip(*samples))
    return {"prefill": row["speed_pp"], "decode": row["speed_tg"], "read": (after - before) / steps}


@contextmanager
def _sweeping(programs, path, setting, context, steps):
    """Yield llama-sweep-bench's process, and a list that gains each of its rows as that is printed."""
    flags = f"-t {THREADS} -c {context} -n {steps} --no-warmup --warmup-batch --output-format jsonl {setting}"
    command, lines, rows = [programs.resolve() / "llama-sweep-bench", "-m", path.resolve(), *flags.split()], [], []
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}

    def read():
        for line in process.stdout:
            lines.append(line)
            if line.startswith('{"n_kv_max'):
                rows.append(json.loads(line) | {"printed_at": time.perf_counter()})

    with psutil.Popen(command, cwd=work_path(""), **streams) as process:
        (reader := threading.Thread(target=read)).start()
        yield process, rows
        reader.join()
    if process.returncode:
        raise SystemExit(f"llama-sweep-bench {setting} failed:\n{''.join(lines[-6:])}")
