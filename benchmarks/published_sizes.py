"""The study at the sizes of the published SLMoE and QMoD, for a GPU. Give the same command again to resume."""

import argparse
import subprocess
import sys
from pathlib import Path

# Each size's twins, beside `dense`, and what they share. Both sizes tie their embeddings, so only FFNs can be experts.
STUDIES = {
    "slmoe-25m": ["--twin=slmoe", "--twin=experts", "--set=whole_experts=false"],
    "qmod-50m": ["--twin=qmod", "--twin=depth", "--twin=control"],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other option goes to bypath compare.")
    parser.add_argument("--data", default="HuggingFaceFW/fineweb-edu:sample-10BT")
    parser.add_argument("--runs", type=Path, required=True)
    parser.add_argument("--flops", type=float, default=2e17, help="for each model")
    parser.add_argument("--seeds", type=int, default=3)
    arguments, others = parser.parse_known_args()
    shared = [
        f"--data={arguments.data}",
        f"--flops={arguments.flops}",
        f"--seeds={arguments.seeds}",
        "--resume",
        *others,
    ]
    for size, own in STUDIES.items():
        command = [sys.executable, "-m", "bypath", "compare", f"--size={size}", f"--out={arguments.runs / size}"]
        if status := subprocess.call([*command, *own, *shared]):
            sys.exit(status)
