"""Runs a stage's model on the test images."""

from gcdbench.data.split import Images
from gcdbench.engine.stage import Progress
from gcdbench.engine.stages.held_out import HeldOutOutputs
from gcdbench.engine.stages.training import Training
from gcdbench.engine.train.feed import Feed
from gcdbench.engine.train.size import stored_numbers
from gcdbench.engine.views.pixels import Pick
from gcdbench.engine.views.sources import Source
from gcdbench.methods.base import Outputs


class StageOutputs(HeldOutOutputs):
    """Embeds all test images, also those of classes to come, so that no test label is needed here.

    They are read after every stage, so they come from a token bank or pass the frozen blocks once a group.
    """

    def __init__(self, training: Training, images: Images, source: Source) -> None:
        super().__init__(training, images, source.needs)
        self.source = source

    @property
    def output_bytes(self) -> int:  # type: ignore[override]
        training = self.training
        _, outputs = stored_numbers(training.spec, training.backbone, training.data)
        return 4 * outputs * len(self.images) // len(training.data.images)

    def _embed(self, progress: Progress) -> Outputs:
        model, when = self.training.trained_model(), (self.training.spec.training.epochs + 1, 0)
        feed = Feed(model, self.source)
        return model.embed(len(self.images), lambda rows: feed.read(list(map(Pick, rows)), when), progress)
