"""`--concepts`, with a fake text-aligned feature step."""

import shutil
from pathlib import Path

import fake_siglip
import numpy as np
import pandas as pd
import pytest
from fake_siglip import FakeSiglipStep

import samples
from pcs_dask import InputError, Job, load_model
from pcs_dask.commands.run.stages import execute_run
from pcs_dask.commands.run.start import start_run
from pcs_dask.commands.run.summary import finish_run
from pcs_dask.engine.session import Session
from pcs_dask.labels.concept_names import read_concept_names
from pcs_dask.reports.run_report import write_report
from pcs_dask.storage.location import Location

COUNTS = {"cat": 10, "dog": 10, "cat+dog": 3, "bus": 6, "pizza": 12, "lamp": 12, "rex": 12, "plush": 12}


@pytest.fixture
def prompts(monkeypatch):
    return fake_siglip.install(monkeypatch)


@pytest.fixture
def truth(cli, prompts):
    return fake_siglip.write_photos("photos", COUNTS)


def run_with_names(cli, text, *options, status=0):
    Path("concepts.txt").write_text(text)
    return cli("run", "photos", "out", "--concepts", "concepts.txt", *options, status=status)


def get_tagged_kinds(concept, directory="out"):
    """Count the images with the tag, by what they show."""
    table = pd.read_parquet(f"{directory}/tags")
    return table.id[[concept in tags for tags in table.tags]].str.split("-").str[0].value_counts().to_dict()


def write_answers(path, **answers):
    """Each keyword is a concept, with its answers by id."""
    lines = [f"{name},{concept},{value}" for concept, values in answers.items() for name, value in values.items()]
    Path(path).write_text("\n".join(["id,concept,value", *lines]))


def answer(kind, count, value):
    return {f"{kind}-{index:02d}.png": value for index in range(count)}


def test_names_alone_tag_and_edits_read_no_image(cli, truth, prompts):
    summary = run_with_names(cli, "dog\n")
    assert (summary["map"], summary["changes"]["concepts"]["added"]) == (None, ["dog"])
    assert get_tagged_kinds("dog") == {"dog": 10, "cat+dog": 3}
    assert sum(map(len, pd.read_parquet("out/tags").tags)) == 13
    prompts.clear()
    FakeSiglipStep.encoded_count = 0
    assert not cli("run", "photos", "out")["retrained"]
    Path("concepts.txt").write_text("dog\ncoach\nK7: a photo of a feline\n")
    assert cli("run", "photos", "out")["changes"]["concepts"]["added"] == ["coach", "K7"]
    assert (get_tagged_kinds("coach"), get_tagged_kinds("K7")) == ({"bus": 6}, {"cat": 10, "cat+dog": 3, "plush": 12})
    assert len(prompts) == 7
    changes = run_with_names(cli, "dog\nbus\nK7: pizza\n")["changes"]["concepts"]
    assert (changes["added"], changes["lost"], get_tagged_kinds("K7")) == (["bus"], ["coach"], {"pizza": 12})
    assert FakeSiglipStep.encoded_count == 0
    cli("rollback", "out")
    assert (cli("run", "photos", "out")["generation"], get_tagged_kinds("coach")) == (2, {"bus": 6})
    assert run_with_names(cli, "lamp\n")["generation"] == 4
    assert cli("verify", "out")["ok"]


def test_a_saved_model_needs_no_text_tower(cli, truth, prompts):
    run_with_names(cli, "cat\ndog\n", "--no-keep-features", "--dims", 32, "--bits", 4)
    prompts.clear()
    images = [fake_siglip.make_image(objects, 1) for objects in (["dog"], ["lamp"], ["cat", "dog"])]
    model = load_model("out/model")
    assert [sorted(tags) for tags in model.predict(images)] == [["dog"], [], ["cat", "dog"]]
    assert (model.predict_proba(images) >= 0.5).tolist() == [[False, True], [False, False], [True, True]]
    for source in ("photos", "out/reduced.zarr"):
        assert "bus-00.png,,\n" in cli.text("predict", "out/model", source, "--tags")
    fake_siglip.write_photos("more", {"dog": 2, "bus": 2})
    cli("run", "more", "other", "--like", "out")
    write_answers("out/answers.csv", cat=answer("plush", 1, 0))
    assert cli("run", "photos", "out")["retrained"]
    assert (get_tagged_kinds("dog", "other"), prompts) == ({"dog": 2}, [])
    with pytest.raises(InputError, match="text-aligned embeddings"):
        model.predict(np.zeros((1, fake_siglip.DIMS), np.float32))


@pytest.mark.parametrize("answers", [answer("cat", 6, 1), answer("lamp", 6, 0), answer("dog", 1, 0)])
def test_answers_of_one_sign_keep_the_other_tags(cli, truth, answers):
    write_answers("answers.csv", CAT=answers)
    summary = run_with_names(cli, "cat\nbus\n", "--labels", "answers.csv")
    assert (summary["stages"]["train"]["rows"], summary["map"]) == (len(answers), None)
    assert (get_tagged_kinds("cat"), get_tagged_kinds("bus")) == ({"cat": 10, "cat+dog": 3, "plush": 12}, {"bus": 6})


def test_labels_correct_a_name_and_teach_concepts_that_names_cannot(cli, truth):
    run_with_names(cli, "cat\nbus\nmy pet\n", "--labels", "none")
    write_answers(
        "out/answers.csv",
        cat=answer("plush", 4, 0) | answer("cat", 3, 1),
        **{"my pet": answer("rex", 6, 1), "snack": answer("pizza", 6, 1) | answer("lamp", 2, 0)},
    )
    assert cli("run", "photos", "out")["stages"]["train"]["concepts"] == ["cat", "bus", "my pet", "snack"]
    assert "do not match their positives: my pet" in cli.err
    assert get_tagged_kinds("cat") == {"cat": 10, "cat+dog": 3}
    assert (get_tagged_kinds("my pet"), get_tagged_kinds("snack")) == ({"rex": 12}, {"pizza": 12})


def test_complete_labels_score_the_names_and_train_keeps_them(cli, truth):
    rows = [f"{name},{';'.join(objects)}" for name, objects in truth.items() if name[-6:-4] < "06"]
    Path("labels.csv").write_text("\n".join(["id,tags", *rows]))
    Path("job").mkdir()
    Path("job/names.txt").write_text("cat\ndog\nwall\n")
    Path("job/job.toml").write_text(
        'source = "../photos"\ndir = "../out"\nconcepts = "names.txt"\nlabels = "../labels.csv"'
    )
    summary = cli("run", "--config", "job/job.toml")
    assert summary["method"] == "cross-validation"
    assert summary["ap"]["cat"] == 1
    train = "train", "out/features.zarr", "model"
    assert cli(*train, "--concepts", "job/names.txt")["concepts"] == ["cat", "dog", "wall"]
    assert cli(*train, "--labels", "labels.csv")["named_concepts"] == ["cat", "dog", "wall"]
    assert cli(*train, "--labels", "labels.csv", "--concepts", "none")["classifier"] == "svm"


def test_exclusive_gives_every_photo_its_best_name(cli, truth):
    run_with_names(cli, "dog\nbus\n", "--exclusive")
    assert set(map(len, pd.read_parquet("out/tags").tags)) == {1}
    assert (get_tagged_kinds("dog")["dog"], get_tagged_kinds("bus")["bus"]) == (10, 6)


def test_the_report_shows_examples_and_claims_no_score(cli, truth):
    Path("concepts.txt").write_text("bus\n<script>\n")
    with (
        Session(job := Job(concepts="concepts.txt")) as session,
        start_run(Location.from_path("photos"), Location.from_path("out"), job, session) as inputs,
    ):
        write_report(result := execute_run(inputs), finish_run(result))
    page = Path("out/report.html").read_text()
    top, rest = page.partition("<b>Top</b>")[2].split("<b>Borderline, not tagged</b>")[:2]
    assert (top.count("<figcaption>bus-"), top.count("<figcaption>")) == (12, 12)
    assert (rest.count("<figcaption>bus-"), rest.count('class="picture')) == (0, 6)
    assert "6 of 77 rows" in page
    assert "&lt;script&gt;" in page
    assert "mAP" not in page


def test_names_without_text_aligned_features_are_refused_before_any_work(cli, truth):
    Path("concepts.txt").write_text("cat\n")
    names = "--concepts", "concepts.txt"
    assert "--features siglip2" in cli.refuses("run", "photos", "out", *names, "--features", "pixels")
    assert "--classifier svm" in cli.refuses("run", "photos", "out", *names, "--classifier", "src")
    samples.write_zarr("x.zarr", samples.vectors())
    assert "x.zarr has none" in cli.refuses("run", "x.zarr", "out", *names)
    assert "x.zarr has none" in cli.refuses("train", "x.zarr", "model", *names)
    assert not Path("out").exists()
    cli("run", "photos", "out", "--features", "pixels", "--dims", 16)
    assert "features.zarr has none" in cli.refuses("run", "photos", "out", *names)
    cli("run", "photos", "out", *names, "--features", "siglip2", "--overwrite")
    shutil.move("concepts.txt", "moved.txt")
    assert "concepts.txt does not exist" in cli.refuses("run", "photos", "out")
    assert "nothing to tag" in cli.refuses("run", "photos", "out", "--concepts", "none")
    assert get_tagged_kinds("cat")["cat"] == 10


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("café\n16:9 screen: a TV, or a monitor\n", "utf-8"),
        ("# Mine\r\n\r\n  cafe\u0301 :\r\n16:9\u00a0screen:a TV,  or a monitor", "utf-8-sig"),
        ('- café\u200b\x00\n"16:9 screen: a TV, or a monitor"\n', "utf-16"),
    ],
)
def test_a_concepts_file_as_people_save_it(tmp_path, text, encoding):
    (path := tmp_path / "concepts.txt").write_bytes(text.encode(encoding))
    assert read_concept_names(Location.from_path(path)) == {"café": "", "16:9 screen": "a TV, or a monitor"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n# Later\n", "names no concept"),
        ("cat\ndog\nCat: a pet", "lines 1 and 3 of"),
        ("cat, dog, bus\n", "looks like a list"),
        ("cat\ta pet\n", r"has '\t' in the name"),
        ("cat\n: a pet", "no name before its colon"),
        ("x" * 501, "the limit is 500"),
        ("\n".join(map(str, range(5000))), "over 4,096 concepts"),
    ],
    ids=range(7),
)
def test_a_bad_concepts_file_is_refused(cli, text, message):
    Path("concepts.txt").write_text(text)
    assert message in cli.refuses("run", "photos", "out", "--concepts", "concepts.txt")
