"""PIQA keeps its labels in a file of their own."""

from pathlib import Path

from datasets import Dataset


def read(items: str, labels: str, **metadata: object) -> dict[str, Dataset]:
    answers = [int(line) for line in Path(labels).read_text(encoding="utf-8-sig").split()]
    return {"validation": Dataset.from_json(items).add_column("label", answers)}
