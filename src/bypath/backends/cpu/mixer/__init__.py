"""The kinds of mixer, a file each, named as a mixer spec's `kind` is. A file's `MIXER` is its class."""

from bypath.backends.cpu.mixer.base import Mixer
from bypath.backends.cpu.placement import Placer
from bypath.plugins import load_plugin
from bypath.spec import AttentionSpec, RecurrentSpec


def place_mixer(placer: Placer, spec: AttentionSpec | RecurrentSpec) -> Mixer:
    return load_plugin(__name__, spec.kind, "The kind of mixer").MIXER(placer, spec)
