"""Score with lm-eval, from a folder that holds the data which tasks/ names: python examples/harness.py MODEL"""

import sys
from pathlib import Path

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager
from lm_eval.utils import make_table

import bypath.lm_eval  # noqa: F401 - registers the model "bypath"

manager = TaskManager(include_path=Path(__file__).with_name("tasks"), include_defaults=False)
tasks = ["piqa_local", "arc_easy_local"]
print(make_table(simple_evaluate("bypath", {"pretrained": sys.argv[1]}, tasks, task_manager=manager)))
