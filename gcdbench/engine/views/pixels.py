"""Makes views of images as normalised pixels on the device."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from gcdbench.components.backbones.base import Backbone
from gcdbench.data.images import Picture
from gcdbench.data.split import Images
from gcdbench.engine.views.bank import pixels


def centre_crops(pictures: Sequence[Picture], backbone: Backbone) -> Tensor:
    """Returns the centre crops of B pictures as one batch (B, 3, H, W)."""
    return pixels(Images(pictures, digests=()), np.arange(len(pictures)), [[None]] * len(pictures), backbone)
