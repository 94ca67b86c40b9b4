"""The stage that runs a trained model on the images that training never saw."""

from collections.abc import Sequence

from safetensors.torch import load_file

from gcdbench.data.split import Images
from gcdbench.engine.stage import Progress, Stage
from gcdbench.engine.stages.training import Training
from gcdbench.engine.tensors import save_tensors
from gcdbench.methods.base import Outputs
from gcdbench.store.integrity import digests
from gcdbench.store.records import StageRecord


class HeldOutOutputs(Stage):
    """Stores the model's outputs for the held-out images. Every evaluator of the training reads them."""

    kind = "held-out"
    effort = 5.0

    def __init__(self, training: Training, images: Images, needs: Sequence[Stage] = ()) -> None:
        self.training, self.images = training, images
        self.needs = [training, *needs]
        self.set_key(images.fingerprint)
        self.result = training.result.with_name(f"outputs-{self.key}.json")
        self.files = [self.result.with_suffix(".safetensors")]

    @property
    def scheduled_with(self) -> Stage:
        return self.training

    def made_from(self) -> str:
        return self.training.outputs_digest()

    def make(self, progress: Progress) -> None:
        save_tensors(self.files[0], self._embed(progress))
        StageRecord(files=digests(self.files), made_from=self.made_from()).write(self.result)

    def _embed(self, progress: Progress) -> Outputs:
        return self.training.trained_model().embed_images(self.images, self.training.backbone, progress)

    def outputs(self) -> Outputs:
        return load_file(self.files[0])
