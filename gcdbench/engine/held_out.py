"""The stage that runs a trained model on the images that training never saw."""

from safetensors.torch import load_file

from gcdbench.data.split import Images
from gcdbench.engine import arrays
from gcdbench.engine.sources import LiveSource
from gcdbench.engine.stage import Progress, Stage
from gcdbench.engine.training import Training
from gcdbench.methods.base import Outputs


class HeldOutOutputs(Stage):
    kind = "held-out"
    effort = 5.0

    def __init__(self, training: Training, images: Images) -> None:
        self.training, self.images = training, images
        self.needs = [training]
        self.key = f"{training.key}-{images.fingerprint}"
        self.result = training.result.with_name(f"outputs-{images.fingerprint}.safetensors")

    @property
    def leader(self) -> Stage:
        return self.training

    def make(self, progress: Progress) -> None:
        source = LiveSource(self.images, self.training.backbone, augmentations=[])
        arrays.save_tensors(
            self.result, self.training.trained_model().embed(len(self.images), source.centre_crops)
        )

    def outputs(self) -> Outputs:
        return load_file(self.result)
