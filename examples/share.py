"""Write a folder that uploads as it is, and show its card: python examples/share.py MODEL OUT"""

import sys
from pathlib import Path

from transformers import AutoTokenizer

import bypath

source, out = sys.argv[1:]
bypath.load(source).save_pretrained(out)
AutoTokenizer.from_pretrained(source).save_pretrained(out)
print(Path(out, "README.md").read_text(encoding="utf-8"))
print(f"Upload it with: hf upload YOU/NAME {out}")
