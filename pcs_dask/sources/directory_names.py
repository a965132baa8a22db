"""What the names of files and directories say: which to ignore, and which are splits."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from posixpath import basename, commonpath, dirname, splitext

SPLIT_SPELLINGS = (("train", "training"), ("test", "testing"), ("val", "valid", "validation"))
"""The spellings of each usual split, the preferred one first."""
HELD_OUT_SPLITS = (*SPLIT_SPELLINGS[1], *SPLIT_SPELLINGS[2])
SPLIT_OF_WORD = {word: word for words in SPLIT_SPELLINGS for word in words} | {"training": "train", "testing": "test"}
SPLIT_DIRECTORY = re.compile(
    rf"(?:split=|(?:seg|images?|imgs?|data)[ _-])?({'|'.join(SPLIT_OF_WORD)})"
    r"(?:[ _-]?(?:set|data|images?|imgs?|split|\d+))?"
)

SYSTEM_DIRECTORIES = (
    r"__MACOSX|\$RECYCLE\.BIN|RECYCLER|System Volume Information|lost\+found|Network Trash Folder|Temporary Items"
    r"|[#@]recycle(?:\.bin)?|[#~]snapshot|@eaDir|@tmp|@__thumb|@Recently-Snapshot|@Transcode|@sharesnap|_temporary"
)
HIDDEN_PATTERN = rf"(?:^|/)(?:\.|(?i:{SYSTEM_DIRECTORIES})/)"
"""Matches a key that has a hidden or system name in it. It is valid for both `re` and RE2."""
HIDDEN = re.compile(HIDDEN_PATTERN)


def is_hidden(key: str) -> bool:
    return bool(HIDDEN.search(key))


def escape_name(path: str) -> str:
    """Spell out the bytes of a file name that is not valid Unicode."""
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def get_stem(key: str) -> str:
    return splitext(basename(key))[0]


def parse_split_directory(name: str) -> str:
    """Return the split that a name such as `Training`, `val2017` or `test_set` stands for, or an empty string."""
    return SPLIT_OF_WORD[match[1]] if (match := SPLIT_DIRECTORY.fullmatch(name.lower())) else ""


def find_split_directories(directories: Iterable[str]) -> dict[str, str]:
    """Map directory prefixes, such as "Training/" or "images/val/", to splits. No prefix contains another.

    A `train` directory is a split only beside a held-out one; otherwise it is the class of trains. Below the top
    level, splits count only if they hold all the directories, so that one data set in an archive splits nothing.
    """
    directories = set(directories)
    by_parent: dict[str, dict[str, str]] = defaultdict(dict)
    others = []
    for directory in directories:
        names = directory.split("/")
        depth = next((depth for depth, name in enumerate(names) if parse_split_directory(name)), None)
        if depth is None:
            others.append(directory)
        else:
            by_parent["/".join(names[:depth])]["/".join(names[: depth + 1]) + "/"] = parse_split_directory(names[depth])
    if _has_both_sides(by_parent.get("", {}).values()):
        return by_parent[""]
    nested = {prefix: split for parent, splits in by_parent.items() if parent for prefix, split in splits.items()}
    is_covered = not by_parent.get("") and all(not other or other in by_parent for other in others)
    return nested if is_covered and any(_has_both_sides(splits.values()) for splits in by_parent.values()) else {}


def find_part_splits(keys: list[str]) -> list[str]:
    """Read splits from names such as train/0.npy, test-0.parquet and split=val/0.parquet.

    Parts have splits only if some are held out and others are not. If none of the others is named `train`, all are.
    """
    start = len(commonpath([dirname(key) for key in keys] or [""]))
    words = (re.findall("[a-z]+", key[start:].lower()) for key in keys)
    splits = [next(filter(None, map(SPLIT_OF_WORD.get, key_words)), "") for key_words in words]
    if "train" not in splits:
        splits = [split or "train" for split in splits]
    return splits if _has_both_sides(splits) else [""] * len(keys)


def unify_splits(names: Iterable[str]) -> dict[str, str]:
    """Map each name to itself, except that several spellings of one split all become the preferred one of them."""
    unified = {name: name for name in sorted(set(names))}
    for spellings in SPLIT_SPELLINGS:
        present = [spelling for spelling in spellings if spelling in unified]
        unified |= dict.fromkeys(present, present[0]) if present else {}
    return unified


def get_directory_splits(ids: list[str]) -> list[str]:
    """Return the split that each id's directory gives it."""
    prefixes = find_split_directories(directories := set(map(dirname, ids)))
    splits = {name: prefixes.get(find_prefix(name, prefixes), "") for name in directories}
    return [splits[dirname(name)] for name in ids]


def find_prefix(directory: str, prefixes: dict[str, str]) -> str:
    """Return the one of `prefixes` that `directory` is in, or an empty string."""
    path = f"{directory}/"
    return next((path[: slash.end()] for slash in re.finditer("/", path) if path[: slash.end()] in prefixes), "")


def select_xml_files(keys: Iterable[str], images: Iterable[str] | None = None) -> list[str]:
    """Pick the XML files; given `images`, only those that are named after one."""
    xml_keys = sorted(key for key in keys if key.lower().endswith(".xml") and not is_hidden(key))
    if images is None or not xml_keys:
        return xml_keys
    stems = set(map(get_stem, images))
    return [key for key in xml_keys if get_stem(key) in stems]


def name_annotation_files(keys: Sequence[str]) -> list[str]:
    """Return the id of the image that each file describes: its stem or, if stems repeat, its key less the extension."""
    stems = list(map(get_stem, keys))
    return list(map(escape_name, stems if len(set(stems)) == len(stems) else (splitext(key)[0] for key in keys)))


def _has_both_sides(splits: Iterable[str]) -> bool:
    splits = set(splits)
    return "train" in splits and not splits.isdisjoint(HELD_OUT_SPLITS)
