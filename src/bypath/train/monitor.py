"""Where a run's figures go: the progress bar, metrics.jsonl and, on request, Accelerate's trackers."""

from datetime import timedelta
from typing import Any, Self

from accelerate import Accelerator
from accelerate.tracking import get_available_trackers
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from torch import Tensor

from bypath.errors import UsageError, log
from bypath.train.run_folder import RunFolder
from bypath.train.settings import Settings
from bypath.train.step import StepFigures

LOG_EVERY = 10  # steps


class Monitor:
    def __init__(self, folder: RunFolder, settings: Settings, silent: bool, show_bar: bool) -> None:
        self.folder, self.settings, self.silent = folder, settings, silent
        if missing := set(settings.trackers) - {str(name) for name in get_available_trackers()}:
            raise UsageError(f"No tracker {', '.join(missing)} is installed. Install it with pip, or leave it out.")
        console = Console(stderr=True)
        columns = (BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}"))
        shown = show_bar and console.is_terminal and not silent
        self.bar = Progress(*columns, console=console, transient=True, refresh_per_second=1, disable=not shown)
        self.task = self.bar.add_task("", total=1)
        self.trackers: Accelerator | None = None
        self.losses: list[float] = []
        self.counts: dict[str, Tensor] = {}  # of each expert's uses: in plans, or by layer
        self.status = self.shares = ""

    def __enter__(self) -> Self:
        if self.settings.trackers and not self.silent:
            self.trackers = Accelerator(log_with=list(self.settings.trackers), project_dir=self.folder.record.parent)
            self.trackers.init_trackers("bypath", {key: str(value) for key, value in self.settings.flat().items()})
        self.bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self.bar.disable:
            self.bar.stop()
        for tracker in self.trackers.trackers if self.trackers else ():
            tracker.finish()

    def stepped(self, row: dict[str, Any], progress: float, rate: float, step: StepFigures) -> None:
        """`rate` is the share of the peak rates that the step used."""
        counts = {"plan": step.seen.counts} | {str(layer): each for layer, each in step.seen.token_counts.items()}
        self.counts = {name: each + self.counts.get(name, 0) for name, each in counts.items() if each is not None}
        self.losses = [*self.losses[1 - LOG_EVERY :], row["loss"]]
        loss, left = sum(self.losses) / len(self.losses), timedelta(seconds=round(row["seconds"] * (1 / progress - 1)))
        speed = row["tokens"] / row["seconds"]
        self.status = f"step {row['step']}  loss {loss:.3f}  {speed:,.0f} tokens/s  {left} left"
        self.bar.update(self.task, completed=progress, description=self.status + self.shares)
        if row["step"] % LOG_EVERY == 0 or progress == 1:
            self._record(row | {"loss": loss} | self._step_figures(rate, step))

    def _step_figures(self, rate: float, step: StepFigures) -> dict[str, Any]:
        """The experts' loads are over the steps since the last row, and the rest are the last step's."""
        rates = ("learning_rate", "muon_learning_rate")[: 1 + (self.settings.optimizer == "muon")]
        figures = {name: rate * getattr(self.settings, name) for name in rates}
        figures |= {"gradient_norm": step.gradient_norm.item()}
        figures |= {f"{name}_loss": value.item() for name, value in step.router_losses.items()}
        loads, self.counts = {name: (each / each.sum().clamp(min=1)).tolist() for name, each in self.counts.items()}, {}
        return figures | ({"expert_load": loads} if loads else {})

    def validated(self, row: dict[str, Any], warnings: list[str]) -> None:
        line = f"{self.status}  held out: causal {row['causal_loss']:.3f}"
        if "realised_share" in row:
            self.shares = "  realised share " + " ".join(f"{share:.1%}" for share in row["realised_share"].values())
            line += f"  top-k {row['top_k_loss']:.3f}{self.shares}"
        if "experts_used" in row:
            line += f"  experts used {row['experts_used']}/{self.settings.model['num_experts']}"
        log.info(line.strip())
        for warning in warnings:
            log.warning(warning)
        self._record(row)

    def _record(self, row: dict[str, Any]) -> None:
        if self.silent:
            return
        self.folder.log(row)
        if self.trackers:
            shares = {f"realised_share/{layer}": share for layer, share in row.get("realised_share", {}).items()}
            loads = {
                f"expert_load/{name}/{at}": load
                for name, own in row.get("expert_load", {}).items()
                for at, load in enumerate(own)
            }
            plain = {key: value for key, value in row.items() if not isinstance(value, dict)}
            self.trackers.log(plain | shares | loads, row["step"])
