"""An adapter for each of four kinds of example, against one for all: the held-out loss, and the plan's aim."""

import json
import random
import tempfile
from pathlib import Path

from harness import Table, new_parser, run_bypath

from bypath.engine.runtime import Runtime

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_CHARACTERS, PROMPT_CHARACTERS = 600, 120
TRAINED, SCORED, PLANNED = 100, 40, 250  # of each kind. The first two are apart, and the scored are among the planned


def records(path):
    return [*map(json.loads, path.read_text(encoding="utf-8").splitlines())]


def kinds(data):
    """Nothing in a prompt names its kind."""
    labels = (data / "piqa/valid-labels.lst").read_text().split()
    paragraphs = (data / "books/middlemarch.txt").read_text(encoding="utf-8").splitlines()
    found = {
        "maths": [(each["question"], each["answer"]) for each in records(data / "gsm8k/train.jsonl")],
        "instructions": [
            (f"{each['instruction']}\n{each['input']}".strip(), each["output"])
            for each in records(data / "dolly/dev.jsonl")
        ],
        "advice": [
            (each["goal"], each[f"sol{int(label) + 1}"])
            for each, label in zip(records(data / "piqa/valid.jsonl"), labels)
        ],
        "novel": [
            (text[:cut], text[cut + 1 :])
            for text in paragraphs
            if 0 < (cut := text.find(" ", PROMPT_CHARACTERS)) < len(text) - 100
        ],
    }
    short = {
        kind: [*{ask: (ask, answer) for ask, answer in pairs if len(ask + answer) <= MOST_CHARACTERS}.values()]
        for kind, pairs in found.items()
    }
    return {kind: random.Random(0).sample(pairs, TRAINED + PLANNED) for kind, pairs in short.items()}


def write(path, examples, part):
    rows = [
        {"prompt": ask, "completion": answer, "kind": kind}
        for kind, pairs in examples.items()
        for ask, answer in pairs[part]
    ]
    random.Random(0).shuffle(rows)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def plan_shares(folder, examples):
    runtime = Runtime(folder)

    def planned(ask):
        prompt = runtime.encoder.chat([{"role": "user", "content": ask}])
        return runtime.expert_for(prompt, prompt, None).name

    return {kind: sum(planned(ask) == kind for ask, _ in pairs[TRAINED:]) / PLANNED for kind, pairs in examples.items()}


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds gsm8k, dolly, piqa and books")
    parser.add_argument(
        "--runs", type=Path, default=Path(tempfile.gettempdir(), "routed-adapters"), help="kept, to resume"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    examples, runs, threads = kinds(arguments.data), arguments.runs, f"--threads={arguments.threads}"
    runs.mkdir(exist_ok=True)
    train = write(runs / "train.jsonl", examples, slice(TRAINED))
    test = write(runs / "test.jsonl", examples, slice(TRAINED, TRAINED + SCORED))
    models = {"The base": MODEL}
    for name, flags in {"One adapter": [], "One for each kind": ["--routing=experts", "--expert-column=kind"]}.items():
        models[name] = runs / f"{'routed' if flags else 'one'}-{arguments.seed}"
        shared = [f"--from={MODEL}", f"--data={train}", "--lora=8", f"--seed={arguments.seed}", "--set=validations=1"]
        run_bypath("train", *shared, *flags, threads, f"--out={models[name]}", "--resume")

    table = Table("routed_adapters", arguments, "Model", "Loss on answers", "Against one adapter", "The plan is right")
    losses = {name: run_bypath("eval", model, f"--data={test}", threads)["loss"] for name, model in models.items()}
    shares = plan_shares(models["One for each kind"], examples)
    by_kind = ", ".join(f"{kind} {share:.1%}" for kind, share in shares.items())
    aim = f"{sum(shares.values()) / len(shares):.1%} ({by_kind})"
    for name, loss in losses.items():
        table.add(name, f"{loss:.4f}", f"{loss / losses['One adapter'] - 1:+.2%}", aim * (name == "One for each kind"))
    table.save()
