"""Label files as users save them give the clean file's labels, or a message that names the cause."""

from pathlib import Path

import numpy as np
import pytest

import samples
from pcs_dask import InputError, open_store, read_labels

TAGS = {"000005": {"café", "NA"}, "000007": {"potted plant"}, "000010": set(), "000012": {"NA", "potted plant"}}
WIDE = "id,café,NA,potted plant\n000005,1,1,0\n000007,0,0,1\n000010,0,0,0\n000012,0,1,1\n"
LISTS = "image,tags\n000005,café; NA\n000007,potted plant\n000010,\n000012,potted plant;NA\n"


def read_tags(tmp_path, content, encoding="utf-8", **options):
    (tmp_path / "labels.csv").write_bytes(content.encode(encoding) if isinstance(content, str) else content)
    labels = read_labels(tmp_path / "labels.csv", **options)
    assert labels.values.all()
    return {name: set(np.array(labels.concepts)[row > 0]) for name, row in zip(labels.ids, labels.values, strict=True)}


@pytest.mark.parametrize(
    "content",
    [
        WIDE,
        LISTS,
        WIDE.replace(",", ";"),
        WIDE.replace(",", "\t").replace("\n", "\r\n"),
        WIDE.replace(",1", ",TRUE").replace(",0", ",False"),
        WIDE.replace(",1", ",x").replace(",0", ","),
        WIDE.replace(",0", ",-1"),
        WIDE.replace(",1", ",1.000e+00"),
        WIDE.replace("\n", ",\n").replace("plant,", "plant,split"),
        WIDE.replace(",1", ", 1.0 ").replace("id,", " ID ,"),
        "My labels,,,\n\n" + WIDE.replace("\n", "\n,,,\n"),
        "Exported,2026-01-01\n" + LISTS,
        "File,labels.csv\nDate,2026\n" + WIDE,
        "Name,My survey\n" + LISTS,
        "2026\n" + WIDE.replace("id,", "sample,"),
        f"```csv\n{LISTS}```\n",
        WIDE.replace("000010", WIDE.partition("\n")[0] + "\n000010"),
        "sep=;\n" + WIDE.replace(",", ";"),
        "".join(f"{'' if row < 0 else row},{line}\n" for row, line in enumerate(WIDE.splitlines(), -1)),
        LISTS.replace(";", "|"),
        LISTS.replace("plant;NA", "plant;NA;Potted Plant"),
        "file,labels\n000005,\"['café', 'NA']\"\n000007,['potted plant']\n000010,[]\n"
        "000012,\"['NA', 'potted plant']\"\n",
        "id,tags\n000005,café\n000005,NA\n000007,potted plant\n000010,\n000012,NA\n000012,potted plant\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_form_gives_the_same_tags(tmp_path, content, encoding):
    assert read_tags(tmp_path, content, encoding) == TAGS


@pytest.mark.parametrize(
    ("above", "ids"),
    [("", "a b c"), ("", "img_1 img_2 img_3"), ("Fotos, Mai\nBild,Art\n", "a.jpg b.jpg c.jpg")],
)
def test_the_first_row_is_data_or_a_header_by_what_follows(tmp_path, above, ids):
    classes = dict(zip(ids.split(), ["cat", "dog", "cat" if ids == "a b c" else "photo"], strict=True))
    content = above + "".join(f"{name},{label}\n" for name, label in classes.items())
    assert read_tags(tmp_path, content) == {name: {label} for name, label in classes.items()}


def test_windows_text_is_not_guessed_at(tmp_path):
    with pytest.raises(InputError, match=r"line 1 .* --encoding cp1252"):
        read_tags(tmp_path, WIDE, "cp1252")
    (tmp_path / "windows.csv").write_bytes(WIDE.encode("cp1252"))
    assert read_labels(tmp_path / "windows.csv", encoding="cp1252").concepts[0] == "café"


def test_spaces_separate_tags_only_where_the_words_recombine(tmp_path):
    kaggle = "image_name,tags\na,haze primary\nb,clear primary water\nc,cloudy\n"
    kaggle += "d,clear primary\ne,haze water\nf,haze primary water\n"
    assert read_tags(tmp_path, kaggle)["a"] == {"haze", "primary"}
    assert read_tags(tmp_path, "id,label\na,golden retriever\nb,labrador retriever\n")["a"] == {"golden retriever"}
    ambiguous = "id,tags\na,potted plant\nb,sofa\n"
    with pytest.raises(InputError, match="--tag-separator"):
        read_tags(tmp_path, ambiguous)
    assert read_tags(tmp_path, ambiguous, tag_separator="none")["a"] == {"potted plant"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("id,cat\n", "no rows"),
        (WIDE.replace("000007,0", "000007,maybe"), "'maybe' for id '000007'"),
        (WIDE.replace("NA", "CAFÉ"), "two columns"),
        (WIDE.partition("\n")[2], "no header"),
        (LISTS.replace("café;", "café,"), "beyond its named columns"),
        (LISTS.replace("000007", ""), "no id"),
        (LISTS.replace("café;", '"café;'), "not valid CSV"),
        ("id,colour,shape\na,red,round\nb,blue,flat\n", "--label-column"),
    ],
)
def test_an_ambiguous_or_malformed_table_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_tags(tmp_path, content)


def test_zero_is_unknown_beside_minus_one_and_so_is_a_conflict(tmp_path):
    (tmp_path / "voc.csv").write_text("id,a,b\nx,1,0\ny,-1,1\ny,1,1\n")
    labels = read_labels(tmp_path / "voc.csv", negative_value=-1)
    assert (labels.values.tolist(), labels.conflicts) == ([[1, 0], [0, 1]], ["y"])


def test_labels_join_with_or_without_directory_and_extension(cli, tmp_path):
    for seed in range(12):
        samples.add_image("photos", samples.PATTERNS[seed % 2], seed, f"day{seed // 6}/img{seed}.png")
    cli("extract", "photos", "f.zarr", "--gaussians", 2)
    spellings = ("img{1}", "IMG{1}.PNG", "day{0}/img{1}", "C:\\photos\\day{0}\\img{1}.png")
    lines = [f"{spellings[s % 4].format(s // 6, s)},{samples.PATTERNS[s % 2]}" for s in range(12)]
    Path("labels.csv").write_text("\n".join(["file,class", *lines[:-1], "day0/img11.png,dots"]))
    Path("fixes.csv").write_text("file,class\nimg0,stripes\n")
    result = cli("train", "f.zarr", "model", "--labels", "labels.csv", "--labels", "fixes.csv")
    assert (result["rows"], result["concepts"]) == (11, list(samples.PATTERNS))
    assert "1 ids in" in cli.err
    assert "match no row: day0/img11.png" in cli.err
    samples.add_image("photos", "dots", 50, "day1/img0.png")
    cli("extract", "photos", "f.zarr")
    assert {"day0/img0.png", "day1/img0.png"} <= set(open_store("f.zarr").ids)
    assert "more than one row" in cli.refuses("train", "f.zarr", "model", "--labels", "labels.csv")


def test_only_labels_without_ids_join_by_order(cli):
    rows, labels = samples.concepts()
    samples.write_zarr("x.zarr", rows)
    np.save("labels.npy", labels)
    np.save("short.npy", labels[1:])
    np.save("pickle.npy", np.array([{}] * 120))
    names = [f"row{row}" for row in range(120)]
    Path("ids.txt").write_text("\n".join(names))
    samples.write_labels("reversed.csv", labels[::-1], ids=names[::-1], names=["0", "1", "2"])
    cli("train", "x.zarr", "a", "--labels", "labels.npy")
    cli("train", "x.zarr", "b", "--labels", "reversed.csv", "--ids", "ids.txt")
    assert cli("status", "a")["lineage"] == cli("status", "b")["lineage"]
    assert "counts must be equal" in cli.refuses("train", "x.zarr", "c", "--labels", "short.npy")
    assert "has no ids" in cli.refuses("train", "x.zarr", "c", "--labels", "labels.npy", "--ids", "ids.txt")
    assert "not objects" in cli.refuses("train", "x.zarr", "c", "--labels", "pickle.npy")
    samples.write_labels("from-one.csv", labels, ids=list(range(1, 121)))
    assert "from 0" in cli.refuses("train", "x.zarr", "c", "--labels", "from-one.csv")


def test_a_train_directory_is_a_split_only_beside_a_test_directory(tmp_path):
    for name in (
        "split/train/a/1.png",
        "split/train/b/1.png",
        "split/valid/a/2.png",
        "things/train/1.png",
        "things/bus/1.png",
    ):
        samples.add_image(tmp_path, "dots", 0, name)
    split, things = read_labels(tmp_path / "split"), read_labels(tmp_path / "things")
    assert (split.concepts, split.splits["valid/a/2.png"]) == (["a", "b"], "valid")
    assert (things.concepts, things.splits) == (["bus", "train"], {})
