"""Label files in the shapes of real tools and public data sets give their right values, or ask for an option."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pcs_dask import InputError, read_labels

CLASSES = {"p0.jpg": "cat -dog", "p1.jpg": "-cat dog", "p2.jpg": "cat -dog"}
TAGS = {"a": "cat dog -potted plant", "b": "-cat -dog potted plant", "c": "-cat -dog -potted plant"}
SPLITS = {"a": "train", "b": "train", "c": "test"}
JSON_VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 2.5, "", "cat", "a.jpg", "train", "[1, 2]", "\ud800"]),
    lambda values: (
        st.lists(values, max_size=3)
        | st.dictionaries(
            st.sampled_from(["id", "label", "tags", "value", "split", "data", "annotations", "result", "images", ""]),
            values,
            max_size=4,
        )
    ),
    max_leaves=12,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def describe(labels):
    """Map each id to its known concepts, with a minus before the negative ones."""
    rows = [zip(labels.concepts, row, strict=True) for row in labels.values]
    texts = [" ".join("-" * int(sign < 0) + concept for concept, sign in row if sign) for row in rows]
    return {name: text for name, text in zip(labels.ids or range(len(texts)), texts, strict=True) if text}


def read_text(content, name="labels.csv", **options):
    Path(name).write_text(content, "utf-8")
    return read_labels(name, **options)


def format_csv(*rows):
    csv.writer(output := io.StringIO()).writerows(rows)
    return output.getvalue()


@pytest.mark.parametrize(
    ("header", "yes", "no", "options"),
    [
        ("ImageID,Source,LabelName,Confidence", "1", "0", {}),
        ("ImageID,Source,LabelName,Confidence", "1.0", "0.0", {"label_column": "LabelName"}),
        ("id,source,concept,value", "yes", "no", {}),
        ("image,source,tag,present", "1", "-1", {}),
        ("image,source,label,score", "0.9", "0", {"label_threshold": 0.5}),
    ],
)
def test_a_zero_in_a_value_column_is_a_verified_absence(header, yes, no, options):
    labels = read_text(f"{header}\np0,x,cat,{yes}\np0,x,dog,{no}\np1,x,dog,{yes}\np2,x,dog,\n", **options)
    assert (describe(labels), labels.may_be_single_label) == ({"p0": "cat -dog", "p1": "dog"}, False)


def test_confidences_need_a_threshold():
    content = "id,label,confidence\np0.jpg,cat,0.9\np1.jpg,dog,0.7\np2.jpg,cat,1\np3.jpg,dog,0.1\n"
    with pytest.raises(InputError, match=r"'0\.9' for id 'p0\.jpg'.*--label-threshold"):
        read_text(content)
    assert describe(read_text(content, label_threshold=0.5)) == CLASSES


def test_a_table_with_zero_and_minus_one_asks_which_means_no():
    content = "Path,Edema,Fracture\na,1.0,\nb,0.0,1.0\nc,-1.0,0.0\n"
    with pytest.raises(InputError, match="--negative-value"):
        read_text(content)
    assert describe(read_text(content, negative_value=0)) == {"a": "Edema", "b": "-Edema Fracture", "c": "-Fracture"}
    assert describe(read_text(content, negative_value=-1)) == {"a": "Edema", "b": "Fracture", "c": "-Edema"}


@pytest.mark.parametrize("name_key", ["file_name", "coco_url"])
def test_federated_coco_is_negative_only_where_it_says_so(name_key):
    prefix = "http://images.example.org/photos/" * (name_key == "coco_url")
    document = {
        "images": [{"id": n, name_key: f"{prefix}p{n}.jpg", "neg_category_ids": [2][n:]} for n in range(2)],
        "annotations": [{"image_id": n, "category_id": 1} for n in range(2)],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
    }
    assert describe(read_text(json.dumps(document), "lvis.json")) == {"p0.jpg": "cat -dog", "p1.jpg": "cat"}


@pytest.mark.parametrize(
    "cells",
    [
        ("['cat' 'dog']", "['potted plant']", "[]"),
        ("['cat'\n 'dog']", "['potted plant']", "[]"),
        ('["cat","dog",null]', '["potted plant"]', "[]"),
        ("('cat', 'dog')", "('potted plant',)", "()"),
        ("{'dog', 'cat'}", "{'potted plant'}", "set()"),
        ("[np.str_('cat'), np.str_('dog'), nan]", "[np.str_('potted plant')]", "[]"),
        ("array(['cat', 'dog'], dtype='<U3')", "array(['potted plant'], dtype=object)", "array([], dtype=object)"),
        ("{cat,dog}", '{"potted plant"}', "{}"),
        ("[cat, dog]", "[potted plant]", "[]"),
        ("WrappedArray(cat, dog)", "WrappedArray(potted plant)", "WrappedArray()"),
        ('c("cat", "dog")', "potted plant", "character(0)"),
        ('{"choices": ["cat", "dog"]}', "potted plant", ""),
        ("[{'name': 'cat', 'x': 1}, {'name': 'dog'}]", "[{'name': 'potted plant'}]", "[]"),
    ],
)
def test_lists_as_programs_and_databases_print_them(cells):
    assert describe(read_text(format_csv(("id", "label"), *zip("abc", cells, strict=True)))) == TAGS


@pytest.mark.parametrize(
    "cells", [("[0 2]", "[1]"), ("[0. 2.]", "[1.]"), ("tensor([0, 2])", "tensor([1])"), ("[1 0 1]", "[0 1 0]")]
)
def test_printed_numbers_are_classes_or_indicator_vectors(cells):
    labels = read_text(format_csv(("id", "labels"), *zip("ab", cells, strict=True)))
    assert describe(labels) == {"a": "0 -1 2", "b": "-0 1 -2"}


@pytest.mark.parametrize("address", ["/data/local-files/?d=my%20photos/{}", "/data/upload/3/1a2b3c4d-{}"])
@pytest.mark.parametrize(
    "cell", ["{}", '[{{"x": 1.5, "y": 2, "rectanglelabels": ["{}"]}}]', '[{{"taxonomy": [["{}"]]}}]']
)
def test_label_studio_exports(address, cell):
    tasks = [(address.format(f"p{n}.jpg"), name) for n, name in enumerate(["cat", "dog", "cat", None])]
    header = "annotation_id", "annotator", "animal", "created_at", "id", "image", "lead_time"
    rows = [(name and 1, name and 1, name and cell.format(name), "2026", 7, image, 2.5) for image, name in tasks]
    document = [
        {"id": 7, "data": {"image": image}, "annotations": [{"result": [{"value": {"choices": [name]}}]}] * bool(name)}
        for image, name in tasks
    ]
    for labels in (read_text(format_csv(header, *rows)), read_text(json.dumps(document), "export.json")):
        assert {name.removeprefix("my photos/"): text for name, text in describe(labels).items()} == CLASSES


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.txt", "p0.jpg cat\np1.jpg dog\np2.jpg   cat\n"),
        ("train.txt", "# A comment\nfile class\np0.jpg cat\np1.jpg dog\np2.jpg cat\n"),
        ("attributes.txt", "3\ncat dog\np0.jpg  1 -1\np1.jpg -1  1\np2.jpg  1 -1\n"),
        ("attributes.txt", "image_id cat dog\np0.jpg 1 0\np1.jpg 0 1\np2.jpg 1 0\n"),
        ("val_annotations.txt", "p0.jpg\tcat\t0\t2\t9\t9\np1.jpg\tdog\t1\t3\t9\t9\np2.jpg\tcat\t1\t3\t9\t9\n"),
        (
            "metadata.jsonl",
            "".join(f'{{"file_name": "p{n}.jpg", "label": "{c}"}}\n' for n, c in enumerate(["cat", "dog", "cat"])),
        ),
        ("mapping.json", '{"p0.jpg": "cat", "p1.jpg": "dog", "p2.jpg": "cat", "p3.jpg": null}'),
        ("labels.csv", "label,scan\ncat,p0.jpg\ndog,p1.jpg\ncat,p2.jpg\n"),
        (
            "annotations.xml",
            '<annotations><image name="p0.jpg"><tag label="cat"/></image>'
            '<image name="p1.jpg"><tag label="dog"/></image><image name="p2.jpg"><tag label="cat"/></image>'
            '<image name="p3.jpg"/></annotations>',
        ),
    ],
)
def test_other_formats_give_the_same_classes(name, content):
    assert describe(read_text(content, name)) == CLASSES


def test_space_separated_lists_of_class_numbers():
    assert read_text("p0.jpg 10\nmy p1.jpg 11\np2.jpg 12\n", "a.txt").ids[1] == "my p1.jpg"
    assert read_labels("a.txt").concepts == ["10", "11", "12"]
    assert describe(read_text("1 1\n2 0\n", "a.txt")) == {"1": "-0 1", "2": "0 -1"}
    assert read_text("label\ngolden retriever\npug\n").concepts == ["golden retriever", "pug"]


def test_parquet_tables_with_class_names_and_in_parts():
    images = [{"bytes": b"\xff", "path": f"p{n}.jpg"} for n in range(4)]
    features = {"info": {"features": {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}}}
    table = pa.table({"image": images, "label": [0, 1, 0, -1], "embedding": [[0.5]] * 4})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), "a.parquet")
    assert describe(read_labels("a.parquet")) == CLASSES
    table = pa.table({"id": list("abcd"), "tags": [["cat", "dog"], ["potted plant"], [], None]})
    pq.write_to_dataset(table, "parts", max_rows_per_file=2, row_group_size=2)
    assert describe(read_labels("parts")) == TAGS


def test_a_parquet_file_that_unpacks_past_the_limit_is_refused_unread(monkeypatch):
    monkeypatch.setattr("pcs_dask.labels.tables.model.MAX_CELLS", 1000)
    pq.write_table(pa.table({"id": ["a"], "labels": [[0] * 5000]}), "a.parquet")
    with pytest.raises(InputError, match="5,001 cells; the limit is 1,000"):
        read_labels("a.parquet")


@pytest.mark.parametrize(
    "placeholder", ["", "NaN", "nan", "NA", "N/A", "None", "NULL", "\\N", "?", "-", "<NA>", "#N/A"]
)
def test_a_placeholder_is_no_concept(placeholder):
    assert describe(read_text(f"id,label\np0.jpg,cat\np1.jpg,dog\np2.jpg,cat\np3.jpg,{placeholder}\n")) == CLASSES


def test_stray_spellings_are_one_concept():
    assert describe(read_text("id,label\np0.jpg,cat.\np1.jpg,dog\np2.jpg,cat\np2.jpg,\uff43\uff41\uff54\n")) == CLASSES


def test_missing_values_can_be_named():
    assert read_text("id,label\na,none\nb,dent\nc,skip\n", missing_values="skip").concepts == ["dent", "none"]
    assert describe(read_text("id,label\na,0\nb,2\nc,-1\n")) == {"a": "0 -2", "b": "-0 2"}
    np.save("classes.npy", [0, np.nan, 1])
    assert describe(read_labels("classes.npy")) == {0: "0 -1", 2: "-0 1"}


@pytest.mark.parametrize(
    ("content", "message", "options", "concepts"),
    [
        ("file,diagnosis,verified\na,rash,1\nb,mole,0\n", "--label-column", {"label_column": "diagnosis"}, "mole|rash"),
        ("id,sex,a,b\nw,male,1,0\nx,male,0,1\ny,female,1,1\nz,male,0,0\n", "'a,b'", {"label_column": "a..b"}, "a|b"),
        ("id,target,verified\nx,1,1\ny,0,1\n", "--label-column", {"label_column": "target"}, "0|1"),
        ('id,label\na,"sofa, couch"\nb,lamp\n', "--tag-separator", {"tag_separator": "none"}, "lamp|sofa, couch"),
        (
            "id,tags\na,golden retriever\nb,labrador retriever\n",
            "--tag-separator",
            {"tag_separator": "none"},
            "golden retriever|labrador retriever",
        ),
        ("id,label\na,1\nb,0\nc,-1\n", "--missing-values", {"missing_values": ""}, "0|1|-1"),
        (
            "id,label\n" + "".join(f"p{n},{n}\n" for n in range(10)),
            "10 concepts for 10 rows.*--allow-rare-concepts",
            {"allow_rare_concepts": True},
            "|".join("0123456789"),
        ),
    ],
)
def test_an_ambiguous_table_names_the_option_that_settles_it(content, message, options, concepts):
    with pytest.raises(InputError, match=message):
        read_text(content)
    assert read_text(content, **options).concepts == concepts.split("|")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "image_id,cat,dog,,\np0,1,0,,\n\np1,0,1,,total\n", r"row 4 of a.csv \('p1'\) has the value 'total'"),
        ("a.csv", "id,tags\na,[1 2 ... 9]\n", "truncated"),
        ("a.csv", 'id,tags\na,"{""cat"": 1, ""dog"": 0}"\n', "no key such as"),
        ("a.jsonl", '{"id": "a", "label": "cat"}\n{"id": \n', "line 2 "),
        ("a.parquet", "PAR1", "cannot read a.parquet"),
    ],
)
def test_a_malformed_file_names_the_cause(name, content, message):
    with pytest.raises(InputError, match=message):
        read_text(content, name)


@pytest.mark.parametrize(
    ("name", "cells", "held_out"),
    [
        ("data set", "train train test", "test"),
        ("Usage", "Training Train Test", "test"),
        ("split", "train. training test", "test"),
        ("is_valid", "False False True", "val"),
        ("is_train", "1 1 0", "test"),
    ],
)
def test_split_columns(name, cells, held_out):
    labels = read_text(format_csv(("fname", "cat", name), *zip("abc", "101", cells.split(), strict=True)))
    assert (labels.concepts, labels.splits) == (["cat"], SPLITS | {"c": held_out})


def test_xml_is_read_in_the_encoding_that_it_declares():
    for name, concept in {"a": "猫", "b": "狗"}.items():
        text = (
            f'<?xml version="1.0" encoding="gb2312"?><annotation><object><name>{concept}</name></object></annotation>'
        )
        Path(f"{name}.xml").write_text(text, "gb2312")
    assert describe(read_labels(".")) == {"a": "-狗 猫", "b": "狗 -猫"}


@settings(max_examples=60)
@given(
    tags=st.lists(
        st.lists(st.sampled_from(["a b", "it's", 'a "b"', "x,y", "猫", "a\\b", "k:v"]), unique=True), min_size=1
    ),
    printer=st.sampled_from(
        [repr, json.dumps, lambda row: str(np.array(row)), lambda row: repr(tuple(row)), "jsonl", "parquet"]
    ),
)
def test_any_printed_or_typed_lists_give_their_tags(tmp_path_factory, tags, printer):
    records = [{"id": f"p{row}.jpg", "tags": items} for row, items in enumerate([["cat", "dog"], *tags])]
    path = tmp_path_factory.getbasetemp() / f"lists.{'csv' if callable(printer) else printer}"
    if printer == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif printer == "jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    else:
        path.write_text(format_csv(("id", "tags"), *((row["id"], printer(row["tags"])) for row in records)), "utf-8")
    labels = read_labels(path)
    assert [set(np.array(labels.concepts)[row > 0]) for row in labels.values] == [set(row["tags"]) for row in records]


@settings(max_examples=200)
@given(document=JSON_VALUES, suffix=st.sampled_from(["json", "jsonl"]))
def test_any_json_gives_labels_or_a_message(tmp_path_factory, document, suffix):
    (path := tmp_path_factory.getbasetemp() / f"any.{suffix}").write_text(json.dumps(document))
    try:
        labels, message = read_labels(path), ""
    except InputError as error:
        labels, message = None, str(error)
    assert labels.values.shape[1] == len(labels.concepts) if labels else path.name in message
