"""Workbooks, COCO and VOC XML give the labels of the clean table, and ids find their rows."""

import csv
import json
from pathlib import Path
from posixpath import splitext

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import samples
from pcs_dask import InputError, Job, read_labels
from pcs_dask.columns import strings
from pcs_dask.labels.files import read_label_files
from pcs_dask.labels.matching import AMBIGUOUS, UNMATCHED, match_ids
from pcs_dask.progress import Reporter
from results import list_images

TAGS = {"000005": ["NA", "café"], "000007": ["potted plant"], "000010": [], "000012": ["NA", "potted plant"]}


def read_tags(path, **options):
    labels = read_labels(path, **options)
    assert labels.values.all()
    concepts = np.array(labels.concepts)
    return {name: sorted(concepts[row > 0]) for name, row in zip(labels.ids, labels.values, strict=True)}


def make_table(tags, shape):
    concepts = sorted({tag for items in tags.values() for tag in items})
    if shape == "columns":
        return [["id", *concepts], *([name, *(int(c in items) for c in concepts)] for name, items in tags.items())]
    if shape == "lists":
        return [["id", "tags"], *([name, "; ".join(items)] for name, items in tags.items())]
    return [["id", "tags"], *([name, tag] for name, items in tags.items() for tag in items or [""])]


def write_workbook(path, merged=(), **sheets):
    (book := openpyxl.Workbook()).active.title = "empty"
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(path)
    return path


def make_coco(tags, unused=()):
    concepts = [*sorted({tag for items in tags.values() for tag in items}), *unused]
    return {
        "images": [{"id": number, "file_name": name} for number, name in enumerate(tags, 70)],
        "categories": [{"id": 3 * number, "name": name} for number, name in enumerate(concepts)],
        "annotations": [
            {"image_id": number, "category_id": 3 * concepts.index(tag), "bbox": [0, 0, 1, 1]}
            for number, items in enumerate(tags.values(), 70)
            for tag in items * 2
        ],
    }


def write_xml(directory, tags):
    """A tag that ends with ? is difficult."""
    for name, items in tags.items():
        objects = "".join(
            f"<object><name>{tag.rstrip('?')}</name><difficult>{int(tag.endswith('?'))}</difficult>"
            "<part><name>hand</name></part></object>"
            for tag in items
        )
        (path := Path(directory, f"{name}.xml")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"<annotation><filename>old.jpg</filename>{objects}</annotation>", "utf-8")
    return directory


def test_every_form_of_labels_gives_the_same_model(cli):
    rows, indicators = samples.concepts()
    names = np.array(["NA", "café", "potted plant"])
    tags = {f"{row:06d}": names[signs > 0].tolist() for row, signs in enumerate(indicators)}
    np.savez("x.npz", x=rows, ids=[f"photos/{name}.jpg" for name in tags])
    Path("coco.json").write_text(json.dumps(make_coco(tags)))
    files = ["coco.json", write_xml("xml", tags), samples.write_labels("a.csv", indicators, list(tags), list(names))]
    files += [write_workbook(f"{shape}.xlsx", a=make_table(tags, shape)) for shape in ("columns", "lists", "rows")]
    files.append(write_workbook("numbers.xlsx", a=make_table({int(name): tags[name] for name in tags}, "columns")))
    for number, file in enumerate(files):
        cli("train", "x.npz", f"model{number}", "--labels", file, "--C", 1)
        assert f"3 concepts in {file}: café, NA, potted plant" in cli.err.splitlines()[0]
    assert len({cli("status", f"model{number}")["lineage"] for number in range(len(files))}) == 1
    samples.write_labels("lost.csv", indicators)
    assert "without its leading zeros" in cli.refuses("train", "x.npz", "other", "--labels", "lost.csv")


@settings(max_examples=200)
@given(
    tags=st.dictionaries(
        st.sampled_from(["000005", "5", "NA", "a b.jpg", "猫/1.PNG", "x,y.png", "1e3", "=1+1"]),
        st.lists(st.sampled_from(["Na+", "café", "potted plant", "7"]), unique=True).map(sorted),
        min_size=3,
    ).filter(lambda tags: any(len(items) > 1 for items in tags.values())),
    shape=st.sampled_from(["columns", "lists", "rows"]),
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    above=st.sampled_from([[], [[]], [["My labels"], []], [["```csv"]]]),
    padding=st.sampled_from(["", " "]),
)
def test_any_table_gives_its_tags(tmp_path_factory, tags, shape, delimiter, encoding, newline, above, padding):
    rows = [[f"{padding}{cell}{padding}" for cell in row] for row in make_table(tags, shape)]
    with (path := tmp_path_factory.mktemp("table") / "labels.csv").open("w", encoding=encoding, newline="") as file:
        below = [["```"]] if ["```csv"] in above else [[""] * len(rows[0])]
        csv.writer(file, delimiter=delimiter, lineterminator=newline).writerows(above + rows + below)
    assert read_tags(path) == tags


@settings(max_examples=300)
@given(
    st.lists(
        st.sampled_from(
            [
                *',,,;\t"\n\n\n 10x[]\0',
                "id",
                "tags",
                "label",
                "split",
                "a.jpg",
                "-1",
                "value",
                "{",
                "}",
                "'",
                "nan",
                "is_val",
            ]
        ),
        max_size=25,
    )
)
def test_any_text_gives_labels_or_a_message(tmp_path_factory, words):
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_text("".join(words))
    try:
        labels = read_labels(path)
    except InputError as error:
        labels, message = None, str(error)
    assert labels.values.shape[1] == len(labels.concepts) if labels else "any.csv" in message


def test_a_workbook_with_a_title_merged_cells_and_several_sheets(tmp_path):
    rows = [[], ["Labels"], ["Image", "Tags"], ["000005", "café"], [None, "NA"], *make_table(TAGS, "rows")[3:]]
    path = write_workbook(tmp_path / "a.xlsx", merged=["A2:B2", "A4:A5"], notes=[["Read me"]], Labels=rows)
    assert read_tags(path, sheet="labels") == TAGS
    with pytest.raises(InputError, match=r"--sheet among: .*'notes', 'Labels'"):
        read_tags(path)
    with pytest.raises(InputError, match="gives #REF!"):
        read_tags(write_workbook(path, a=[["id", "cat"], ["a", "#REF!"], ["b", True]]))
    path.write_text("id,cat\na,1\n")
    with pytest.raises(InputError, match=r"extension \.csv"):
        read_tags(path)


def test_coco_tells_an_image_without_annotations_from_one_that_it_does_not_list(cli):
    rows, indicators = samples.concepts(count=2)
    tags = {f"{row}.jpg": np.array(["=a/../b", "c"])[signs > 0].tolist() for row, signs in enumerate(indicators[:100])}
    document = make_coco(tags, unused=["zebra"])
    document["annotations"].append({"image_id": 9, "category_id": 0})
    Path("coco.json").write_text(json.dumps(document))
    assert read_tags("coco.json") == tags
    np.savez("x.npz", x=rows, ids=[f"{row}.jpg" for row in range(120)])
    result = cli("run", "x.npz", "out", "--labels", "coco.json", "--C", 1)
    assert (result["stages"]["train"]["rows"] + result["test_rows"], list(result["ap"])) == (100, ["=a/../b", "c"])
    assert "to train on: zebra" in cli.err
    assert "are not listed: 9" in cli.err
    assert cli.text("predict", "out/model", "x.npz").startswith("id,'=a/../b,c\n")
    cli("evaluate", "out/model", "out/reduced.zarr", "--labels", "coco.json", "--voc-results", "results")
    assert {path.name for path in Path("results").iterdir()} == {
        "comp1_cls_test_%3Da%2F%2E%2E%2Fb.txt",
        "comp1_cls_test_c.txt",
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"annotations": None}, "no list 'annotations'"),
        ({"annotations": [{"image_id": 70, "caption": "A cat."}]}, "without 'category_id'"),
        ({"annotations": [{"image_id": 70, "category_id": 1}]}, "does not list: 1"),
        ({"images": [{"id": 1, "file_name": "a"}, {"id": 1, "file_name": "b"}]}, "more than one image"),
        ({"images": ["a.jpg"]}, "without 'id'"),
    ],
)
def test_json_that_is_not_whole_coco_is_refused(tmp_path, changes, message):
    (tmp_path / "a.json").write_text(json.dumps(make_coco(TAGS) | changes))
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path / "a.json")


@pytest.mark.parametrize("directories", [("JPEGImages", "Annotations"), ("images", "annotations"), (".", ".")])
def test_a_difficult_object_is_unknown(cli, directories):
    tags = {"a": ["cat?"], "b": ["cat?", "cat"], "c": ["dog"], "d": []}
    for seed, name in enumerate(tags):
        samples.add_image(Path("set", directories[0]), "dots", seed, f"{name}.jpg")
    write_xml(Path("set", directories[1]), tags)
    (labels,) = read_label_files(Job(), list_images("set"), Reporter())
    assert (labels.concepts, labels.values.tolist()) == (["cat", "dog"], [[0, -1], [1, -1], [-1, 1], [-1, -1]])


@pytest.mark.parametrize("entity", ['"dog"', 'SYSTEM "secret.txt"'])
def test_xml_entities_are_never_expanded(tmp_path, entity):
    path = write_xml(tmp_path, {"a": ["&e;"]}) / "a.xml"
    path.write_text(f"<!DOCTYPE annotation [<!ENTITY e {entity}>]>{path.read_text()}")
    with pytest.raises(InputError, match="DOCTYPE"):
        read_labels(tmp_path)


def test_other_xml_beside_images_is_not_labels(tmp_path):
    for name, text in {"a": "<!DOCTYPE plist><plist/>", "b": "<page><object><name>c</name></object></page>"}.items():
        samples.add_image(tmp_path, "dots", 0, f"{name}.png")
        (tmp_path / f"{name}.xml").write_text(text)
    (tmp_path / "notes.xml").write_text("<broken")
    assert read_label_files(Job(), list_images(tmp_path), Reporter()) == []


def find_row_naively(requested, ids):
    def split_name(name):
        stem, suffix = splitext(name.lower())
        return stem.split("/"), suffix

    (path, suffix), rows = split_name(requested), [split_name(name) for name in ids]
    if requested in ids:
        return ids.index(requested)
    searches = [[row for row, (other, _) in enumerate(rows) if other == path]]
    searches.append([row for row, (other, _) in enumerate(rows) if other[-len(path) :] == path])
    searches += [[row for row, (other, _) in enumerate(rows) if other == path[cut:]] for cut in range(1, len(path))]
    fitting = [
        row for row in next(filter(None, searches), []) if "" in (suffix, rows[row][1]) or suffix == rows[row][1]
    ]
    return AMBIGUOUS if fitting[1:] else fitting[0] if fitting else UNMATCHED


PATHS = st.builds(
    lambda directories, suffix: "/".join(directories) + suffix,
    st.lists(st.sampled_from(["a", "A", "b", "É"]), min_size=1, max_size=3),
    st.sampled_from(["", ".jpg", ".PNG"]),
)


@settings(max_examples=150)
@given(requested=st.lists(PATHS, min_size=1), ids=st.lists(PATHS, min_size=1, max_size=8, unique=True))
def test_ids_find_the_rows_that_plain_loops_find(requested, ids):
    rows = match_ids(strings(requested), strings(ids), np.ones(len(ids), bool))
    assert rows.tolist() == [find_row_naively(name, ids) for name in requested]
