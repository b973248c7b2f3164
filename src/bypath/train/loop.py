"""The training loop: step until the budget is spent, validating, logging and saving on the way."""

import logging
import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from bypath.checkpoint.tokenizer import read_tokenizer, token_bytes
from bypath.errors import UsageError
from bypath.train.hardware import compile_blocks, find_hardware
from bypath.train.monitor import Monitor
from bypath.train.optimizer import rate_factor
from bypath.train.run_folder import Clock, RunFolder
from bypath.train.settings import Settings
from bypath.train.setup import set_up
from bypath.train.step import Stepper
from bypath.train.validation import routing_warnings, validate, validation_batch

log = logging.getLogger("bypath")

EAGER_ROW_LENGTH = 1024  # past this, keeping the attention weights costs too much memory
SAVE_SECONDS = 300  # without --save-every
COMPILE_MINUTES, COMPILE_FLOPS = 4, 2e13  # a shorter run does not earn back its compilation


class Run:
    def __init__(self, settings: Settings, out: Path, resume: bool = False) -> None:
        self.folder = RunFolder(out)
        self.folder.check_free(resume)
        self.hardware = find_hardware(settings)
        self.setup = set_up(settings)
        self.settings, corpus, batches = self.setup.settings, self.setup.corpus, self.setup.batches
        self.clock = self.folder.read_clock(self.settings, corpus.hashes)
        self.resumed_from = self.clock.step
        self.held_out = validation_batch(corpus.held_out, settings.validation_rows, batches.row_length)
        self.token_bytes = token_bytes(read_tokenizer(corpus.tokenizer_folder))

        self.step_tokens = batches.rows * batches.row_length
        self.steps = math.ceil(self.settings.tokens / self.step_tokens) if self.settings.tokens else self.settings.steps
        config = self.setup.config
        self.step_flops = (
            3 * self.step_tokens * config.spec().flops_per_token(batches.row_length, config.depth_capacity)
        )
        model = self.setup.new_model()
        if self.hardware.device.type == "cpu" and batches.row_length <= EAGER_ROW_LENGTH:
            model.set_attn_implementation("eager")
        if settings.checkpointing:
            model.activation_checkpointing_enable()
        self.stepper = Stepper(model, self.settings, self.hardware)
        if self.resumed_from:
            self.folder.restore(self.stepper)

    def train(self, show_bar: bool = True) -> dict[str, Any]:
        """Return the run's figures. Ctrl-C and SIGTERM save, and then raise KeyboardInterrupt."""
        clock, budget = self.clock, self.stepper.model.parameter_budget()
        log.info(
            f"Training {budget['total']:,} parameters ({budget['expected_active_training']:,.0f} active) "
            f"on {len(self.setup.corpus.train):,} tokens: {self.hardware}."
        )
        monitor = Monitor(self.folder, self.settings, self.hardware.rank > 0, show_bar)
        self.warm_up()
        self.hardware.barrier()
        if not self.hardware.rank:
            self.folder.begin(self.settings, self.setup.corpus.hashes, clock)

        saved_at = clock.seconds
        with monitor, _deferred_signals() as signals:
            while (before := self._progress(clock)) < 1:
                loss, interrupted = self._step(before, signals)
                progress = self._progress(clock)
                monitor.stepped(self._position() | {"loss": loss}, progress)
                every = self.settings.save_every
                due = interrupted or (clock.step % every == 0 if every else clock.seconds - saved_at > SAVE_SECONDS)
                crossed = int(progress * self.settings.validations) > int(before * self.settings.validations)
                if progress < 1 and (due or crossed):
                    self._check(monitor, save=due)
                    saved_at = clock.seconds if due else saved_at
                    if interrupted:
                        log.warning(f"Stopped and saved at step {clock.step}. Add --resume to continue.")
                        raise KeyboardInterrupt
            figures = self._check(monitor, save=True)
        speed = clock.step * self.step_tokens / clock.seconds
        run = {"steps": clock.step, "resumed_from_step": self.resumed_from, "tokens_per_second": speed}
        position = {key: value for key, value in self._position().items() if key != "step"}
        return (
            run
            | position
            | figures
            | {"parameters": budget["total"], "active_parameters": budget["expected_active_training"]}
        )

    def _step(self, progress: float, signals: list[int]) -> tuple[float, bool]:
        clock, started = self.clock, time.perf_counter()
        torch.manual_seed(hash((self.settings.seed, clock.step, self.hardware.rank)))
        ahead = self._progress(Clock(clock.step + 1, clock.seconds * (1 + 1 / max(clock.step, 1))))
        loss = self.stepper.step(self.setup.batches.at(clock.step), rate_factor(progress, ahead, self.settings))
        self._require_finite(loss)
        # Summed, so that every process sees the same time and the same signal, and so stops at the same step.
        seconds, signalled = self.hardware.total(torch.tensor([time.perf_counter() - started, len(signals)])).tolist()
        clock.step += 1
        clock.seconds += seconds / self.hardware.world
        return loss, signalled > 0

    def _check(self, monitor: Monitor, save: bool) -> dict[str, Any]:
        """Validate first, so that a broken model never replaces a checkpoint."""
        figures = validate(self.stepper.model, self.held_out, self.token_bytes, self.hardware)
        self.stepper.release()
        self._require_finite(figures["causal_loss"])
        # Routers move fast at first, and a threshold that lags then is no cause for alarm.
        settled = self._progress(self.clock) >= 0.5
        monitor.validated(
            self._position() | figures, routing_warnings(figures, self.setup.config.depth_capacity) if settled else []
        )
        if save:
            corpus = self.setup.corpus
            self.folder.save(self.stepper, self.clock, corpus.hashes, corpus.tokenizer_folder, figures["bits_per_byte"])
        return figures

    def warm_up(self) -> None:
        """Compile before the clock starts. The backward pass, though dropped, also finds a bad batch size."""
        wanted = self.settings.compile
        if wanted is None:
            wanted = (
                self.steps * self.step_flops > COMPILE_FLOPS
                if self.steps
                else (self.settings.minutes or 0) >= COMPILE_MINUTES
            )
        if wanted and self._progress(self.clock) < 1 and compile_blocks(self.stepper.model, self.hardware.device):
            log.info("Compiling the blocks. This takes about a minute the first time; --set compile=false skips it.")
        self.stepper.backward(self.setup.batches.at(self.clock.step))
        self.stepper.model.zero_grad()

    def _progress(self, clock: Clock) -> float:
        return min(1.0, clock.step / self.steps if self.steps else clock.seconds / (60 * (self.settings.minutes or 0)))

    def _position(self) -> dict[str, Any]:
        step = self.clock.step
        return {
            "step": step,
            "tokens": step * self.step_tokens,
            "seconds": self.clock.seconds,
            "flops": step * self.step_flops,
        }

    def _require_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            kept = "The last checkpoint is kept" if self.folder.state.is_file() else "Nothing was saved yet"
            raise UsageError(f"The loss is not finite after step {self.clock.step}. {kept}. Lower the learning rates.")


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM instead of dying. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
