"""The dataset `folder`: images that are labelled by their folders, or by a table beside them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import Field

from gcdbench.core.errors import InputError, first_few
from gcdbench.core.registry import register
from gcdbench.core.settings import Location
from gcdbench.data.datasets.base import UNLABELLED, Listing
from gcdbench.data.datasets.folder_layouts import LAYOUT, mask_folders, read_class_folders
from gcdbench.data.datasets.label_table import read_labels
from gcdbench.data.datasets.own import OwnImages, OwnParams
from gcdbench.data.datasets.table_files import SUFFIXES, NotATableError
from gcdbench.data.datasets.typed_paths import same_file_key
from gcdbench.data.folders import (
    absence,
    entries,
    images_below,
    is_own_table,
    names_an_image,
    picture_at,
    subfolders,
)

_IGNORE_IT = "To read the classes from the folders instead, set dataset.layout to classes."
_MOST_UNUSED_TABLES_SHOWN = 3


@register("dataset", "folder")
class Folder(OwnImages):
    """One folder for each class and `unlabelled` for the rest, or a folder with a table of labels."""

    class Params(OwnParams):
        root: Location = Field(description="The folder that holds the class folders, or the table.")
        layout: Literal["auto", "classes"] = Field(
            "auto",
            description="`auto` uses a table in the folder, and recognises parts such as train and test. "
            "`classes` takes each folder directly in the root for a class.",
        )

    params: Params

    def listing(self) -> Listing:
        root = self.params.root
        if not root.is_dir():
            cause = (
                f"{root} is a file, which the dataset `table` may read." if root.exists() else absence(root)
            )
            raise InputError(f"dataset.root: {cause} {LAYOUT}")
        if self.params.layout == "classes":
            if self.params.group_column:
                raise InputError(
                    "dataset.group_column: `layout: classes` reads no table. Remove one of the two."
                )
            return read_class_folders(root, self.params, literal=True)
        tables, unused = self._tables()
        p = self.params
        if p.path_column or p.label_column or p.truth_column or p.group_column:
            if not tables:
                raise InputError("\n".join([f"dataset.root: no table in {root} has those columns.", *unused]))
            return self._from_table(tables, unused)
        try:
            by_folder = read_class_folders(root, self.params, literal=False)
        except InputError as error:
            if not tables:
                raise InputError("\n".join([str(error), *unused])) from None
        else:
            if all(_agree(by_folder, listing) for listing in tables.values()):
                agreeing = [f"{table} agrees with the folders." for table in tables]
                return replace(by_folder, notes=[*by_folder.notes, *agreeing, *unused])
        return self._from_table(tables, unused)

    def _tables(self) -> tuple[dict[Path, Listing], list[str]]:
        """Returns the tables of labels in the folder, and why each other table is not one."""
        tables, unused = {}, []
        for path in _table_files(self.params.root):
            if path.suffix.lower() == ".txt":
                unused.append(
                    f"{path} is a plain list of images, and was not used. To take the labels from it, save "
                    "it as a .csv file under the header `path,label`, with a comma before each label."
                )
                continue
            try:
                tables[path] = read_labels(path, self.params)
            except NotATableError as error:
                unused.append(f"A table was not used. {error}")
            except InputError as error:
                raise InputError(f"{error}\n{_IGNORE_IT}") from None
        return tables, unused[:_MOST_UNUSED_TABLES_SHOWN]

    def _from_table(self, tables: dict[Path, Listing], unused: list[str]) -> Listing:
        """Lists a table's images, and adds the folder's other images as unlabelled."""
        root, key = self.params.root, same_file_key()
        listing, *others = tables.values()
        if any(_labels_by_file(other) != _labels_by_file(listing) for other in others):
            raise InputError(
                f"dataset.root: these tables in {root} give different labels. Give one of them in place of "
                f"the folder. {_IGNORE_IT}\n{first_few(tables)}"
            )
        pictures = [picture_at(Path(str(each.source)), root) for each in listing.pictures]
        listed, notes = set(map(key, pictures)), list(listing.notes)
        rest = [each for file in images_below(root) if key(each := picture_at(file, root)) not in listed]
        for masks in mask_folders(root):
            photos = [each for each in rest if not Path(str(each.source)).is_relative_to(masks)]
            notes += [f"{masks} seems to hold masks or annotations, and was left out."] * (photos != rest)
            rest = photos
        if rest:
            fate = "left out, as they have no true class" if listing.labelled else "taken as unlabelled"
            notes.append(
                f"Images that the table does not list ({len(rest):,}, such as {rest[0].name}) are {fate}."
            )
        added = [] if listing.labelled else rest
        if added and listing.groups:
            raise InputError(
                f"dataset.group_column: {len(added):,} images in {root} are not in its table, such as "
                f"{added[0].name}, so they have no group. List them, or give the table as the root."
            )
        return replace(
            listing,
            pictures=pictures + added,
            classes=[*listing.classes, *[UNLABELLED] * len(added)],
            notes=notes + unused,
        )


def _table_files(folder: Path) -> Iterator[Path]:
    """Yields the tables and lists of images in a folder, and in the folders that only wrap its content."""
    for entry in entries(folder):
        path = Path(entry)
        # A competition's sample submission has the columns of a label table, but made-up labels.
        is_other = "submission" in path.name.lower() or path.name.startswith("~$")
        if path.suffix.lower() in SUFFIXES and entry.is_file() and not (is_other or is_own_table(path)):
            yield path
        elif path.suffix.lower() == ".txt" and entry.is_file():
            with path.open(errors="replace") as file:
                yield from [path] if names_an_image(file.readline(300)) else []
    if len(inner := subfolders(folder)) == 1 and not inner[0].is_symlink():
        yield from _table_files(inner[0])


def _labels_by_file(listing: Listing) -> dict[tuple[str, str], str]:
    key, pairs = same_file_key(), zip(listing.pictures, listing.classes, strict=True)
    return {key(picture): listing.class_names.get(index, "") for picture, index in pairs}


def _agree(by_folder: Listing, by_table: Listing) -> bool:
    """Whether a table groups its images just as their folders do, perhaps under other names."""
    folders = _labels_by_file(by_folder)
    pairs = {(folders[file], label) for file, label in _labels_by_file(by_table).items() if file in folders}
    is_one_to_one = len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})
    return is_one_to_one and all(bool(folder) == bool(label) for folder, label in pairs)
