"""The dataset `table`: images and their labels, listed in a table or stored in an .npz file."""

import re

from pydantic import Field

from gcdbench.core.errors import InputError
from gcdbench.core.registry import register
from gcdbench.core.settings import Location
from gcdbench.data.datasets.base import Listing
from gcdbench.data.datasets.label_table import read_labels
from gcdbench.data.datasets.npz_table import read_npz
from gcdbench.data.datasets.own import OwnImages, OwnParams
from gcdbench.data.folders import absence

_FORMS = (
    "Give a CSV, JSON Lines or .xlsx file with `path` and `label` columns, or an .npz file with `images` and "
    "`labels`."
)
_OTHER_FORMATS = re.compile(r"\.(xls|ods|numbers|parquet|json|xml|mat|pkl|zip|gz|tgz|tar)", re.I)


@register("dataset", "table")
class Table(OwnImages):
    """A table of paths and labels (CSV, JSON Lines or .xlsx), or an .npz file of `images` and `labels`."""

    class Params(OwnParams):
        root: Location = Field(description="The table or the .npz file.")

    params: Params

    def listing(self, *, labelled: bool = True) -> Listing:
        """Lists the images. Without `labelled`, labels are neither needed nor read."""
        path = self.params.root
        if not path.is_file():
            cause = (
                f"{path} is a folder, which the dataset `folder` may read."
                if path.exists()
                else absence(path)
            )
            raise InputError(f"dataset.root: {cause} {_FORMS}")
        if _OTHER_FORMATS.fullmatch(path.suffix):
            raise InputError(f"dataset.root: {path} is in another format. Export or unpack it. {_FORMS}")
        read = read_npz if path.suffix.lower() == ".npz" else read_labels
        return read(path, self.params, labelled=labelled)
