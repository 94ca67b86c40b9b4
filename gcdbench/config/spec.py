"""The spec of one run: its components and training settings, with every default resolved."""

from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    computed_field,
    field_validator,
    model_validator,
)

from gcdbench.config.continual import Continual, require_fitting, require_protocol
from gcdbench.config.parents import INHERITED, ChildParams, Parent, require_possible_parents
from gcdbench.config.recipes import (
    ADAMW_LEARNING_RATE,
    DEFAULT_COMPONENTS,
    addons_by_name,
    as_mappings,
    component_spec,
    has_adapters,
    overlay,
    unknown_in_papers,
    with_defaults,
    with_recipes,
)
from gcdbench.config.validation import Selection, Validation
from gcdbench.core import registry
from gcdbench.core.errors import InputError, did_you_mean, suggest
from gcdbench.core.keys import key_of
from gcdbench.core.registry import KINDS, ComponentSpec, Read
from gcdbench.core.settings import NotInKey, Seed, Settings, explain, flatten, problem, validated
from gcdbench.store import migrate

Precision = Literal["auto", "float32", "bf16"]
MOST_EPOCHS, MOST_BATCH_SIZE, MOST_VIEWS = 1_000_000, 65_536, 1_000
_BASELINE = {"method": "frozen"}


def _check_views(views: Any) -> Any:
    if views != "live" and (type(views) is not int or views < 1):
        raise problem(f"expected 'live', or the number of views in a token bank (such as 8), got {views!r}.")
    if views != "live" and views > MOST_VIEWS:
        raise problem(f"{views:,} stored views are over the limit of {MOST_VIEWS:,}. Use fewer, or 'live'.")
    return views


def _check_num_classes(count: Any) -> Any:
    if count not in ("given", "estimate") and (type(count) is not int or count < 1):
        hint = did_you_mean(count, ("given", "estimate"))
        raise problem(f"expected 'given', 'estimate' or a number of classes, got {count!r}.{hint}")
    return count


def _is_unset(value: object) -> bool:
    """Such a field is left out when the spec is written, so that what is written is a valid config."""
    return value is None


class TrainingSpec(Settings):
    """The settings under `training`."""

    epochs: int = Field(200, ge=0, le=MOST_EPOCHS, description="Number of epochs. The last one is scored.")
    batch_size: int = Field(
        128, ge=2, le=MOST_BATCH_SIZE, description="Number of images in a step. Each gives several views."
    )
    views: Annotated[int | Literal["live"], BeforeValidator(_check_views)] = Field(
        "live",
        description="`live` augments the images anew at every step. A number stores that many views of each "
        "image in a token bank, which is much faster.",
    )
    bank_seed: Seed = Field(0, description="Seed of the token bank's views.")
    precision: Precision = Field("auto", description="`auto` takes bf16 where the hardware has it.")
    optimizer: Literal["sgd", "adamw"] = Field(
        "sgd", description="The optimiser of every weight that has none of its own."
    )
    lr: float = Field(
        0.1, gt=0, description=f"Peak learning rate. With `adamw` the default is {ADAMW_LEARNING_RATE}."
    )
    lr_scaling: Literal["none", "linear", "sqrt"] = Field(
        "none", description="Multiplies `lr` by batch_size / 128 (`linear`), or by its square root (`sqrt`)."
    )
    warmup_epochs: int = Field(
        0, ge=0, description="Number of first epochs in which the learning rate rises linearly from 0."
    )
    final_lr_fraction: float = Field(
        1e-3, ge=0, le=1, description="The cosine schedule ends at this share of the peak learning rate."
    )
    backbone_lr_scale: float = Field(1.0, ge=0, description="Multiplies `lr` for pretrained weights.")
    ffn_lr_scale: float = Field(
        1.0, ge=0, description="Multiplies `lr` for an FFN variant's new weights, unless it sets their own."
    )
    head_lr_scale: float = Field(
        1.0, ge=0, description="Multiplies `lr` for the weights of the method and of its add-ons."
    )
    adapter_lr_scale: float = Field(
        1.0,
        ge=0,
        description="Multiplies `lr` for modules that are added to the trained blocks, such as LoRA's.",
    )
    momentum: float = Field(0.9, ge=0, lt=1, description="SGD's momentum, or AdamW's first beta.")
    weight_decay: float = Field(
        5e-5, ge=0, description="Weight decay. AdamW's is decoupled from the gradient."
    )
    decay_biases_and_norms: bool = Field(
        False, description="Whether weight decay also applies to biases and to the scales of norms."
    )
    clip_grad_norm: float | None = Field(
        None, gt=0, description="Scales a step's whole gradient down to at most this norm."
    )
    eval_every: Annotated[int, NotInKey()] = Field(
        0, ge=0, description="Logs the accuracy after every this many epochs. With 0 it is never logged."
    )
    keep_weights: Annotated[bool, NotInKey()] = Field(
        True, description="Whether to store the trained weights, which `predict` and the report's maps need."
    )

    @model_validator(mode="after")
    def _warm_up_within_the_run(self) -> Self:
        if self.warmup_epochs > self.epochs:
            raise problem(
                f"{self.warmup_epochs} is more than the {self.epochs} epochs of training. The nearest valid "
                f"value is {self.epochs}.",
                "warmup_epochs",
            )
        return self


class RunSpec(Settings):
    """All the settings of one run. Unset values come from the recipes of its dataset, method and backbone.

    Its fields are the keys of a config: `dataset`, `backbone`, `method`, `ffn`, `addons`, `evaluator`,
    `augmentation`, `training`, `num_classes`, `estimator`, `held_out`, `continual`, `recipe` and `seed`.

    Examples:
        >>> spec = RunSpec.parse({"dataset": "digits", "backbone": "dinov2-vits14", "method": "simgcd"})
        >>> spec.ffn.name, spec.training.optimizer
        ('standard', 'sgd')
    """

    dataset: SerializeAsAny[ComponentSpec] = Field(description="The images and their split.")
    backbone: SerializeAsAny[ComponentSpec] = Field(
        description="The pretrained network, and how many of its blocks train."
    )
    method: SerializeAsAny[ComponentSpec] = Field(description="The GCD method: its heads and its loss.")
    ffn: SerializeAsAny[ComponentSpec] = Field(description="The feed-forward layer of the last blocks.")
    evaluator: SerializeAsAny[ComponentSpec] = Field(
        description="Turns the trained model's outputs into clusters."
    )
    augmentation: SerializeAsAny[ComponentSpec] = Field(description="Draws the training views of an image.")
    addons: dict[str, SerializeAsAny[ComponentSpec]] = Field(
        {}, exclude_if=lambda addons: not addons, description="The add-ons that are added to the method."
    )
    """By name, in alphabetical order. A config may also give them as a list."""
    training: TrainingSpec = Field(TrainingSpec(), description="The epochs, the views and the optimiser.")
    num_classes: Annotated[int | Literal["given", "estimate"], BeforeValidator(_check_num_classes)] = Field(
        "given",
        description="Number of known and novel classes together. `given` takes the true count, and "
        "`estimate` has the estimator find it.",
    )
    estimator: SerializeAsAny[ComponentSpec] = Field(
        description="Finds the number of classes, under `num_classes: estimate`."
    )
    held_out: bool = Field(
        False, description="Whether to also score the test split, which training never sees."
    )
    continual: Continual | None = Field(
        None, exclude_if=_is_unset, description="Makes the run continual: further classes arrive in stages."
    )
    recipe: Annotated[Literal["default", "paper", "closest"], NotInKey()] = Field(
        "default",
        exclude_if=lambda recipe: recipe == "default",
        description="`paper` gives the run its published settings, and refuses it if some are unknown. "
        "`closest` takes the defaults for those. Settings that the config gives win over both.",
    )
    seed: Seed = Field(0, description="Seed of the batches, the views and the new weights.")
    validation: Validation | None = Field(None, exclude_if=_is_unset)
    """Set by `select`, for a candidate's run on the labelled images alone."""
    selection: Selection | None = Field(None, exclude_if=_is_unset)
    """Set by `select`, for a winner's run on the whole split."""
    given: Annotated[tuple[str, ...], NotInKey()] = ()
    """The dotted keys of the settings that the user gave. The others are defaults. Tables are named by it."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def titles(self) -> dict[str, str]:
        """The components' titles by `KIND NAME`. A record keeps them, so that a table needs no plugin."""
        named = [(kind, params.name) for kind, params in self.components()]
        named += [("method", name) for name in self.extends]
        titles = {f"{kind} {name}": vars(registry.get(kind, name)).get("title") for kind, name in named}
        return {key: title for key, title in titles.items() if title}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def remarks(self) -> dict[str, str]:
        """The words that a component adds to its name under these settings, by `KIND NAME`."""
        return {
            f"{kind} {params.name}": words
            for kind, params in self.components()
            if (words := registry.get(kind, params.name).remark(params))
        }

    @classmethod
    def parse(cls, values: Mapping[str, Any], compared_ffns: Collection[str] = ()) -> Self:
        """Builds a spec from the settings of one run.

        Args:
            values: Nested settings, as in a config without `grid` and `seeds`, or a spec's dump.
            compared_ffns: The FFNs of the config's other runs, which can raise the default number of
                trained blocks.

        Returns:
            The spec, with every default filled in.

        Raises:
            InputError: If a setting is wrong. The message names the setting and the fix.
        """
        try:
            return cls.model_validate(dict(values), context=compared_ffns)
        except ValidationError as error:
            raise explain(error) from None

    @classmethod
    def from_record(cls, values: Mapping[str, Any]) -> Self:
        """Reads the spec of a stored run.

        A setting that was added after the run takes the value that the run had, not today's default.

        Args:
            values: The record's `spec`.

        Returns:
            The spec that the run had.
        """
        return cls.parse(migrate.spec(values))

    def component(self, kind: str) -> Any:
        """Looks up one of the run's components.

        Args:
            kind: Such as `method` or `ffn`.

        Returns:
            The registered class.
        """
        return registry.get(kind, getattr(self, kind).name)

    def components(self) -> list[tuple[str, ComponentSpec]]:
        """Lists the run's components, its add-ons included.

        Returns:
            The kind and the parameters of each.
        """
        single = [(kind, getattr(self, kind)) for kind in KINDS]
        return single + [("addon", addon) for addon in self.addons.values()]

    @property
    def trains(self) -> bool:
        """Whether the method trains, which `frozen` does not."""
        return self.component("method").trains

    @property
    def extends(self) -> list[str]:
        """The registered methods that the run's method is a subclass of, the nearest first."""
        return list(_base_methods(self.component("method")))

    @property
    def reads(self) -> frozenset[Read]:
        """All that the method and the add-ons read from the network."""
        return frozenset().union(*(learner.reads for learner in self._learners()))

    @property
    def uses_class_names(self) -> bool:
        """Whether the method or an add-on reads the names of the known classes."""
        return any(learner.uses_class_names for learner in self._learners())

    @property
    def uses_groups(self) -> bool:
        """Whether the method or an add-on reads the groups of the images."""
        return any(learner.uses_groups for learner in self._learners())

    def _learners(self) -> list[Any]:
        return [self.component("method"), *(registry.get("addon", name) for name in self.addons)]

    def identity(self) -> dict[str, Any]:
        """Selects what enters the run's hash.

        Returns:
            The settings and the component versions that the result depends on.
        """
        values = {kind: registry.identity(kind, getattr(self, kind)) for kind in KINDS}
        values |= self._identity_without(
            {*KINDS, "addons", "training", "given", *RunSpec.model_computed_fields}
        )
        values["training"] = self._training_identity()
        if self.addons:
            values["addons"] = {name: registry.identity("addon", own) for name, own in self.addons.items()}
        if self.training.views == "live":
            del values["training"]["bank_seed"]
        if self.num_classes != "estimate":
            del values["estimator"]
        if not self.trains:
            values["training"] = {"precision": self.training.precision}
            del values["augmentation"]
            values |= {"continual": self.continual.draw()} if self.continual else {}
        return values

    def _training_identity(self) -> dict[str, Any]:
        """Leaves out the learning rates that no weight has, so that an axis over one makes a single run."""
        values = self.training.identity()
        if not has_adapters(self.addons) and self.training.adapter_lr_scale == 1:
            del values["adapter_lr_scale"]
        if self.ffn.name == DEFAULT_COMPONENTS["ffn"]:
            del values["ffn_lr_scale"]
        return values

    def recipe_for(self, kind: str) -> ComponentSpec:
        """Finds the component that the run would have if its config did not name one.

        Args:
            kind: Such as `evaluator`.

        Returns:
            That component's parameters.
        """
        values = with_recipes(
            {"dataset": self.dataset, "backbone": self.backbone, "method": self.method.name}
        )
        return component_spec(kind, values[kind])

    def untrained(self) -> Self:
        """Derives the run that clusters the pretrained features of the same images.

        Returns:
            A spec of the method `frozen`.
        """
        kept = ("dataset", "backbone", "training", "given")
        return self.parse({name: getattr(self, name) for name in kept} | _BASELINE)

    def parent(self, **changes: Any) -> Self:
        """Derives the run whose weights this one starts from, as SPTNet starts from SimGCD's.

        Args:
            **changes: Top-level settings to replace in it.

        Returns:
            The parent's spec.
        """
        assert isinstance(self.method, ChildParams)
        given = sorted({path.removeprefix("method.parent.") for path in self.given})
        own: dict[str, Any] = {
            "method": self.method.parent.method,
            "training": self.method.parent.training,
            "given": given,
        }
        own["addons"] = overlay(self.model_dump().get("addons", {}), self.method.parent.addons)
        return self.parse({name: getattr(self, name) for name in INHERITED} | own | changes)

    def with_parent(self, parent: "RunSpec") -> Self:
        """Makes this run start from another.

        Args:
            parent: The run whose method and training settings become the parent's.

        Returns:
            The changed spec.
        """
        values = self.model_dump()
        values["method"]["parent"] |= _parent_settings(parent)
        return self.parse(values)

    @model_validator(mode="before")
    @classmethod
    def _resolve(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        typed = as_mappings(
            {key: value for key, value in data.items() if key not in cls.model_computed_fields}
        )
        values = with_defaults(typed, info.context or ())
        if "given" not in values:  # a dump has every setting, and says which of them were given
            addons = addons_by_name(typed.get("addons"))
            values["given"] = sorted(flatten(typed | {"addons": addons}).keys() - {"seed"})
            if typed.get("recipe") == "paper" and (reasons := unknown_in_papers(values, values["given"])):
                raise InputError(
                    f"recipe: {'; '.join(reasons)}. Give what is unknown in the config, or write "
                    "`recipe: closest` to take gcdbench's defaults."
                )
        method = registry.get("method", values["method"]["name"])
        require_protocol(values["method"]["name"], is_continual=values.get("continual") is not None)
        if method.parent_method:
            require_possible_parents(values["method"]["name"])
            return _with_parent(values, typed, method.parent_method)
        return values if method.trains else _untrained(values)

    @field_validator(*KINDS, mode="before")
    @classmethod
    def _use_own_parameters(cls, value: Any, info: ValidationInfo) -> Any:
        return component_spec(str(info.field_name), value)

    @field_validator("addons", mode="before")
    @classmethod
    def _use_addons_own_parameters(cls, value: Any) -> Any:
        return {
            name: validated(registry.get("addon", name).Params, values, f"addons.{name}")
            for name, values in addons_by_name(value).items()
        }

    @model_validator(mode="after")
    def _refuse_unserved_pairings(self) -> Self:
        method = self.component("method")
        require_fitting(self)
        _require_output("evaluator", self.evaluator, self.method.name)
        if self.num_classes == "estimate":
            source = _BASELINE["method"] if method.uses_class_count else self.method.name
            _require_output("estimator", self.estimator, source)
        if "pixels" in method.reads and self.training.views != "live":
            raise problem(
                f"the method '{self.method.name}' changes pixels, and a token bank holds only what the "
                "frozen blocks computed from the unchanged pixels. Use 'live'.",
                "training.views",
            )
        if "pixels" in self.reads and self.training.views != "live":
            raise problem(
                "an add-on reads pixels, which a token bank does not hold. Use 'live'.", "training.views"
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


def distinct(specs: Iterable[RunSpec]) -> list[RunSpec]:
    """Drops every spec that would give the same run as an earlier one."""
    runs: dict[str, RunSpec] = {}
    for spec in specs:
        runs.setdefault(spec_key(spec), spec)
    return list(runs.values())


def spec_key(spec: RunSpec) -> str:
    """Hashes a spec's settings. Unlike a run's hash, this needs no data to be read."""
    return key_of([spec.identity(), list(map(str, spec.locations()))])


@cache
def _base_methods(method: type) -> tuple[str, ...]:
    names = {registry.get("method", name): name for name in registry.names("method")}
    return tuple(names[base] for base in method.__mro__[1:] if base in names)


def _require_output(kind: str, reader: ComponentSpec, method: str) -> None:
    outputs = registry.get("method", method).outputs
    if (output := registry.build(kind, reader).output) in outputs:
        return
    if hasattr(reader, "embedding"):
        raise problem(
            f"the method '{method}' gives no {output!r}. {suggest(output, outputs)}", f"{kind}.embedding"
        )
    others = (component_spec(kind, {"name": name}) for name in registry.names(kind))
    fitting = [other.name for other in others if registry.build(kind, other).output in outputs]
    raise problem(
        f"'{reader.name}' reads {output}, which the method '{method}' does not give. "
        f"Choices: {', '.join(fitting)}.",
        kind,
    )


def _with_parent(values: dict[str, Any], typed: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Fills in the parent's settings as the same config would for a run of the parent's method."""
    parent = validated(Parent, values["method"].get("parent", {}), "method.parent")
    if parent.method.get("name", name) != name:
        raise InputError(f"method.parent.method.name: the parent is always '{name}'. Remove it.")
    params = registry.get("method", name).Params
    validated(params, parent.method | {"name": name}, "method.parent.method")
    validated(TrainingSpec, parent.training, "method.parent.training")
    validated(TrainingSpec, typed.get("training", {}), "training")
    shared = {key: value for key, value in typed["method"].items() if key in params.model_fields}
    shared.pop("parent", None)  # a parent may have a parent of its own
    addons, typed_addons = values.get("addons") or {}, addons_by_name(typed.get("addons"))
    if stray := parent.addons.keys() - addons.keys():
        raise InputError(
            f"method.parent.addons: the run has no add-on '{min(stray)}'. List it under `addons`."
        )
    spec = RunSpec.parse(
        {key: values[key] for key in INHERITED if key in values}
        | {"addons": overlay({each: typed_addons.get(each, {}) for each in addons}, parent.addons)}
        | {"method": shared | parent.method | {"name": name}}
        | {"training": {**typed.get("training", {}), **parent.training}}
    )
    own_addons = {}
    for addon, of_parent in spec.addons.items():
        of_child = validated(type(of_parent), addons[addon], f"addons.{addon}").identity()
        if other := {key: value for key, value in of_parent.identity().items() if value != of_child[key]}:
            own_addons[addon] = other
    return overlay(values, {"method": {"parent": _parent_settings(spec) | {"addons": own_addons}}})


def _parent_settings(parent: RunSpec) -> dict[str, Any]:
    return {"method": parent.method.identity(), "training": parent._training_identity()}


def _untrained(values: dict[str, Any]) -> dict[str, Any]:
    """Drops the settings that only training uses, so that a grid over them runs `frozen` just once."""
    for kind in DEFAULT_COMPONENTS:
        component_spec(kind, values[kind])
    for name, own in addons_by_name(values.get("addons")).items():
        validated(registry.get("addon", name).Params, own, f"addons.{name}")
    training = validated(TrainingSpec, values.get("training", {}), "training")
    return values | {
        **as_mappings(DEFAULT_COMPONENTS),
        "addons": {},
        "backbone": values["backbone"] | {"trained_blocks": 0},
        "training": {"epochs": 0, "precision": training.precision, "keep_weights": training.keep_weights},
    }
