"""The labels of a PASCAL VOC devkit."""

from dataclasses import replace

from pcs_dask.errors import InputError
from pcs_dask.labels.formats.xml_files import read_xml_labels
from pcs_dask.labels.matrix import NEGATIVE, POSITIVE, UNKNOWN
from pcs_dask.labels.model import LabelKind, Labels
from pcs_dask.sources.directory_names import select_xml_files
from pcs_dask.sources.images.voc import Voc, strip_extension
from pcs_dask.sources.text_files import read_lines
from pcs_dask.storage.location import Location

SIGNS = {"1": POSITIVE, "0": UNKNOWN, "-1": NEGATIVE}


def read_voc_labels(voc: Voc) -> Labels | None:
    """Read the concepts' lists or, where there are none, the XML annotations."""
    cells = [
        (*_parse_entry(line, file), name.rpartition("_")[0])
        for name, file in voc.get_lists().items()
        if "_" in name
        for line in read_lines(file)
    ]
    if not cells:
        directory = voc.root / "Annotations"
        return read_xml_labels(voc.root, directory, select_xml_files(directory.files()), voc.read_splits())
    ids, signs, concepts = zip(*cells, strict=True)
    labels = Labels.from_cells(voc.root, ids, concepts, signs, voc.read_splits(), LabelKind.INDICATORS)
    return replace(labels, description="VOC lists")


def _parse_entry(line: str, file: Location) -> tuple[str, int]:
    *name, sign = line.rsplit(maxsplit=1)
    if not name or sign not in SIGNS:
        raise InputError(f"{file} has the line {line!r}; a concept's list needs an id and then 1, 0 or -1.")
    return strip_extension(name[0]), SIGNS[sign]
