import numpy as np
import torch.nn.functional as F
from torch import Tensor

from gcdbench import metrics
from gcdbench.cluster import Ward
from gcdbench.extend import Estimator, EstimatorParams, Field, register


@register("estimator", "new-component")
class NewComponent(Estimator):
    """The best of a few class counts, by the accuracy of Ward's clustering on the labelled images."""

    # Each parameter is a config key and can be a grid axis, as estimator.tries.
    class Params(EstimatorParams):
        tries: int = Field(
            12, ge=2, description="Number of class counts to try, evenly spaced on a log scale."
        )

    params: Params

    def scores(
        self, rows: Tensor, labels: Tensor, fewest: int, most: int, random: np.random.Generator
    ) -> dict[int, float]:
        # Return a score for each count tried, between `fewest` and `most`. The count with the highest score
        # is the estimate, and the smallest one wins a tie.
        points, classes = F.normalize(rows, dim=1).cpu().numpy(), labels.cpu().numpy()
        labelled = classes >= 0  # an unlabelled image has the label -1
        scores = {}
        for count in {round(each) for each in np.geomspace(fewest, most, self.params.tries)}:
            clusters = Ward(count).fit_predict(points)
            scores[count] = metrics.accuracy(classes[labelled], clusters[labelled], labelled[labelled]).all
        return scores
