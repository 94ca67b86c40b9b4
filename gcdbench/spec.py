"""The spec of one run: its components and training settings, with every default resolved."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from gcdbench import registry
from gcdbench.errors import InputError, suggest
from gcdbench.registry import KINDS, ComponentSpec
from gcdbench.settings import NotInKey, Seed, Settings, explain, problem

Precision = Literal["auto", "float32", "bf16"]
_DEFAULT_COMPONENTS = {"ffn": "standard", "augmentation": "crop"}
_DEFAULT_FFN_BLOCKS = 2


def _check_views(views: Any) -> Any:
    if views != "live" and (type(views) is not int or views < 1):
        raise problem(f"expected 'live', or the number of views in a token bank (such as 8), got {views!r}.")
    return views


class TrainingSpec(Settings):
    epochs: int = Field(200, ge=0, description="passes over the images; the last one is scored")
    batch_size: int = Field(128, ge=2, description="images a step, before they are multiplied into views")
    views: Annotated[int | Literal["live"], BeforeValidator(_check_views)] = Field(
        "live", description="fresh views at every step, or the number kept in a token bank"
    )
    bank_seed: Seed = Field(0, description="seed of the token bank's views")
    precision: Precision = Field("auto", description="auto takes bf16 where the hardware has it")
    lr: float = Field(0.1, gt=0, description="SGD's rate at the first epoch")
    final_lr_fraction: float = Field(1e-3, ge=0, le=1, description="where the cosine schedule ends")
    backbone_lr_scale: float = Field(1.0, ge=0, description="multiplies the rate of pretrained weights")
    ffn_lr_scale: float = Field(1.0, ge=0, description="multiplies the rate of an FFN variant's weights")
    head_lr_scale: float = Field(1.0, ge=0, description="multiplies the rate of the method's weights")
    momentum: float = Field(0.9, ge=0, lt=1, description="SGD's momentum")
    weight_decay: float = Field(5e-5, ge=0, description="SGD's weight decay")
    decay_biases_and_norms: bool = Field(False, description="whether decay applies to vectors too")
    eval_every: Annotated[int, NotInKey()] = Field(
        0, ge=0, description="log accuracy every so many epochs; 0 for never"
    )


class RunSpec(Settings):
    """One run. Unset values come from the recipes of its dataset, method and backbone."""

    dataset: SerializeAsAny[ComponentSpec]
    backbone: SerializeAsAny[ComponentSpec]
    method: SerializeAsAny[ComponentSpec]
    ffn: SerializeAsAny[ComponentSpec]
    evaluator: SerializeAsAny[ComponentSpec]
    augmentation: SerializeAsAny[ComponentSpec]
    training: TrainingSpec = TrainingSpec()
    seed: Seed = 0

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate a mapping, raising `InputError` with the field and the fix."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise explain(error) from None

    def component(self, kind: str) -> Any:
        """The class of one of the run's components."""
        return registry.get(kind, getattr(self, kind).name)

    @property
    def trains(self) -> bool:
        return self.component("method").trains

    def identity(self) -> dict[str, Any]:
        """The settings and component versions that the result depends on."""
        values = super().identity() | {kind: registry.identity(kind, getattr(self, kind)) for kind in KINDS}
        if self.training.views == "live":
            del values["training"]["bank_seed"]
        if not self.trains:
            values["training"] = {"precision": self.training.precision}
            del values["augmentation"]
        return values

    @model_validator(mode="before")
    @classmethod
    def _resolve(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        values = with_recipes(data)
        backbone = _component_spec("backbone", values["backbone"])
        trained_blocks = backbone.trained_blocks
        defaults = dict(registry.get("backbone", backbone.name).recipe(backbone))
        if "blocks" in registry.get("ffn", values["ffn"]["name"]).Params.model_fields:
            defaults["ffn"] = {"blocks": max(1, min(_DEFAULT_FFN_BLOCKS, trained_blocks))}
        values = _overlay(defaults, values)
        return values if registry.get("method", values["method"]["name"]).trains else _untrained(values)

    @field_validator(*KINDS, mode="before")
    @classmethod
    def _use_own_parameters(cls, value: Any, info: ValidationInfo) -> Any:
        return _component_spec(str(info.field_name), value)

    @model_validator(mode="after")
    def _refuse_unserved_pairings(self) -> Self:
        method, evaluator = self.component("method"), self.component("evaluator")
        if evaluator.output not in method.outputs:
            fitting = [
                name
                for name in registry.names("evaluator")
                if registry.get("evaluator", name).output in method.outputs
            ]
            raise problem(
                f"'{self.evaluator.name}' reads {evaluator.output}, which the method '{self.method.name}' "
                f"does not give. {suggest(self.evaluator.name, fitting)}",
                "evaluator",
            )
        if "pixels" in method.reads and self.training.views != "live":
            raise problem(
                f"the method '{self.method.name}' reads pixels, which a token bank lacks. Use 'live'.",
                "training.views",
            )
        if self.training.views != "live" and self.training.views < (needed := len(method.views)):
            raise problem(
                f"the method '{self.method.name}' needs {needed} different views of an image. "
                f"The nearest valid value is {needed}.",
                "training.views",
            )
        replaced, trained = getattr(self.ffn, "blocks", 0), getattr(self.backbone, "trained_blocks", 0)
        if replaced > trained:
            raise problem(
                f"'{self.ffn.name}' would replace the FFN of {replaced} blocks, but "
                f"backbone.trained_blocks is {trained}. A variant never changes which blocks train, so "
                "raise backbone.trained_blocks to match.",
                "ffn.blocks",
            )
        return self


def with_recipes(values: Mapping[str, Any]) -> dict[str, Any]:
    """Lay what the user set over the dataset's and the method's recipes. Then every component has a name."""
    values = _as_mappings(values)
    for kind in ("dataset", "backbone", "method"):
        if "name" not in values.get(kind, {}):
            raise InputError(f"{kind}: is required. Choices: {', '.join(registry.names(kind))}.")
    dataset = registry.get("dataset", values["dataset"]["name"])
    method = registry.get("method", values["method"]["name"])
    merged = _as_mappings(_DEFAULT_COMPONENTS | {"evaluator": method.default_evaluator})
    for layer in (dataset.recipe, method.recipe(values["dataset"]["name"]), values):
        merged = _overlay(merged, _as_mappings(layer))
    return merged


def _untrained(values: dict[str, Any]) -> dict[str, Any]:
    """Drop what only training uses, so that such a method runs once however the grid varies it."""
    for kind in _DEFAULT_COMPONENTS:
        _component_spec(kind, values[kind])
    training = _validated(TrainingSpec, values.get("training", {}), "training")
    return values | {
        **_as_mappings(_DEFAULT_COMPONENTS),
        "backbone": values["backbone"] | {"trained_blocks": 0},
        "training": {"epochs": 0, "precision": training.precision},
    }


def _component_spec(kind: str, values: Mapping[str, Any]) -> Any:
    return _validated(registry.get(kind, values["name"]).Params, values, kind)


def _validated(model: type[Settings], values: Any, field: str) -> Any:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise explain(error, field) from None


def _as_mappings(values: Mapping[str, Any]) -> dict[str, Any]:
    """A bare name stands for that component with its defaults."""
    mappings = {
        key: value.model_dump() if isinstance(value, Settings) else value for key, value in values.items()
    }
    return {
        key: {"name": value} if key in KINDS and not isinstance(value, Mapping) else value
        for key, value in mappings.items()
    }


def _overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    if "name" in below and above.get("name", below["name"]) != below["name"]:
        return dict(above)  # a recipe's parameters for one component say nothing about another
    merged = dict(below)
    for key, value in above.items():
        both_nest = isinstance(value, Mapping) and isinstance(below.get(key), Mapping)
        merged[key] = _overlay(below[key], value) if both_nest else value
    return merged
