"""Build the study's corpus: novels, an encyclopaedia, maths problems, Python, C and Perl, as a JSON Lines file each.

Training holds out the last 5% of every file, so each file here ends with documents of which no part comes earlier.
Recipes are chosen on those. `report/` gets other text, which only scores what was chosen.
"""

import argparse
import json
import random
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from bypath.data.corpus import HELD_OUT_SHARE

LONGEST_FILE = 40_000  # characters, so that no generated table of constants fills a source
REPORT_CHARACTERS = 300_000  # of each source
NOT_LIBRARY = {"site-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


def shuffled(documents: list[str]) -> list[str]:
    unique = sorted({document.strip() for document in documents} - {""})
    random.Random(0).shuffle(unique)
    return unique


def code(folder: Path, pattern: str, characters: int) -> tuple[list[str], list[str]]:
    """The corpus's files, and further ones for the report."""
    paths = sorted(path for path in folder.rglob(pattern) if path.is_file() and NOT_LIBRARY.isdisjoint(path.parts))
    random.Random(0).shuffle(paths)
    texts = (path.read_text(encoding="utf-8", errors="ignore")[:LONGEST_FILE] for path in paths)
    corpus = first(texts, characters)
    return corpus, first((text for text in texts if text.strip() not in corpus), REPORT_CHARACTERS)


def first(texts: Iterator[str], characters: int) -> list[str]:
    documents = []
    for text in texts:
        documents.append(text)
        characters -= len(text)
        if characters <= 0:
            break
    return shuffled(documents)


def write(folder: Path, sources: dict[str, list[str]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, documents in sources.items():
        lines = (json.dumps({"text": document}) + "\n" for document in documents)
        (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
        print(f"{folder.name}/{name}: {len(documents):,} documents, {sum(map(len, documents)):,} characters")


def held_out_last(documents: list[str]) -> list[str]:
    """Move the first documents to the end, cut so that they fill the held-out share. They are two at least."""
    documents = ["\n".join(line.rstrip() for line in document.splitlines()) for document in documents]
    held: list[str] = []
    left = sum(map(len, documents))
    while len(held) < 2 or sum(map(len, held)) < left * HELD_OUT_SHARE / (1 - HELD_OUT_SHARE):
        held.append(documents.pop(0))
        left -= len(held[-1])
    kept = left * HELD_OUT_SHARE / (1 - HELD_OUT_SHARE) / sum(map(len, held))
    return documents + [document[: int(len(document) * kept)] for document in held]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--books", type=Path, required=True, help="a folder of .txt files")
    parser.add_argument("--wikitext", type=Path, required=True, help="a folder of WikiText's .raw files")
    parser.add_argument("--gsm8k", type=Path, required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--headers", type=Path, default=Path("/usr/include"))
    parser.add_argument("--perl", type=Path, default=Path("/usr/share/perl"))
    parser.add_argument("--characters", type=int, default=6_000_000, help="about the most that a source gives")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    wiki = "".join(path.read_text(encoding="utf-8") for path in sorted(args.wikitext.glob("*.raw")))
    problems = map(json.loads, args.gsm8k.read_text(encoding="utf-8").splitlines())
    books = sorted((path.read_text(encoding="utf-8") for path in args.books.glob("*.txt")), key=len)
    programs = {
        "python": code(Path(sysconfig.get_path("stdlib")), "*.py", args.characters),
        "c": code(args.headers, "*.h", args.characters),
        "perl": code(args.perl, "*.p[mo]*", args.characters),
    }
    sources = {
        "books": [book[: args.characters // len(books)] for book in books],
        "encyclopaedia": shuffled(re.split(r"\n \n(?= = [^=].* = \n \n)", wiki)),
        "maths": shuffled([f"{problem['question']}\n{problem['answer']}" for problem in problems]),
    } | {name: corpus for name, (corpus, _) in programs.items()}
    write(args.out / "corpus", {name: held_out_last(documents) for name, documents in sources.items()})
    # The first two books are the held-out ones, and the corpus has only their beginnings.
    endings = [book[-REPORT_CHARACTERS // 2 :] for book in books[:2]]
    write(args.out / "report", {"books": endings} | {name: further for name, (_, further) in programs.items()})


if __name__ == "__main__":
    main()
