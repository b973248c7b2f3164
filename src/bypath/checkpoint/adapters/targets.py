"""Between an adapter's tensors, which have the stock model's names, and the matrices of ours that they update."""

import re
from collections.abc import Container
from typing import Any, NamedTuple

from bypath.checkpoint.adapters.folder import AdapterFolder
from bypath.checkpoint.arch.base import Architecture, Slice
from bypath.checkpoint.safetensors_source import WRAPPED
from bypath.checkpoint.snapshot import OTHER_PARTS
from bypath.errors import UsageError
from bypath.tensors import LAYER_MAP, Tensors, TensorSpec

PEFT_PREFIX = "base_model.model."
FACTOR = re.compile(rf"{re.escape(PEFT_PREFIX)}(?P<module>.+?)(?P<nesting>(\.base_layer)*)\.lora_[AB]\.weight")
BANKS = (".experts", ".moe")
# In the order in which a module declares them. PEFT wraps it once for each that is a target, the first innermost.
BANK_PARAMETERS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
LAYER_NUMBER = re.compile(r"(?<=layers\.)\d+")


class Place(NamedTuple):
    """Where the stock model has one of our matrices, or one expert's, or a whole bank."""

    name: str  # of the parameter
    rows: Any  # a NumPy index: which of its outputs are ours
    all_rows: int
    experts: int = 0  # if it is a bank


class Factors(NamedTuple):
    """A pair of an adapter's tensors."""

    module: str  # their names' start
    rank: int
    scale: float
    place: Place


Targets = dict[str, list[Factors | None]]  # by our names: one pair, or one for each expert


class Everything:
    def __contains__(self, name: object) -> bool:
        return True


def is_adaptable(name: str, tensor: TensorSpec) -> bool:
    """The matrices within the layers, and the routers of FFNs."""
    is_matrix = tensor.role is not None and name.startswith("model.layers.")
    return is_matrix or name == LAYER_MAP or name.endswith((".moe.router.weight", ".mlp.router.weight"))


def places(
    stock: Architecture | None, name: str, tensor: TensorSpec, stored: Container[str] = Everything()
) -> list[Place]:
    """By default as transformers holds the model. With nothing `stored`, as it is published, and older ones held it."""
    if stock is None:
        return [Place(name, slice(None), tensor.shape[-2], tensor.shape[0] * tensor.is_bank)]
    slices = stock.locate(name, tensor, stored)
    return [*map(_place, slices[:1] if len(slices[0].shape) == 3 else slices)]


def _place(where: Slice) -> Place:
    rows = (slice(None), *where.part[1:], *where.pick)[-1]
    return Place(
        where.name, rows, where.shape[-1 if where.transposed else -2], where.shape[0] * (len(where.shape) == 3)
    )


def find_targets(
    adapter: AdapterFolder, shapes: dict[str, list[int]], stock: Architecture | None, tensors: Tensors
) -> Targets:
    """`shapes` are those of the adapter's tensors. Each must have its place."""
    modules, targets = _modules(adapter, shapes), Targets()
    adaptable = {name: tensor for name, tensor in tensors.items() if is_adaptable(name, tensor)}
    for name, tensor in adaptable.items():
        for found in (places(stock, name, tensor), places(stock, name, tensor, ())):
            if any(place.name in modules for place in found):
                targets[name] = [
                    _factors(adapter, *modules[place.name], place, tensor, shapes) if place.name in modules else None
                    for place in found
                ]
    if unplaced := modules.keys() - {each.place.name for found in targets.values() for each in found if each}:
        raise UsageError(
            f"It adapts {min(unplaced)}, which is no matrix within this model's layers. Check that it is for this "
            "model. An adapter of the embedding or the head must be merged with PEFT."
        )
    if not targets:
        raise UsageError("It holds no update for the text model.")
    kinds = {LAYER_NUMBER.sub("", name) for name in targets}
    lacking = [name for name in adaptable.keys() - targets.keys() if LAYER_NUMBER.sub("", name) in kinds]
    # A shared expert is named otherwise than a dense layer's FFN, so only whole layers count.
    if not adapter.picks_layers and lacking and _last_layer(lacking) > _last_layer([*targets]):
        raise UsageError(f"It ends at layer {_last_layer([*targets])}, so it is for a model with fewer layers.")
    return targets


def _last_layer(names: list[str]) -> int:
    return max((int(found[0]) for name in names if (found := LAYER_NUMBER.search(name))), default=0)


def _modules(adapter: AdapterFolder, shapes: dict[str, list[int]]) -> dict[str, tuple[str, str]]:
    """By the text model's parameter: how its tensors' names start, and its name in PEFT's patterns."""
    found, wanted = {}, adapter.settings.get("target_parameters") or ()
    for key in shapes:
        if OTHER_PARTS.match(key.removeprefix(PEFT_PREFIX)):
            continue
        if not (parts := FACTOR.fullmatch(key)):
            setting = "modules_to_save" if adapter.settings.get("modules_to_save") else "target_modules"
            raise UsageError(
                f"Through {setting} it holds {key[:120]}, which Bypath does not compute. Merge it with PEFT."
            )
        module, depth = parts["module"], parts["nesting"].count(".")
        parameters = (f"{module}.{name}" for name in (BANK_PARAMETERS if module.endswith(BANKS) else ["weight"]))
        nested = [name for name in parameters if any(f".{name}".endswith(f".{each}") for each in wanted)]
        if depth >= max(1, len(nested)):
            raise UsageError(f"Its target_parameters do not account for {key[:120]}.")
        parameter = nested[-1 - depth] if nested else f"{module}.weight"
        unwrapped = WRAPPED.sub(lambda prefix: "model." if prefix[1] else "", parameter)
        found[unwrapped] = PEFT_PREFIX + module + parts["nesting"], parameter if nested else module
    return found


def _factors(
    adapter: AdapterFolder, module: str, target: str, place: Place, tensor: TensorSpec, shapes: dict[str, list[int]]
) -> Factors:
    rank, scale = adapter.rank_and_scale(target)
    ranks = rank * max(1, place.experts)
    for side, wanted in (("A", [ranks, tensor.shape[-1]]), ("B", [place.all_rows, ranks])):
        if (found := shapes.get(key := f"{module}.lora_{side}.weight")) != wanted:
            raise UsageError(f"Its {key} has the shape {found}, and this model needs {wanted}.")
    return Factors(module, rank, scale, place)
