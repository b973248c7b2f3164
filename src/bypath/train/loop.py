"""The training loop: step until the budget is spent, validating, logging and saving on the way."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch._dynamo.exc import TorchDynamoException

from bypath.checkpoint.snapshot import Snapshot
from bypath.checkpoint.tokenizer import read_tokenizer, token_bytes
from bypath.errors import UsageError, log
from bypath.model.causal_lm import BypathForCausalLM
from bypath.outputs import resolved
from bypath.train.batches import Batch, Batches
from bypath.train.branching import fit_planner
from bypath.train.conversations import overfitting_warning
from bypath.train.hardware import compile_blocks, find_hardware
from bypath.train.monitor import Monitor
from bypath.train.optimizer import describe_optimizer, rate_factor
from bypath.train.run_folder import Clock, RunFolder
from bypath.train.settings import Settings
from bypath.train.setup import set_up
from bypath.train.step import Stepper
from bypath.train.validation import routing_warnings, validate
from bypath.train.whole_experts import PlanBatches, trains_by_plan

EAGER_ROW_LENGTH = 1024  # past this, keeping the attention weights costs too much memory
REWARM_STEPS = 32
DIVERGED = 1.25  # times the loss of guessing, or the first loss if that is higher
SAVE_SECONDS = 300  # without --save-every
COMPILE_MINUTES, COMPILE_FLOPS = 4, 2e13  # a shorter run does not earn back its compilation


class Run:
    def __init__(
        self,
        settings: Settings,
        out: Path,
        resume: bool = False,
        accept_data: bool = False,
        base: Snapshot | None = None,
    ) -> None:
        """`base` is `start_from`, if it is open already."""
        if accept_data and not resume:
            raise UsageError("--accept-data is for --resume. Add that, or leave it out.")
        self.hardware, self.folder = find_hardware(settings), RunFolder(resolved(out))
        try:
            if not self.hardware.rank:
                self.folder.claim(settings, resume)
            self.folder.check_free(resume)
            self._prepare(settings, accept_data, base)
        except BaseException:
            self.folder.release()
            raise

    def _prepare(self, settings: Settings, accept_data: bool, base: Snapshot | None) -> None:
        self.setup = set_up(self.folder.with_stored_recipe(settings), self.folder.own_tokenizer(), base)
        self.settings, corpus, batches = self.setup.settings, self.setup.corpus, self.setup.batches
        self.clock = self.folder.read_clock(self.setup, accept_data)
        self.resumed_from = self.clock.step
        self.held_out = self.setup.held_out
        self.token_bytes = token_bytes(read_tokenizer(corpus.tokenizer_folder))

        self.step_tokens, self.step_flops = self.setup.step_tokens, self.setup.step_flops
        self.steps = self.setup.steps(self.settings)
        self.first_loss = 0.0
        self.held_out_losses: dict[int, float] = {}  # by step
        model = self.setup.new_model(self.hardware.dtype)
        has_new_planner = self.setup.base.has_new_planner if self.setup.base else model.config.has_clusters()
        if has_new_planner and not self.resumed_from:
            self._fit_planner(model, sets_rate=settings.own_rate is None)
        if self.hardware.device.type == "cpu" and batches.row_length <= EAGER_ROW_LENGTH:
            model.set_attn_implementation("eager")
        if settings.checkpointing:
            model.activation_checkpointing_enable()
        self.stepper = Stepper(model, self.settings, self.hardware)
        if self.resumed_from:
            self.folder.restore(self.stepper)
        self.by_plan = None
        if trains_by_plan(self.settings) and isinstance(batches, Batches):
            self.by_plan = PlanBatches(batches, model.get_buffer("model.planner.votes"))

    def batch(self, step: int) -> Batch:
        return self.by_plan.at(step, self.clock.branched_at) if self.by_plan else self.setup.batches.at(step)

    def train(self, show_bar: bool = True) -> dict[str, Any]:
        """Return the run's figures. Ctrl-C and SIGTERM save, and then raise KeyboardInterrupt."""
        try:
            return self._train(show_bar)
        finally:
            self.folder.release()

    def _train(self, show_bar: bool) -> dict[str, Any]:
        clock, budget = self.clock, self.stepper.model.parameter_budget()
        what = f"{budget['total']:,} parameters ({budget['expected_active_training']:,.0f} active)"
        if self.settings.lora:
            what = f"an adapter of {sum(each.numel() for each in self.stepper.parameters):,} parameters"
        log.info(f"Training {what} on {len(self.setup.corpus.train):,} tokens: {self.hardware}.")
        if self.settings.start_from:
            log.info(describe_optimizer(self.settings, self.resumed_from > 0))
        monitor = Monitor(self.folder, self.settings, self.hardware.rank > 0, show_bar)
        self.warm_up()
        self.hardware.barrier()
        if not self.hardware.rank:
            self.folder.begin(self.settings, self.setup.text, clock)

        saved_at = clock.seconds
        with monitor, _deferred_signals() as signals:
            if not clock.step:
                self._check(monitor, save=False)  # the loss that the later ones should beat
            while (before := self._progress(clock)) < 1:
                loss, rate, interrupted = self._step(before, signals)
                progress = self._progress(clock)
                monitor.stepped(self._position() | {"loss": loss}, progress, rate, self.stepper.last)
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
        self.was_signalled = self.hardware.total(torch.tensor(len(signals))).item() > 0  # too late to matter to it
        speed = clock.step * self.step_tokens / clock.seconds
        run = {"steps": clock.step, "resumed_from_step": self.resumed_from, "tokens_per_second": speed}
        position = {key: value for key, value in self._position().items() if key != "step"}
        sizes = {"parameters": budget["total"], "active_parameters": budget["expected_active_training"]}
        return run | position | figures | sizes

    def _fit_planner(self, model: BypathForCausalLM, sets_rate: bool) -> None:
        """The time that this takes comes out of a budget in minutes."""
        tokens, started = self.setup.corpus.train, time.perf_counter()
        distinct = fit_planner(model, tokens["id"] if self.settings.conversations else tokens, self.settings.seed)
        if sets_rate and self.settings.own_rate:
            self.settings = replace(self.settings, own_rate=distinct * self.settings.own_rate)
        seconds = self.hardware.total(torch.tensor(time.perf_counter() - started)).item()
        self.clock.seconds += seconds / self.hardware.world

    def _step(self, progress: float, signals: list[int]) -> tuple[float, float, bool]:
        clock, started = self.clock, time.perf_counter()
        torch.manual_seed(hash((self.settings.seed, clock.step, self.hardware.rank)))
        ahead = self._progress(Clock(clock.step + 1, clock.seconds * (1 + 1 / max(clock.step, 1))))
        self.stepper.branched = progress >= (self.settings.dense_share or 0) or clock.branched_at is not None
        if self.by_plan and self.stepper.branched and clock.branched_at is None:
            clock.branched_at = clock.step
        rate = rate_factor(progress, ahead, self.settings)
        if clock.extended_at:  # the rate had fallen, and must not leap back
            rate *= min(1.0, (clock.step + 1 - clock.extended_at) / REWARM_STEPS)
        loss = self.stepper.step(self.batch(clock.step), rate)
        self._require_finite(loss)
        # Summed, so that every process sees the same time and the same signal, and so stops at the same step.
        seconds, signalled = self.hardware.total(torch.tensor([time.perf_counter() - started, len(signals)])).tolist()
        clock.step += 1
        clock.seconds += seconds / self.hardware.world
        return loss, rate, signalled > 0

    def _check(self, monitor: Monitor, save: bool) -> dict[str, Any]:
        """Validate first, so that a broken model never replaces a checkpoint."""
        figures = validate(self.stepper.model, self.held_out, self.token_bytes, self.hardware)
        self.stepper.release()
        self._require_finite(loss := figures["causal_loss"])
        if not self.clock.step:
            self.first_loss = max(self.first_loss, loss)
        if loss > DIVERGED * max(math.log(self.setup.config.vocab_size), self.first_loss):
            self._give_up(f"Training diverged: the held-out loss, {loss:.3g}, is worse than guessing")
        if self.settings.start_from and loss > 2 * self.first_loss + 1:
            log.warning(f"The loss has risen from {self.first_loss:.2f} to {loss:.2f}. Lower the learning rates.")
        # Routers move fast at first, and a threshold that lags then is no cause for alarm.
        settled = self._progress(self.clock) >= 0.5
        warnings = routing_warnings(figures, self.setup.config.depth_capacity) if settled else []
        self.held_out_losses[self.clock.step] = loss
        if self.settings.conversations:
            warnings += overfitting_warning(self.held_out_losses)
        monitor.validated(self._position() | figures, warnings)
        if save:
            self.folder.save(self.stepper, self.clock, self.setup, figures["bits_per_byte"])
        return figures

    def warm_up(self) -> None:
        """Compile before the clock starts. The backward pass, though dropped, also finds a bad batch size."""
        has_time = (self.settings.minutes or 0) >= COMPILE_MINUTES
        pays = self.steps * self.step_flops > COMPILE_FLOPS if self.steps else has_time
        wanted = pays if self.settings.compile is None else self.settings.compile
        stepper, batch = self.stepper, self.batch(self.clock.step)
        if wanted and self._progress(self.clock) < 1 and compile_blocks(stepper.model, self.hardware.device):
            log.info("Compiling the blocks. This takes about a minute the first time; --set compile=false skips it.")
            stepper.compiled = True
        try:
            loss, _ = stepper.backward(batch)
        except TorchDynamoException as error:
            log.warning(f"Training without torch.compile, which failed: {str(error).strip().splitlines()[0]}")
            stepper.compiled = False
            loss, _ = stepper.backward(batch)
        self.first_loss = loss.item()
        stepper.model.zero_grad()

    def _progress(self, clock: Clock) -> float:
        if not clock.step:
            return 0.0  # even if clustering took all the time
        return min(1.0, clock.step / self.steps if self.steps else clock.seconds / (60 * (self.settings.minutes or 0)))

    def _position(self) -> dict[str, Any]:
        step, seconds = self.clock.step, self.clock.seconds
        return {"step": step, "tokens": step * self.step_tokens, "seconds": seconds, "flops": step * self.step_flops}

    def _require_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            self._give_up("The loss is not finite")

    def _give_up(self, reason: str) -> NoReturn:
        kept = "The last checkpoint is kept" if self.folder.state.is_file() else "Nothing was saved yet"
        raise UsageError(f"{reason} after step {self.clock.step}. {kept}. Lower the learning rates.")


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
