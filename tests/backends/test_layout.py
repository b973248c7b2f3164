"""The bytes of packed files. Users' caches hold them under LAYOUT_VERSION, so they may change only with it."""

import hashlib
import io
import zlib

import numpy as np
import pytest
from checkpoint.test_stock import MOES, STOCK
from families import BASE, FAMILIES
from safetensors.numpy import save_file
from support import DENSE, FIXTURES, ROUTINGS

from bypath.backends.cpu.layout import LAYOUT_VERSION
from bypath.backends.cpu.pack import Packer
from bypath.checkpoint.arch import architecture_class, read_architecture
from bypath.checkpoint.source import open_source, open_tensors
from bypath.files import read_json, write_json
from bypath.plugins import plugin_names
from bypath.tensors import model_tensors

OWN = {
    f"bypath {name}": DENSE | ROUTINGS[name] | {"model_type": "bypath"}
    for name in ("skipping", "moe", "whole", "recurrent")
}
SETTINGS = OWN | {
    **{name: DENSE | changes | {"model_type": kind} for name, (kind, changes) in STOCK.items()},
    **{kind: DENSE | changes | {"model_type": kind} for kind, changes in MOES.items()},
    **{name: BASE | changes | {"model_type": kind} for name, (kind, changes) in FAMILIES.items()},
    "qmod": read_json(FIXTURES / "golden" / "qmod_a" / "config.json"),
    "slmoe": read_json(FIXTURES / "golden" / "slmoe_a" / "config.json"),
}
FORMATS = plugin_names("bypath.backends.cpu.formats")


def packed(folder, weights):
    packer, file = Packer(open_tensors(open_source(folder)), weights), io.BytesIO()
    packer.write(file)
    content = bytearray(file.getvalue())
    if votes := packer.layout.tables.get("votes"):  # sums whose last bit depends on the CPU
        values = np.frombuffer(content, np.float32, votes.length, votes.offset)
        values[:] = values.round(2) + 0
    for mixer in packer.layout.mixers.values():  # and so does that of an exponential
        if scales := getattr(mixer, "vectors", {}).get("rate_scales"):
            values = np.frombuffer(content, np.float32, scales.length, scales.offset)
            values[:] = values.round(2) + 0
    return hashlib.sha256(content).hexdigest()[:12]


def saved(settings, folder):
    """The weights are multiples of 1/64, so that sums of them are exact in any order."""
    architecture, tensors = read_architecture(settings), {}
    for name, tensor in model_tensors(architecture.config.spec()).items():
        for where in architecture.locate(name, tensor, ()):
            numbers = (np.arange(np.prod(where.shape, dtype=int)) + zlib.crc32(where.name.encode()) % 1000) ** 2
            tensors[where.name] = np.array((numbers % 127 - 63).reshape(where.shape) / 64, np.float32)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    write_json(folder / "config.json", settings)
    return folder


def digests(folder):
    found = {name: packed(saved(settings, folder / name), "f32") for name, settings in SETTINGS.items()}
    found |= {weights: packed(folder / "bypath skipping", weights) for weights in FORMATS}
    return found | {f"format {each}": packed(FIXTURES / f"format_{each}" / "run", "stored") for each in (4, 6)}


def test_every_importer_and_format_packs_to_the_bytes_of_this_layout_version(tmp_path):
    """If it fails on purpose, raise LAYOUT_VERSION, and add the new digests under that number."""
    assert digests(tmp_path) == read_json(FIXTURES / "layouts.json")[str(LAYOUT_VERSION)]


@pytest.mark.parametrize("model_type", plugin_names("bypath.checkpoint.arch"))
def test_no_importer_is_left_out(model_type):
    assert architecture_class(model_type) in {architecture_class(each["model_type"]) for each in SETTINGS.values()}
