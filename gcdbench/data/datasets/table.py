"""Images and their classes, listed in a CSV or stored in an .npz file."""

from pydantic import Field

from gcdbench.core.errors import InputError
from gcdbench.core.registry import register
from gcdbench.core.settings import Location
from gcdbench.data.datasets.base import Listing
from gcdbench.data.datasets.csv_table import read_csv
from gcdbench.data.datasets.npz_table import read_npz
from gcdbench.data.datasets.own import OwnImages, OwnParams
from gcdbench.data.folders import absence

_FORMS = "Give a CSV with `path` and `label` columns, or an .npz file with `images` and `labels`."


@register("dataset", "table")
class Table(OwnImages):
    """A CSV of paths and labels, or an .npz file of `images` and `labels`. An empty label means none."""

    class Params(OwnParams):
        root: Location = Field(description="the CSV or .npz file")

    params: Params

    def listing(self, *, labelled: bool = True) -> Listing:
        """Without `labelled`, labels are neither needed nor read."""
        path = self.params.root
        if not path.is_file():
            cause = (
                f"{path} is a folder, which the dataset `folder` may read."
                if path.exists()
                else absence(path)
            )
            raise InputError(f"dataset.root: {cause} {_FORMS}")
        if path.suffix.lower() in (".xls", ".xlsx", ".ods", ".numbers", ".zip", ".gz", ".tgz", ".tar"):
            raise InputError(
                f"dataset.root: {path} is a workbook or an archive. Export or unpack it. {_FORMS}"
            )
        return (read_npz if path.suffix.lower() == ".npz" else read_csv)(path, labelled=labelled)
