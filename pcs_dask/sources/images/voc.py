"""The PASCAL VOC devkit's layout."""

from dataclasses import dataclass

from pcs_dask.errors import InputError
from pcs_dask.sources.images.decoding import EXTENSIONS
from pcs_dask.sources.text_files import read_lines
from pcs_dask.storage.location import Location

NARROWEST_SPLITS = ("train", "val", "test", "trainval")


@dataclass(frozen=True)
class Voc:
    root: Location

    @classmethod
    def find(cls, location: Location) -> Voc | None:
        """Recognise a directory such as VOC2007, or a VOCdevkit that holds one."""
        names = location.list_names()
        if "ImageSets" in names or {"Annotations", "JPEGImages"} <= set(names):
            return cls(location)
        if location.url.endswith("/ImageSets/Main"):
            return cls(location.parent.parent)
        years = [voc for name in names if name.startswith("VOC") and (voc := cls.find(location / name))]
        if len(years) > 1:
            raise InputError(f"{location} holds several VOC directories. Name one, such as {years[0].root}.")
        return years[0] if years else None

    @property
    def images(self) -> Location:
        return self.root / "JPEGImages"

    def read_splits(self) -> dict[str, str]:
        """Map each listed image's stem to the narrowest split that holds it.

        Where there are only lists for each concept, such as `cat_train.txt`, their names give the splits.
        """
        lists = self.get_lists()
        names = [name for name in lists if "_" not in name] or list(lists)
        ranks = {split: rank for rank, split in enumerate(NARROWEST_SPLITS)}
        splits: dict[str, str] = {}
        for name in sorted(names, key=lambda name: ranks.get(name.rpartition("_")[2], len(ranks))):
            for line in read_lines(lists[name]):
                image = line.rsplit(maxsplit=1)[0] if "_" in name else line
                splits.setdefault(strip_extension(image), name.rpartition("_")[2])
        return splits

    def get_lists(self) -> dict[str, Location]:
        directory = self.root / "ImageSets/Main"
        names = (name for name in directory.list_names() if name.endswith(".txt") and not name.startswith("."))
        return {name.removesuffix(".txt"): directory / name for name in names}


def strip_extension(name: str) -> str:
    """VOC's lists name an image by its stem, but some tools write the whole file name."""
    stem, dot, extension = name.rpartition(".")
    return stem if dot and f".{extension.lower()}" in EXTENSIONS else name
