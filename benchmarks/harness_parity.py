"""Our lm-eval adapter beside lm-eval's transformers back end. Run it where examples/tasks finds its data."""

import argparse
from pathlib import Path

import numpy as np
from common import SMALL, print_row
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

import bypath.lm_eval  # noqa: F401 - registers "bypath"

TASKS = ["piqa_local", "arc_easy_local"]
BACK_ENDS = {"bypath": {"weights": "f32"}, "hf": {"dtype": "float32"}}


def log_likelihoods(found, task):
    """Rows of an item's number and a choice's score."""
    items = found["samples"][task]
    return np.array([(item["doc_id"], choice[0]) for item in items for choice in item["filtered_resps"]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=int, default=200)
    arguments = parser.parse_args()
    manager = TaskManager(include_path=Path(__file__).parents[1] / "examples" / "tasks", include_defaults=False)
    shared = {"limit": arguments.limit, "task_manager": manager, "device": "cpu", "batch_size": 16}
    both = [
        simple_evaluate(name, {"pretrained": SMALL} | options, TASKS, **shared) for name, options in BACK_ENDS.items()
    ]
    print_row("Task", "acc, ours / hf", "acc_norm, ours / hf", "Choices", "Items with a choice more than 0.001 apart")
    for task in TASKS:
        scores = [
            " / ".join(f"{found['results'][task][key]:.3f}" for found in both) for key in ("acc,none", "acc_norm,none")
        ]
        ours, theirs = (log_likelihoods(found, task) for found in both)
        print_row(
            task, *scores, len(ours), sorted({int(item) for item in ours[np.abs(ours - theirs)[:, 1] > 0.001, 0]})
        )
