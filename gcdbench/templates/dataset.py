import numpy as np

from gcdbench.extend import Dataset, DatasetParams, Field, Listing, Picture, register


@register("dataset", "new-component")
class NewComponent(Dataset):
    """Noisy stripes, with one class for each direction."""

    # Each parameter is a config key. For a path, add `root: Location`, from gcdbench.extend.
    class Params(DatasetParams):
        classes: int = Field(6, ge=2, description="Number of stripe directions.")
        images_per_class: int = Field(40, ge=2, description="Number of images in each class.")

    params: Params

    def listing(self) -> Listing:
        # List every training image with its true class, always in the same order. The labels of the
        # unlabelled part are hidden for you. By default the first half of the classes are known.
        random, (y, x) = np.random.default_rng(0), np.mgrid[:32, :32]
        classes = list(range(self.params.classes)) * self.params.images_per_class
        pictures = []
        for row, each in enumerate(classes):
            angle = np.pi * each / self.params.classes
            wave = np.sin(x * np.cos(angle) + y * np.sin(angle) + random.uniform(0, 2 * np.pi))
            pixels = (128 + 60 * wave + random.normal(0, 40, wave.shape)).clip(0, 255).astype(np.uint8)
            pictures.append(Picture(f"stripes-{row}", pixels))  # or Picture(name, Path(file))
        return Listing(pictures, classes)
