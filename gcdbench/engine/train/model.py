"""The model that a run trains, stores and predicts with: an encoder, a method's heads and any add-ons."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from gcdbench.components.addons.base import Addon
from gcdbench.components.backbones.base import Backbone
from gcdbench.components.ffn.base import FFN
from gcdbench.components.hooks import ContinualStage, Learner
from gcdbench.components.network.encoder import Encoder
from gcdbench.components.network.inputs import Inputs
from gcdbench.components.network.tail import Encoded
from gcdbench.components.upstream import MaskStage, Upstream
from gcdbench.config.spec import Precision, RunSpec, TrainingSpec
from gcdbench.core import registry
from gcdbench.core.errors import InputError, TrainingError
from gcdbench.data.split import Images
from gcdbench.engine import hardware
from gcdbench.engine.stage import Progress, unwatched
from gcdbench.engine.train.inheritance import Inheritance
from gcdbench.engine.views import arrays
from gcdbench.engine.views.arrays import Rows
from gcdbench.engine.views.pixels import Pick
from gcdbench.engine.views.sources import LiveSource
from gcdbench.methods.base import Batch, Method, Outputs, Setup

Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class Model:
    """`addons` holds the add-ons by name. `inherited` says which parts of a parent's weights it took."""

    encoder: Encoder
    method: Method
    precision: Precision
    addons: Mapping[str, Addon]
    inherited: Mapping[str, bool] = field(default_factory=dict)
    stage: int | None = None
    """Its stage in a continual run."""

    @property
    def reads_pixels(self) -> bool:
        return "pixels" in self.encoder.tail.reads

    @cached_property
    def is_built_in(self) -> bool:
        """Whether no plugin has a part in it."""
        return all(kind.__module__.startswith("gcdbench.") for kind in self._component_classes())

    @cached_property
    def allows_replay(self) -> bool:
        """Whether every component says so itself. What a subclass adds is not covered by its base's word."""
        return all(vars(kind).get("allows_replay") for kind in self._component_classes())

    def _component_classes(self) -> set[type]:
        ffns = (module for module in self.encoder.tail.modules() if isinstance(module, FFN))
        return set(map(type, (*self.heads().values(), *ffns)))

    def encode(self, inputs: Inputs, batch: Batch | None = None) -> Encoded:
        """Gives what the method reads: the network's output, after the add-ons have changed it."""
        encoded = self.run_network(inputs, batch)
        for addon in self.addons.values():
            encoded = changed_by(addon, encoded)
        return encoded

    def run_network(self, inputs: Inputs, batch: Batch | None) -> Encoded:
        if inputs.pixels is not None and "pixels" in self.method.reads:
            inputs = Inputs(pixels=self.method.change_pixels(inputs.pixels, batch))
        return self.encoder(inputs)

    @torch.no_grad()
    def embed(
        self, images: int, read: Callable[[list[Rows]], Iterable[Inputs]], progress: Progress = unwatched
    ) -> Outputs:
        """Gives the method's outputs for all images. Of several views, all first views come first.

        Args:
            images: The number of images.
            read: Takes batches of image numbers, and gives the inputs of each.
            progress: Is told the finished share.
        """
        self.set_training(False)
        parts, batches = [], list(arrays.chunks(images))
        for rows, inputs in zip(batches, read(batches), strict=True):
            with hardware.autocast(self.precision):
                outputs = self.method.predict(self.encode(inputs), inputs)
            # A copy, since a view of the class token would keep every patch alive.
            copies = {name: value.to(torch.float32, copy=True) for name, value in outputs.items()}
            parts.append({name: value.unflatten(0, (-1, len(rows))) for name, value in copies.items()})
            progress((rows[-1] + 1) / images)
        self.set_training(True)
        joined = {name: torch.cat([part[name] for part in parts], dim=1).flatten(0, 1) for name in parts[0]}
        if not all(output.isfinite().all() for output in joined.values()):
            raise TrainingError("The model's outputs are not finite. Try a lower training.lr.")
        return joined

    def embed_images(self, images: Images, backbone: Backbone, progress: Progress = unwatched) -> Outputs:
        """Gives the method's outputs for the centre crops of images that are read only once."""
        source = LiveSource(images, backbone, augmentations=[])
        return self.embed(len(images), lambda batches: source.read(list(map(Pick, batches))), progress)

    def heads(self) -> dict[str, Learner]:
        """The method and the add-ons, by the prefix that their weights have in `state`."""
        return {"method": self.method, **{f"addons.{name}": addon for name, addon in self.addons.items()}}

    def set_training(self, mode: bool) -> None:
        for part in (self.encoder.tail, *self.heads().values()):
            part.train(mode)

    def trained_weights(self) -> dict[str, nn.Parameter]:
        """Every weight that takes a gradient, once, under its name in `state`."""
        names: dict[nn.Parameter, str] = {}
        for prefix, part in {"": self.encoder, **self.heads()}.items():
            for name, weight in part.named_parameters(prefix):
                names.setdefault(weight, name)
        return {name: weight for weight, name in names.items() if weight.requires_grad}

    def trained_parameters(self) -> int:
        return sum(weight.numel() for weight in self.trained_weights().values())

    def state(self) -> dict[str, Tensor]:
        """All weights and buffers that the pretrained backbone cannot supply."""
        state = self.encoder.own_state()
        for prefix, part in self.heads().items():
            state |= part.state_dict(prefix=f"{prefix}.")
        return state

    def load(self, state: Weights) -> None:
        """Loads stored weights, each of which must have a place. Any other weights stay as they are."""
        own = self.state()
        if unexpected := state.keys() - own.keys():
            raise TrainingError(f"The stored weights do not fit this model: it has no {min(unexpected)}.")
        for name, value in state.items():
            if value.shape != own[name].shape:
                raise TrainingError(
                    f"The stored weights do not fit this model: {name} is stored as {tuple(value.shape)}, "
                    f"and starts as {tuple(own[name].shape)}. Give it its final shape in __init__, where "
                    "`setup.num_images` is the number of images."
                )
            own[name].copy_(value)


def changed_by(addon: Addon, encoded: Encoded) -> Encoded:
    """Applies both hooks by which an add-on changes the network's output."""
    if not isinstance(changed := addon.change_encoded(encoded), Encoded):
        raise TrainingError(
            f"change_encoded() of the add-on '{addon.params.name}' returned a {type(changed).__name__}. "
            "Return dataclasses.replace(encoded, features=...)."
        )
    return replace(changed, features=addon.change_features(changed.features))


def new_model(
    spec: RunSpec,
    images: int,
    known: int,
    classes: int | None,
    known_names: Sequence[str] = (),
    upstream: Mapping[str, Weights] | None = None,
    *,
    groups: int = 0,
    parent: Weights | None = None,
    stage: ContinualStage | None = None,
) -> Model:
    """Builds a run's model. Each part draws from its own random stream, so variants start from equal heads.

    Args:
        spec: The run.
        images: The number of training images.
        known: The number of known classes.
        classes: The number of all classes, if the run has one.
        known_names: The names of the known classes.
        upstream: The trained weights of each upstream stage, by kind. Leave them out if a finished run's
            weights will be loaded next.
        groups: The number of groups of images.
        parent: The weights of the run that this one starts from. It takes those parts that fit.
        stage: Its place in a continual run.
    """
    backbone: Backbone = registry.build("backbone", spec.backbone)
    stages, trained = [each for *_, each in declared_upstream(spec, known)], upstream or {}
    mask_model = next(
        (new_upstream_model(each, backbone) for each in stages if isinstance(each, MaskStage)), None
    )
    with hardware.torch_stream(spec.seed, "ffn"):
        encoder = Encoder(backbone, spec.ffn, spec.reads, mask_model).to(hardware.device())
    for each in stages:
        if each.kind in trained:
            each.initialise(encoder, trained[each.kind])
    setup = Setup(
        encoder,
        backbone.architecture.width,
        backbone.params.image_size,
        backbone.architecture.patch_size,
        known,
        classes if spec.component("method").uses_class_count else None,
        spec.training.epochs,
        steps_an_epoch(images, spec.training),
        tuple(known_names) if spec.uses_class_names else None,
        {each.kind: partial(new_upstream_model, each, backbone, trained.get(each.kind)) for each in stages},
        num_images=images,
        _num_groups=groups if spec.uses_groups else None,
        _stage=stage or ContinualStage(0, 0),
    )
    # Add-ons come first, so that a method's teacher is a copy of the network with their modules in it.
    addons = {}
    for name, params in spec.addons.items():
        with hardware.torch_stream(spec.seed, "addon", name):
            addons[name] = registry.build("addon", params, setup)
    # The method finds its parent's blocks in place, so that it can wrap them or copy them for a teacher.
    inheritance = Inheritance(parent or {})
    inheritance.copy_into(encoder.own_state())
    with hardware.torch_stream(spec.seed, "heads"):
        method = registry.build("method", spec.method, setup)
    for part in (encoder, method, *addons.values()):
        part.to(hardware.device())
    model = Model(encoder, method, spec.training.precision, addons, stage=stage.number if stage else None)
    if parent:
        inheritance.copy_into(model.state())
        inheritance.require_blocks(model.state())
    return replace(model, inherited=inheritance.parts())


def declared_upstream(spec: RunSpec, known: int) -> Iterator[tuple[str, str, Upstream]]:
    """Yields each upstream stage of a run, after the kind and the name of the component that declares it."""
    owners: dict[str, str] = {}
    for kind, params in spec.components():
        if kind in ("ffn", "method", "addon"):
            for stage in registry.get(kind, params.name).upstream(params, spec.reads):
                if stage.kind in owners:
                    raise InputError(
                        f"'{owners[stage.kind]}' and '{params.name}' both declare an upstream stage of the "
                        f"kind '{stage.kind}'. Rename one of the two."
                    )
                owners[stage.kind], stage.num_known = params.name, known
                if stage.follows_run_seed:
                    stage.seed = spec.seed
                yield kind, params.name, stage


def new_upstream_model(stage: Upstream, backbone: Backbone, weights: Weights | None = None) -> nn.Module:
    with hardware.torch_stream(stage.seed, stage.kind):
        model = stage.build(backbone)
    if weights is not None:
        model.load_state_dict(weights, strict=False)
    return model.to(hardware.device())


def steps_an_epoch(images: int, settings: TrainingSpec) -> int:
    """Counts the whole batches in an epoch, as the papers drop the incomplete one."""
    return max(1, images // settings.batch_size)
