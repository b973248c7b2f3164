"""The model that a run starts from: as it is, with routing added, or frozen under an adapter."""

import re
from pathlib import Path

from bypath.checkpoint.adapters.adapter import AdapterLoader
from bypath.checkpoint.adapters.folder import AdapterFolder
from bypath.checkpoint.origin import read_origin
from bypath.checkpoint.reader import Checkpoint, lone_adapter
from bypath.checkpoint.snapshot import Snapshot
from bypath.checkpoint.source import open_source
from bypath.errors import UsageError, some_names
from bypath.model.causal_lm import BypathForCausalLM
from bypath.outputs import resolved
from bypath.tensors import HEAD, model_tensors
from bypath.train.lora import Lora
from bypath.train.recipes import model_config, model_fields
from bypath.train.settings import Settings

ROUTING_TENSORS = re.compile(rf".*\.\d+\.router\.\w+|.*\.differences|model\.planner\.votes|{HEAD}")
ROUTER_SCALE = 0.01  # on a new depth router's weights, since a trained model's hidden states are large


class StartingModel:
    def __init__(self, settings: Settings, opened: Snapshot | None = None) -> None:
        """Runs that must all have the same base give it `opened`."""
        assert settings.start_from
        self.folder, source = open_source(opened or settings.start_from), settings.start_from
        self.checkpoint = Checkpoint(self.folder, merges=not settings.lora)
        self.config = model_config(settings, self.checkpoint.config)
        self.origin, self.lora = read_origin(source, self.folder.path), None
        self.has_new_planner = self.config.has_clusters() and not self.checkpoint.config.has_clusters()
        self._changes_routing = self._check_shape(may_route=bool(settings.routing))
        if settings.lora:
            own = model_fields(self.checkpoint.config)
            if changed := [name for name, value in model_fields(self.config).items() if value != own[name]]:
                raise UsageError(
                    f"An adapter runs on its base as that is, so --lora cannot go with another {changed[0]}. "
                    "If you set none, the base has changed since this run began."
                )
            start = lone_adapter(self.folder, self.folder.adapter) if self.folder.adapter else None
            self.lora = Lora(
                AdapterLoader(self.folder).base, base_name(source, self.folder.adapter), settings.lora, start
            )

    def model(self, is_bf16: bool) -> BypathForCausalLM:
        """With `is_bf16` the products run in bfloat16, and so a frozen matrix need hold no more."""
        if self._changes_routing:
            model, trained = BypathForCausalLM(self.config), self.checkpoint.model()
            model.load_state_dict(trained.state_dict(), strict=False)
            model.generation_config = trained.generation_config
            for router in model.model.depth_routers().values():
                router.weight.data *= ROUTER_SCALE
        else:
            frozen = self.lora.tensors if self.lora and is_bf16 else ()
            model = self.checkpoint.configured(self.config).model(narrow=frozen)
        model.origin = self.origin
        if self.lora:
            self.lora.add_to(model)
        return model

    def _check_shape(self, may_route: bool) -> bool:
        """Return whether the run adds routing, or drops layers. Any other change of shape is refused."""
        before, after = self.checkpoint.tensors, model_tensors(self.config.spec())
        dropped = tuple(f"model.layers.{layer}." for layer in self.config.dropped_layers or ())
        changed = {
            name
            for name in before | after
            if (name in before and before[name].shape) != (name in after and after[name].shape)
        }
        allowed = {
            name
            for name in changed
            if name.startswith(dropped) or (name not in before and ROUTING_TENSORS.fullmatch(name))
        }
        if refused := changed - allowed if may_route else changed:
            raise UsageError(
                f"These settings add, remove or reshape tensors of {self.folder}: {some_names(refused, 3)}. "
                "--from keeps a model's shape, so leave out each --set that changes it."
            )
        return bool(changed)


def base_name(source: str, adapter: Path | None) -> str:
    """By which a new adapter finds its base from any working directory."""
    if adapter:
        return str(AdapterFolder(adapter).settings["base_model_name_or_path"])
    return str(resolved(source)) if resolved(source).exists() else source
