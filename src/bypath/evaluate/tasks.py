"""Running lm-eval's tasks, for `bypath eval --tasks`."""

import sys
from contextlib import redirect_stdout
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from bypath.errors import UsageError, check_integer
from bypath.evaluate.adapter import BypathLM


def run_tasks(
    model: BypathLM, specs: list[str], folders: list[Path], limit: int | None, shots: int | None, chat: bool
) -> dict[str, Any]:
    if limit is not None:
        check_integer("--limit", limit)
    if shots is not None:
        check_integer("--num-fewshot", shots, least=0)
    with redirect_stdout(sys.stderr):
        manager, tasks = _load([name.strip() for spec in specs for name in spec.split(",") if name.strip()], folders)
        options = {"num_fewshot": shots, "limit": limit, "apply_chat_template": chat, "log_samples": False}
        try:
            found = simple_evaluate(model, tasks=tasks, task_manager=manager, **options)
        except ValueError as error:  # such as more examples than the task has, or a task that would run code
            raise UsageError(
                f"lm-eval stopped: {str(error).rstrip('.')}. For its own options, run python -m bypath.lm_eval."
            ) from error
    scores = {
        task: {name.removesuffix(",none"): float(value) for name, value in results.items() if _is_score(name, value)}
        for task, results in found["results"].items()
    }
    items = {task: counts["effective"] for task, counts in found["n-samples"].items()}
    return {"tasks": scores, "items": items, **model.cost}


def task_lines(figures: dict[str, Any]) -> list[str]:
    lines = [f"{'Task':<28}{'Metric':<28}{'Value':>10}{'Std. error':>12}{'Items':>8}"]
    for task, scores in figures["tasks"].items():
        for name, value in scores.items():
            if "_stderr" not in name:
                metric, comma, rest = name.partition(",")
                error = scores.get(f"{metric}_stderr{comma}{rest}")
                spread = "" if error is None else f"{error:.4f}"
                lines.append(f"{task:<28}{name:<28}{value:>10.4f}{spread:>12}{figures['items'].get(task, ''):>8}")
    saved = 1 - figures["flops"] / figures["twin_flops"]
    return [*lines, "", f"Routing saved {saved:.0%} of the dense twin's FLOPs."]


def _load(names: list[str], folders: list[Path]) -> tuple[Any, list[Any]]:
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise UsageError(f"--include-path {missing[0]} is not a folder.")
    if not names:
        raise UsageError("--tasks names no task.")
    # Listing lm-eval's own tasks takes seconds.
    manager = TaskManager(include_path=folders, include_defaults=not all(Path(name).is_file() for name in names))
    specs: list[str] = []
    for name in names:
        matches = [name] if Path(name).is_file() else manager.match_tasks([name])
        if not matches:
            close = "".join(f" Did you mean {each}?" for each in get_close_matches(name, manager.all_tasks, 1))
            raise UsageError(f"{name} is neither a task of lm-eval nor a YAML file.{close}")
        specs += matches
    try:
        loaded = manager.load(specs)
    except Exception as error:  # a task is YAML, Python and a data set, and each fails in its own way
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"Cannot load {', '.join(specs)}: {reason} A YAML file can point to local data.") from error
    groups = loaded["groups"].values()
    inner = {name for group in groups for name in group.child_names}
    return manager, [each for name, each in (loaded["groups"] | loaded["tasks"]).items() if name not in inner]


def _is_score(name: str, value: Any) -> bool:
    return "," in name and isinstance(value, int | float) and value == value
