"""XML annotations: PASCAL VOC's, one file an image, as LabelImg writes them too; and CVAT's, one file a task."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from pcs_dask.errors import InputError
from pcs_dask.labels.matrix import POSITIVE, UNKNOWN
from pcs_dask.labels.model import LabelKind, Labels
from pcs_dask.sources.directory_names import name_annotation_files, parse_split_directory
from pcs_dask.sources.streams import translate_decoder_errors
from pcs_dask.storage.location import Location

VOC_ROOT, CVAT_ROOT = "annotation", "annotations"
DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding=["']((?!utf)[\w.-]+)""", re.IGNORECASE)

type Cell = tuple[str, str | None, int]
"""An id, a concept and a sign. A concept of None says that the image is labelled, even if it has no object."""


def read_xml_labels(
    origin: Location, directory: Location, keys: Sequence[str], splits: Mapping[str, str] | None = None
) -> Labels | None:
    """A VOC image is named by its XML file, since the name inside is often one that it had before."""
    cells: list[Cell] = []
    splits, formats = dict(splits or {}), set()
    for name, key in zip(name_annotation_files(keys), keys, strict=True):
        root = _parse_file(file := directory / key)
        if root.tag == VOC_ROOT:
            cells += _iter_voc_cells(name, root, file)
            formats.add("VOC XML")
        elif root.tag == CVAT_ROOT:
            cells += _iter_cvat_cells(root, file)
            subsets = {image.get("name", ""): image.get("subset", "") for image in root.iterfind("image")}
            splits |= {image: split for image, subset in subsets.items() if (split := parse_split_directory(subset))}
            formats.add("CVAT XML")
    if not any(concept for _, concept, _ in cells):
        return None
    ids, concepts, signs = zip(*cells, strict=True)
    labels = Labels.from_cells(origin, ids, concepts, signs, splits, LabelKind.TAG_LISTS)
    return replace(labels, description=" and ".join(sorted(formats)))


def _parse_file(file: Location) -> Element:
    data = file.read()
    with translate_decoder_errors(f"{file} is not valid XML"):
        # Expat reads no multi-byte encoding but Unicode's.
        document = data.decode(match[1].decode()) if (match := DECLARED_ENCODING.match(data)) else data
        try:
            return ElementTree.fromstring(document, ElementTree.XMLParser(target=_TreeBuilderWithoutEntities()))
        except _OtherDocumentTypeError:
            return Element("other")


def _iter_voc_cells(name: str, root: Element, file: Location) -> Iterator[Cell]:
    yield name, None, UNKNOWN
    for item in root.iterfind("object"):  # The parts of an object, such as a person's hand, lie deeper.
        if not (concept := " ".join(item.findtext("name", "").split())):
            raise InputError(f"{file} has an object without a name.")
        is_difficult = item.findtext("difficult", "").strip().lower() in ("1", "true")
        yield name, concept, UNKNOWN if is_difficult else POSITIVE


def _iter_cvat_cells(root: Element, file: Location) -> Iterator[Cell]:
    """CVAT lists every image. One without shapes shows none; one without a tag, in a task of tags, is not done yet."""
    has_shapes = any(item.tag != "tag" for item in root.iterfind("image/*[@label]"))
    for image in root.iterfind("image"):
        if not (name := image.get("name", "").strip()):
            raise InputError(f"{file} has an image without a name.")
        if has_shapes:
            yield name, None, UNKNOWN
        concepts = (" ".join(item.get("label", "").split()) for item in image)
        yield from ((name, concept, POSITIVE) for concept in concepts if concept)


class _OtherDocumentTypeError(Exception):
    """The DOCTYPE is that of other XML, such as a scanner's notes."""


class _TreeBuilderWithoutEntities(ElementTree.TreeBuilder):
    def doctype(self, name: str, *_ids: str | None) -> None:
        if name not in (VOC_ROOT, CVAT_ROOT):
            raise _OtherDocumentTypeError
        raise ValueError("it has a DOCTYPE, which can define entities and is never read. Remove it")
