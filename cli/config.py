"""A command's typed settings: its layers of values merged, and their ${...} resolved."""

import functools
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import BooleanNode, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bertforge.cli.arguments import Arguments
from bertforge.cli.config_files import Layer, escaped
from bertforge.cli.layers import Layers
from bertforge.cli.schema import UNSET, is_interpolated, is_text
from bertforge.files.errors import UserError
from bertforge.files.keys import REQUIRED
from bertforge.train.width_rule import TUNED_WIDTH

_LENGTHS, _PHASE_2 = ("steps", "epochs", "tokens", "gpu_hours"), ("phase2.steps", "phase2.epochs")
# Keys that say one thing in different ways. Each unsets its rivals in the layers below its own.
_REPLACES = {
    **dict.fromkeys(("steps", "epochs"), _LENGTHS),
    **dict.fromkeys(("tokens", "gpu_hours"), _LENGTHS + _PHASE_2),
    **dict.fromkeys(_PHASE_2, _PHASE_2),
    "warmup": ("warmup_steps",),
    "decay_share": ("decay_steps",),
    "phase2.warmup": ("phase2.warmup_steps",),
}


def _at(layer: Layer, message: object) -> UserError:
    return UserError(f"{layer.file}: {message}" if layer.file else str(message))


class Config:
    def __init__(self, name: str, arguments: Arguments, job: int | None = None, first: "Config | None" = None) -> None:
        """In a sweep, `job` is the run's number. All runs have the ${now:...} of the `first`."""
        self.layers = Layers(name, arguments)
        self._schema, self._config = self.layers.schema, self.layers.schema.new_config()
        self._typed, self._job = arguments.overrides, job
        values = [value for layer in self.layers.all for value in layer.values.values()]
        self._texts = " ".join(map(str, [*values, *arguments.hydra]))
        self.refers_to_hydra = "${hydra" in self._texts
        self.origins: dict[str, Layer] = {}  # for each key, the last layer that sets it
        self.hydra_keys = [re.sub(r"^[+~]*|=.*", "", word) for word in arguments.hydra]
        for layer in self.layers.all:
            self._merge(layer)
        self._check_optimizer()
        self._check_objective()
        self._keep_given_values()
        if first:
            OmegaConf.copy_cache(first._config, self._config)
        # Hydra's own folder serves as out, if the user has set it or a sweep needs one.
        has_folder = "hydra.run.dir" in self.hydra_keys or job is not None
        if has_folder and "out" in self._schema.fields and OmegaConf.is_missing(self._config, "out"):
            self._config.out = "${hydra:runtime.output_dir}"
            self.refers_to_hydra = True

    def _merge(self, layer: Layer) -> None:
        self.hydra_keys += [key for key in layer.values if key.startswith("hydra.")]
        values = {key: value for key, value in layer.values.items() if key.partition(".")[0] != "hydra"}
        replaced = [rival for key in values if values[key] not in (None, UNSET) for rival in _REPLACES.get(key, ())]
        for key, value in (dict.fromkeys(filter(self._schema.has, replaced)) | values).items():
            try:
                self._check_known(key, value, layer)
                self._schema.set(self._config, key, self._as_switch(key, value))
            except UserError as error:
                raise _at(layer, error) from None
            self.origins[key] = layer

    def _as_switch(self, key: str, value: Any) -> Any:
        """A key that takes true, false or a word takes every spelling of a bool, which OmegaConf's unions do not."""
        field = self._schema.fields.get(key)
        if field is None or field.type != bool | str or value is UNSET or value == REQUIRED or "${" in str(value):
            return value
        with suppress(OmegaConfBaseException):
            return BooleanNode(value, is_optional=False)._value()
        if value not in field.metadata["choices"]:
            choices = ", ".join(str(choice).lower() for choice in field.metadata["choices"])
            raise UserError(f"{key}={'null' if value is None else value} is not known. Choose from {choices}.")
        return value

    def _check_known(self, key: str, value: Any, layer: Layer) -> None:
        if layer.file and key in self.layers.files.listed_groups and isinstance(value, str):
            raise UserError(
                f"{key} is a group. Choose it under `defaults:`, with the line `- override /{key}: {value}`."
            )
        # A key of the user's own is a misspelling, unless a ${...} uses it or the section that it is in.
        section = key.partition(".")[0]
        is_used = not self._schema.has(section) and re.search(rf"\$\{{\.*{re.escape(section)}[.}}]", self._texts)
        if not (self._schema.has(key) or is_used):
            raise UserError(self._schema.unknown(key, self.layers.files.groups()))

    def _check_optimizer(self) -> None:
        name, is_own_rate = None, True
        for layer in self.layers.all:
            if layer.values.get("optimizer.name", name) != name:
                name, is_own_rate = layer.values["optimizer.name"], name is None
            is_own_rate |= "optimizer.lr" in layer.values
        if not is_own_rate:
            layer = self.origins["optimizer.name"]
            remedy = f"`- override /optimizer: {name}` under `defaults:`" if layer.file else f"optimizer={name}"
            raise _at(layer, f"optimizer.name would keep another optimizer's learning rate. Write {remedy}.")

    def _check_objective(self) -> None:
        name = "mlm"
        for layer in self.layers.all:
            given = layer.values.get("objective.name", name)
            is_whole_config = layer.file and {"optimizer.name", "batch_size", "mask_rate"} <= layer.values.keys()
            if given not in (name, UNSET) and not (layer.is_in("objective") or is_whole_config):
                remedy = f"`- override /objective: {given}` under `defaults:`" if layer.file else f"objective={given}"
                raise _at(layer, f"objective.name would keep another objective's recipe and masks. Write {remedy}.")
            name = given

    def _keep_given_values(self) -> None:
        """Takes the keys that are set after `by_size` off that list."""
        if not (listing := self.origins.get("by_size")):
            return
        later = self.layers.all[self.layers.all.index(listing) + 1 :]
        given = {key for layer in later for key in layer.values}
        if "mask_rate" in given:
            given.add("mask_rate_end")
        # The rule is for our Muon's rate. An optimizer's file comes before the recipe, and so is not among the later.
        of_rate = self.origins.get("optimizer.lr", listing)
        if of_rate.is_in("optimizer") and of_rate.file != "optimizer/muon.yaml":
            given.add("optimizer.lr")
        self._config.by_size = [key for key in self._resolved("by_size") if key not in given]

    def stale_references(self, settings: Any) -> Iterator[str]:
        """Warnings. A ${...} is resolved before the width is known, as it may be part of out."""
        for key in getattr(settings, "by_size", []):
            if f"${{{key}}}" in self._texts and (settings.model.hidden or math.inf) > TUNED_WIDTH:
                yield f"${{{key}}} is {self._resolved(key)}, which a model wider than {TUNED_WIDTH} changes. Set {key}."

    def outranked_groups(self) -> Iterator[str]:
        """Warnings, for the groups on the command line of which later files leave nothing."""
        for group, option in self.layers.typed_groups.items():
            own = next((layer for layer in self.layers.all if layer.file == f"{group}/{option}.yaml"), Layer({}))
            files = {self.origins[key].file for key in own.values if key in self.origins}
            if own.file not in files and (later := sorted(filter(None, files))):
                yield f"{group}={option} has no effect: {later[0]} sets its keys too. Take them out of that file."

    @functools.cached_property
    def hydra(self) -> DictConfig:
        """Hydra's own settings, in a config where they and ours can refer to each other."""
        node = self.layers.files.hydra_node(self.layers.groups)
        if "hydra.job.name" not in self.hydra_keys:
            node.job.name = self._schema.command
        excluded = {"out", *node.job.config.override_dirname.exclude_keys}
        given = [f"{key}={value}" for key, value in self._typed.items() if value is not None and key not in excluded]
        node.job.override_dirname = escaped(",".join(sorted(given)))
        node.runtime.output_dir = "${hydra.run.dir}"
        if self._job is not None:
            node.job.num, node.job.id = self._job, str(self._job)
            node.runtime.output_dir = "${hydra.sweep.dir}/${hydra.sweep.subdir}"
        self._config.hydra = node
        HydraConfig.instance().set_config(self._config)  # for ${hydra:...}
        return self._config.hydra

    def _resolved(self, key: str) -> Any:
        try:
            value = OmegaConf.select(self._config, key, default=REQUIRED)
            if OmegaConf.is_config(value):
                return OmegaConf.to_container(value, resolve=True)
            return self._as_switch(key, value)
        except (OmegaConfBaseException, RecursionError) as error:
            key, cause = getattr(error, "full_key", None) or key, str(error).partition("\n")[0].rstrip(".")
            message = f"{key}: {cause}. Mend the ${{...}}, or for the plain text write \\${{."
            raise _at(self.origins.get(key.partition("[")[0], Layer({})), message) from None

    def tree(self, resolve: bool = True) -> dict[str, Any]:
        """Without Hydra's own settings."""
        if resolve and self.refers_to_hydra:
            self.hydra  # noqa: B018
        tree: Any = OmegaConf.to_container(self._config)
        tree.pop("hydra", None)
        # Text from the command line has no ${...} but escaped ones, and is shown as it was typed.
        as_typed = [key for key in self._typed if is_text(self._schema.fields.get(key)) and not is_interpolated(key)]
        return tree | {name: self._resolved(name) for name in tree if resolve or name in as_typed}

    def settings(self, resolve: bool = True) -> Any:
        return self._schema.settings(self.tree(resolve))


def compose_settings(name: str, arguments: Arguments) -> Any:
    return Config(name, arguments).settings()
