import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import samples
from pcs_dask import load_model, open_store
from pcs_dask.exports.xmp import InvalidXmpError, merge_keywords

needs_exiftool = pytest.mark.skipif(not shutil.which("exiftool"), reason="needs exiftool")

USER_SIDECAR = """<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><!-- a comment -->
<r:RDF xmlns:r="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<r:Description r:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="4" xmp:Label="a&#xA;b"/>
<r:Description r:about="" xmlns:purl="http://purl.org/dc/elements/1.1/"
 xmlns:digiKam="http://www.digikam.org/ns/1.0/" {}>
{}<digiKam:TagsList><r:Seq><r:li>Family/dog</r:li></r:Seq></digiKam:TagsList>
</r:Description></r:RDF></x:xmpmeta>
<?xpacket end="w"?>"""


def read_xmp(*paths):
    """Return each file's properties as exiftool reads them, with every value as a list."""
    output = subprocess.check_output(["exiftool", "-json", "-struct", "-validate", "-warning", "-xmp:all", *paths])
    files = [{k: v if isinstance(v, list) else [v] for k, v in file.items()} for file in json.loads(output)]
    assert not [file["Warning"] for file in files if "Warning" in file]
    return files


@needs_exiftool
@pytest.mark.parametrize(
    "subject",
    [
        ("", "<purl:subject><r:Bag><r:li>dog</r:li></r:Bag></purl:subject>"),
        ("", "<purl:subject>dog</purl:subject>"),
        ('purl:subject="dog"', ""),
    ],
    ids=["bag", "text", "attribute"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_merging_keeps_the_users_keywords_and_fields(tmp_path, subject, encoding):
    first = merge_keywords(USER_SIDECAR.format(*subject).encode(encoding), ["dog", "cat", "<猫> & é"])
    assert merge_keywords(first, ["<猫> & é", "cat", "dog"]) is None
    (tmp_path / "1.xmp").write_bytes(first)
    (tmp_path / "2.xmp").write_bytes(second := merge_keywords(first, ["bird"]))
    before, after = read_xmp(tmp_path / "1.xmp", tmp_path / "2.xmp")
    assert before["Subject"] == before["HierarchicalSubject"] == ["dog", "cat", "<猫> & é"]
    assert after["Subject"] == after["HierarchicalSubject"] == ["dog", "bird"]
    assert (after["Rating"], after["Label"], after["TagsList"]) == ([4], ["a\nb"], ["Family/dog", "dog", "bird"])
    assert b"<!-- a comment -->" in second


def test_a_deleted_keyword_stays_deleted_and_a_shared_sidecar_is_stable():
    shared = merge_keywords(merge_keywords(None, ["cat", "dog"], "jpg"), ["dog"], "png")
    assert merge_keywords(shared, ["cat", "dog"], "jpg") is merge_keywords(shared, ["dog"], "png") is None
    assert merge_keywords(shared.replace(b"<rdf:li>cat</rdf:li>", b""), ["cat", "dog"], "jpg") is None
    assert b">dog<" in (one_left := merge_keywords(shared, [], "jpg"))
    assert b"dog" not in merge_keywords(one_left, [], "png")
    assert merge_keywords(None, []) is None


@pytest.mark.parametrize("data", [b"\xff\xd8\xff\xe0", b"<a>", b"<a/>", b"<!DOCTYPE a []><a/>"])
def test_invalid_xmp_is_refused(data):
    with pytest.raises(InvalidXmpError):
        merge_keywords(data, ["dog"])


@needs_exiftool
def test_sidecars_follow_the_tags_and_never_touch_an_image(cli, photos):
    (photos / "dots").rename(photos / "点 é")
    cli("run", photos, "out", "--features", "pixels", "--dims", 64, "--C", 1)
    (photos / "checks/000.xmp").write_text(USER_SIDECAR.format('purl:subject="mine"', ""))
    (photos / "checks/000.xmp").chmod(0o600)
    (photos / "checks/001.png.xmp").write_text("not XML")
    images, export = samples.snapshot(photos), ("export", "out", photos, "--format", "xmp")
    assert "29 sidecars were written, and 1 left as they are" in cli.refuses(*export, status=1)
    assert {path for path, state in images.items() if samples.snapshot(photos)[path] != state} == {
        photos / "checks/000.xmp"
    }
    assert (photos / "checks/000.xmp").stat().st_mode & 0o777 == 0o600
    (photos / "checks/001.png.xmp").unlink()
    assert cli(*export)["written_files"] == 1

    sidecar = photos / "点 é/002.png.xmp"
    subprocess.run(["exiftool", "-q", "-overwrite_original", "-XMP-dc:Subject+=Ünal", sidecar], check=True)
    before = samples.snapshot(photos)
    assert cli(*export)["written_files"] == 0
    assert samples.snapshot(photos) == before
    assert [file["Subject"] for file in read_xmp(sidecar, photos / "checks/000.xmp")] == [
        ["点 é", "Ünal"],
        ["mine", "checks"],
    ]

    Path("out/answers.csv").write_text("id,concept,value\n点 é/002.png,点 é,0\n点 é/002.png,checks,1\n")
    cli("run", photos, "out", "--export", photos, "--export-format", "xmp")
    assert read_xmp(sidecar)[0]["Subject"] == ["Ünal", "checks"]
    cli("export", "out", "mirror", "--format", "xmp", "--sidecar-name", "stem")
    assert len(list(Path("mirror").glob("*/00?.xmp"))) == 30


@pytest.fixture
def tagged_vectors(cli):
    """100 labelled and 20 unlabelled rows, with names that a spreadsheet would run."""
    rows, labels = samples.concepts(noise=0.1)
    ids = [f"=row{number}" for number in range(119)] + ["../outside.jpg"]
    np.save("x.npy", np.vstack([rows[:119], rows[np.argmax(labels.sum(axis=1))] + 0.01]))
    Path("ids.txt").write_text("\n".join(ids))
    samples.write_labels("labels.csv", labels[:100], ids, ["@a", "b", "generation"], ["train"] * 80 + ["test"] * 20)
    cli("run", "x.npy", "out", "--ids", "ids.txt", "--labels", "labels.csv", "--dims", 48, "--C", 1)
    return labels


def test_tables_hold_the_tags_their_probabilities_and_their_origins(cli, tagged_vectors):
    assert cli("export", "out", "tags.parquet")["rows"] == 120
    table, tags, model = pd.read_parquet("tags.parquet"), pd.read_parquet("out/tags"), load_model("out")
    assert table.id.tolist() == tags.id.tolist()
    assert table.split.tolist() == ["train"] * 80 + ["test"] * 20 + [""] * 20
    assert list(map(list, table.tags)) == list(map(list, tags.tags))
    assert set(table.origins[:100].explode().dropna()) == {"label"}
    assert set(table.origins[100:].explode().dropna()) == {"prediction"}
    for row, expected in zip(table.itertuples(), model.predict_proba("out/reduced.zarr"), strict=True):
        assert row.probabilities == pytest.approx(expected[list(map(model.concepts.index, row.tags))], abs=1e-4)
    pd.testing.assert_frame_equal(open_store("out").export(), table)

    cli("export", "out", "tags.csv")
    cells = pd.read_csv("tags.csv", dtype=str, keep_default_na=False)
    assert cells.tags.str.replace("'", "").tolist() == list(map(";".join, table.tags))
    assert not cells.stack().str.contains(r"(?:^|;)[=@+]").any()
    assert "'../outside.jpg' is not a path below" in cli.refuses("export", "out", "xmp", "--format", "xmp", status=1)
    assert not Path("outside.jpg.xmp").exists()


def test_an_export_replaces_only_its_own_unedited_file(cli, tagged_vectors):
    Path("job.toml").write_text('source = "x.npy"\ndir = "out"\nexport = "tags.csv"\n')
    assert cli("run", "--config", "job.toml")["exports"][0]["written_files"] == 1
    assert cli("export", "out", "tags.csv")["written_files"] == 0
    Path("out/answers.csv").write_text("id,concept,value\n=row110,b,1\n")
    cli("run", "--config", "job.toml")
    assert "label" in pd.read_csv("tags.csv").origins[110]

    Path("tags.csv").write_text(edited := Path("tags.csv").read_text() + "my,own,row,,\n")
    assert "not an unedited export" in cli.refuses("run", "--config", "job.toml", "--overwrite")
    assert "--overwrite" in cli.refuses("export", "out", "tags.csv")
    assert Path("tags.csv").read_text() == edited
    assert cli("export", "out", "tags.csv", "--overwrite")["written_files"] == 1
    for path in ("labels.csv", "out/answers.csv", "out/tags/extra.parquet"):
        assert "an input or an output" in cli.refuses("export", "out", path, "--overwrite")
    cli("export", "out", "out/tags.csv")
    cli("run", "x.npy", "out", "--export", "out/tags.csv")
    cli("verify", "out")
    assert "--format xmp" in cli.refuses("export", "out", "photos")
    assert "--export-format xmp" in cli.refuses("run", "x.npy", "new", "--export", "photos")
    assert "does not go with" in cli.refuses("export", "out", "tags.csv", "--format", "parquet")
