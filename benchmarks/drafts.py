"""Decoding with drafts against without, on answers that repeat their prompt and on answers that do not."""

import colorsys
import inspect
import textwrap
from functools import partial

from harness import THREADS, Table, interleaved, medians, new_parser, ratio

import bypath

PASSAGE = (
    "The harbour at Kessen freezes from December until late March. In those months the mail comes over the ice by "
    "sledge, twice a week if the wind allows, and the keeper of the north light counts each sledge out and back. "
    "Visitors must sign the keeper's book, carry a rope and a whistle, and keep to the road that is marked with "
    "spruce branches. Anyone who leaves the marked road pays for the search, whether or not a search was needed."
)
SIGNATURE, _, BODY = inspect.getsource(textwrap.indent).split('"""')
CODE = f"```python\n{SIGNATURE.rstrip()}{BODY}```"
LONGER_CODE = f"```python\n{inspect.getsource(colorsys.rgb_to_hsv)}```"
CASES = {  # a question and a temperature
    "Editing a short function": (f"Rename the argument `prefix` to `margin`, and give the whole function.\n{CODE}", 0),
    "Editing a longer one": (f"{LONGER_CODE}\nRewrite this function with the variable `maxc` renamed to `largest`.", 0),
    "Answering from a passage": (f"{PASSAGE}\n\nWhat must visitors do, and why? Answer by quoting the passage.", 0),
    "Free prose": ("Write a story about a beekeeper.", 0),
    "Text that never repeats": ("Write anything.", 10),
}


def decode(engine, prompt, temperature, tokens):
    return engine.generate([prompt], tokens, temperature, seed=0, ignore_eos=bool(temperature))[0]


def rates(completions):
    return [(len(each.token_ids) - 1) / each.stats["decode_seconds"] for each in completions]


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    engines = [bypath.Engine(arguments.model, threads=THREADS, draft=draft) for draft in ("auto", None)]
    table = Table("drafts", arguments, "Answer", "Tokens from drafts", "Decode, with / without", "Ratio")
    for name, (question, temperature) in CASES.items():
        prompt = engines[0].chat_prompt([{"role": "user", "content": question}])
        contenders = {each: partial(decode, each, prompt, temperature) for each in engines}
        for warm_up in contenders.values():
            warm_up(16)
        contenders = {each: partial(run, arguments.new_tokens) for each, run in contenders.items()}
        drafted, plain = interleaved(contenders, arguments.rounds, warm_up=False).values()
        assert all(each.token_ids == plain[0].token_ids for each in drafted), "Drafts changed the tokens."
        accepted = f"{drafted[-1].stats['accepted_draft_tokens']} of {len(drafted[-1].token_ids)}"
        both = rates(drafted), rates(plain)
        table.add(name, accepted, medians(*both, digits=1), ratio(*both), decode=both)
    table.save()
