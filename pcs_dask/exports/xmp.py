"""Merging keywords into an XMP document, and leaving all else in it as it is.

The property pcsdask:Keywords lists the keywords that an export added, each as `OWNER:KEYWORD`. Only those are ever
removed, and one that the user has deleted is not added again. The owner distinguishes images that share a sidecar.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from xml.dom import XMLNS_NAMESPACE, minidom
from xml.parsers.expat import ExpatError

RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
EMPTY_DOCUMENT = f"""<x:xmpmeta xmlns:x="adobe:ns:meta/">
 <rdf:RDF xmlns:rdf="{RDF}">
 </rdf:RDF>
</x:xmpmeta>""".encode()
INVALID_CHARACTERS = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")

type Element = Any


class Property(NamedTuple):
    prefix: str
    namespace: str
    name: str


SUBJECT = Property("dc", "http://purl.org/dc/elements/1.1/", "subject")
HIERARCHICAL_SUBJECT = Property("lr", "http://ns.adobe.com/lightroom/1.0/", "hierarchicalSubject")
"""Immich reads this, and not dc:subject."""
TAGS_LIST = Property("digiKam", "http://www.digikam.org/ns/1.0/", "TagsList")
"""digiKam and Immich prefer this where it exists."""
EXPORTED = Property("pcsdask", "urn:pcs-dask:xmp:1.0/", "Keywords")


class InvalidXmpError(Exception):
    """The bytes are not an XMP document that can be edited safely."""


def merge_keywords(data: bytes | None, keywords: Iterable[str], owner: str = "") -> bytes | None:
    """Return the document with `keywords` in place of the owner's earlier ones; None if that changes nothing."""
    document = _Document(data if data and data.strip() else EMPTY_DOCUMENT)
    current = list(dict.fromkeys(filter(None, (INVALID_CHARACTERS.sub(" ", word).strip() for word in keywords))))
    entries = [entry.partition(":")[::2] for entry in document.get_items(EXPORTED)]
    previous = {word for name, word in entries if name == owner}
    shared = {word for name, word in entries if name != owner}
    lists = {each: document.get_items(each) for each in (SUBJECT, HIERARCHICAL_SUBJECT, TAGS_LIST)}
    users = {word for items in lists.values() for word in items} - previous - shared
    added = [word for word in current if word not in previous]
    removed = previous - shared - set(current)

    if not lists[TAGS_LIST]:
        del lists[TAGS_LIST]
    for each, items in lists.items():
        # A new hierarchical list takes precedence in readers, so it starts with the flat keywords.
        inherited = lists[SUBJECT] if each == HIERARCHICAL_SUBJECT and added and not items else []
        document.update(each, [word for word in (*inherited, *added) if word not in removed], removed)
    stale_entries = {f"{owner}:{word}" for word in previous - set(current)}
    document.update(EXPORTED, [f"{owner}:{word}" for word in added if word not in users], stale_entries)
    return document.to_bytes() if document.is_modified else None


class _Document:
    def __init__(self, data: bytes) -> None:
        try:
            self._dom = minidom.parseString(data)
        except (ExpatError, LookupError, ValueError) as error:
            raise InvalidXmpError(f"not well-formed XML: {error}") from None
        if self._dom.doctype:
            raise InvalidXmpError("XMP does not allow a DOCTYPE")
        if not (roots := self._dom.getElementsByTagNameNS(RDF, "RDF")):
            raise InvalidXmpError("no rdf:RDF element")
        self._root, self.is_modified = roots[0], False

    def get_items(self, array: Property) -> list[str]:
        items = [description.getAttributeNS(array.namespace, array.name).strip() for description in self._descriptions]
        for element in self._find_elements(array):
            items += map(_get_text, element.getElementsByTagNameNS(RDF, "li") or [element])
        return list(filter(None, items))

    def update(self, array: Property, added: list[str], removed: set[str]) -> None:
        existing = self.get_items(array)
        added = [item for item in dict.fromkeys(added) if item not in existing]
        if not added and removed.isdisjoint(existing):
            return
        self.is_modified, container = True, self._get_container(array)
        for item in (*(item for item in existing if item not in self.get_items(array)), *added):
            self._append(container, RDF, "li").appendChild(self._dom.createTextNode(item))
        for element in self._find_elements(array):
            for item in element.getElementsByTagNameNS(RDF, "li"):
                if _get_text(item) in removed:
                    _remove(item)
            if not element.getElementsByTagNameNS(RDF, "li"):
                _remove(element)

    def to_bytes(self) -> bytes:
        return "".join(f"{node.toxml()}\n" for node in self._dom.childNodes).encode()

    @property
    def _descriptions(self) -> list[Element]:
        return list(_find_children(self._root, RDF, "Description"))

    def _find_elements(self, array: Property) -> list[Element]:
        return [each for parent in self._descriptions for each in _find_children(parent, array.namespace, array.name)]

    def _get_container(self, array: Property) -> Element:
        """Return the property's rdf:Bag or rdf:Seq. A missing property, or one with a simple value, gets a new one."""
        for element in self._find_elements(array):
            for kind in ("Bag", "Seq", "Alt"):
                if containers := element.getElementsByTagNameNS(RDF, kind):
                    return containers[0]
            _remove(element)
        for description in self._descriptions:
            if description.hasAttributeNS(array.namespace, array.name):
                description.removeAttributeNS(array.namespace, array.name)
        if not self._descriptions:
            self._append(self._root, RDF, "Description").setAttributeNS(RDF, f"{self._root.prefix or 'rdf'}:about", "")
        element = self._append(self._descriptions[0], array.namespace, array.name, array.prefix)
        return self._append(element, RDF, "Bag")

    def _append(self, parent: Element, namespace: str, name: str, prefix: str = "") -> Element:
        """Append an element on a line of its own, and declare its prefix where that is not in scope."""
        prefix = prefix or self._root.prefix or "rdf"
        element = self._dom.createElementNS(namespace, f"{prefix}:{name}")
        ancestors = list(_walk_up(parent))
        if (declared := next(filter(None, (a.getAttribute(f"xmlns:{prefix}") for a in ancestors)), None)) != namespace:
            (element if declared else parent).setAttributeNS(XMLNS_NAMESPACE, f"xmlns:{prefix}", namespace)
        if not _is_whitespace(parent.lastChild):
            parent.appendChild(self._dom.createTextNode("\n" + " " * (len(ancestors) - 1)))
        parent.insertBefore(self._dom.createTextNode("\n" + " " * len(ancestors)), parent.lastChild)
        return parent.insertBefore(element, parent.lastChild)


def _find_children(parent: Element, namespace: str, name: str) -> Iterator[Element]:
    return (child for child in parent.childNodes if (child.namespaceURI, child.localName) == (namespace, name))


def _walk_up(element: Element) -> Iterator[Element]:
    while element.nodeType == element.ELEMENT_NODE:
        yield element
        element = element.parentNode


def _get_text(element: Element) -> str:
    return "".join(child.data for child in element.childNodes if isinstance(child, minidom.Text)).strip()


def _is_whitespace(node: Element) -> bool:
    return isinstance(node, minidom.Text) and not node.data.strip()


def _remove(element: Element) -> None:
    if _is_whitespace(element.previousSibling):
        element.parentNode.removeChild(element.previousSibling)
    element.parentNode.removeChild(element)
