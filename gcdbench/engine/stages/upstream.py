"""Trains and caches the upstream models that components declare, without knowing what they are."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor

from gcdbench.components.upstream import Upstream, UpstreamData
from gcdbench.core.errors import TrainingError
from gcdbench.engine import hardware
from gcdbench.engine.checkpoints import Checkpoints
from gcdbench.engine.replay import Replay, graphs_if_on
from gcdbench.engine.stage import Progress, Stage
from gcdbench.engine.tensors import save_tensors
from gcdbench.engine.train.model import new_upstream_model
from gcdbench.engine.views.sources import BankSource
from gcdbench.store.integrity import digests
from gcdbench.store.upstream import UpstreamRecord


class UpstreamStage(Stage):
    """Makes one declared upstream model.

    Args:
        declared: What the component declared.
        source: The stored views that the model trains on.
        labels: The visible labels of those images, for a stage that uses them.
        owner: The kind and the name of that component.
        cache: The cache folder.
    """

    effort = 100.0
    stored_as = UpstreamRecord

    def __init__(
        self,
        declared: Upstream,
        source: BankSource,
        labels: NDArray[np.int64] | None,
        owner: tuple[str, str],
        cache: Path,
    ) -> None:
        self.declared, self.source, self.labels = declared, source, labels
        self.kind, self.needs = declared.kind, source.needs
        settings = [declared.kind, declared.seed, declared.epochs, declared.identity()]
        # A built-in stage is the same whoever declares it, so plugins share it with the built-ins.
        module = type(declared).__module__
        components = [*declared.uses(), *([] if module.startswith("gcdbench.") else [owner])]
        self.set_key([settings, None if labels is None else labels.tolist()], components, [module])
        self.result = cache / self.kind / self.key / f"{self.kind}.json"
        self.files = [self.result.with_name("weights.safetensors")]

    def __str__(self) -> str:
        return str(self.declared)

    @property
    def about(self) -> str:
        """Its description in the cache's listing."""
        centre = self.source.centre
        return f"{self} of {len(centre.images):,} images, {centre.backbone.params.name}"

    def make(self, progress: Progress) -> None:
        graphs = graphs_if_on()
        replay = Replay(graphs) if graphs else None
        declared, data = self.declared, self._data(replay)
        model = new_upstream_model(declared, self.source.centre.backbone)
        optimiser = declared.optimiser(model)
        checkpoints, losses = Checkpoints(self.checkpoint, self.key), []
        if saved := checkpoints.load(progress):
            model.load_state_dict(saved["model"], strict=False)
            optimiser.load_state_dict(saved["optimiser"])
            losses = saved["losses"]
            progress(len(losses) / declared.epochs, note=f"resumed after epoch {len(losses)}")

        def state() -> dict[str, Any]:
            return {"model": declared.weights(model), "optimiser": optimiser.state_dict(), "losses": losses}

        for epoch in range(len(losses), declared.epochs):
            with hardware.torch_stream(declared.seed, declared.kind, epoch):
                losses.append(float(declared.train_epoch(model, optimiser, data, epoch)))
            if not math.isfinite(losses[-1]):
                raise TrainingError(f"The loss of the stage '{self}' is not finite. Lower its learning rate.")
            checkpoints.save_if_due(state)
            progress((epoch + 1) / declared.epochs, metrics={"epoch": epoch, "loss": losses[-1]})

        if replay and replay.failure:
            progress(1, note=replay.failure)
        with torch.no_grad():
            diagnostics = declared.diagnostics(model, data)
        save_tensors(self.files[0], declared.weights(model))
        UpstreamRecord(
            files=digests(self.files),
            about=self.about,
            diagnostics=diagnostics,
            losses=losses,
            seconds=checkpoints.seconds,
        ).write(self.result)

    def weights(self) -> dict[str, Tensor]:
        return load_file(self.files[0])

    def trained_model(self) -> Any:
        return new_upstream_model(self.declared, self.source.centre.backbone, self.weights())

    def _data(self, replay: Replay | None) -> UpstreamData:
        source = self.source
        return UpstreamData(
            len(source.centre.images),
            source.centre_crops,
            source.any_views,
            None if self.labels is None else torch.tensor(self.labels),
            partial(hardware.autocast, source.centre.precision),
            replay.wrap if replay else UpstreamData.replayed,
        )
