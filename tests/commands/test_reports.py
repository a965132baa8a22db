"""A run's report, and both reports in a browser."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import samples
from pcs_dask import Job
from pcs_dask.commands.run.stages import execute_run
from pcs_dask.commands.run.start import start_run
from pcs_dask.commands.run.summary import finish_run
from pcs_dask.engine.session import Session
from pcs_dask.reports.concepts import describe_concept
from pcs_dask.reports.run_report import write_report
from pcs_dask.storage.location import Location
from processes import pcs_dask

SCRIPT = "<script>"


def reported_run(source, **options):
    job = Job(**options)
    with Session(job) as session, start_run(Location.from_path(source), Location.from_path("out"), job, session) as run:
        write_report(result := execute_run(run), finish_run(result))
    return Path("out/report.html").read_text()


def test_the_examples_are_the_top_rows_and_the_worst_mistakes():
    signs, scores = np.array([1, -1, -1, 1, 1, 0, -1]), np.array([9, 8, 7, 6, 5, 10, 1.0])
    result = describe_concept(signs, scores, scores > 6.5, list("abcdefg"), concepts=20)
    examples = {title: "".join(name for name, *_ in rows) for title, rows in result["examples"]}
    assert examples == {"Top scores": "abcdeg", "Tagged wrongly": "bc", "Missed": "ed"}
    assert {point.split(",")[1] for point in result["curve"].split()} == {"0", "40"}  # Precision 1, then 3/5.


@pytest.mark.parametrize("keep_features", [True, False])
def test_a_report_is_redone_only_when_its_run_changed(cli, photos, keep_features):
    (photos / "dots/<b>.png").write_bytes(b"not an image")
    page = reported_run(photos, gaussians=2, dims=100, keep_features=keep_features)
    assert "dots/&lt;b&gt;.png" in page
    assert len(re.findall("data:image/jpeg", page)) == 18  # Each concept's six best, by cross-validation.
    assert len(re.findall("data:image/svg", page)) == 2
    before = samples.snapshot("out")
    reported_run(photos)
    assert samples.snapshot("out") == before
    samples.flip_bit("out/report.html")
    assert "report.html" in cli.refuses("verify", "out")
    samples.add_image(photos, "dots", 99, "new.png")
    assert "<dt>rows</dt><dd>31</dd>" in reported_run(photos)
    assert cli("verify", "out")["ok"]
    reported_run(photos, thumbnails=False)
    assert not [
        path for path in Path("out").glob("**/*.[hj][ts][mo][ln]") if "/9j/" in path.read_text()
    ]  # JPEG in base 64.


def test_a_run_without_labels_has_a_report(cli):
    samples.write_zarr("x.zarr", samples.vectors())
    page = reported_run("x.zarr", dims=10)
    assert "nothing was scored" in page
    assert "dims 10" in page


@pytest.mark.servers
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_both_reports_in_a_browser(cli, photos, tmp_path):
    from playwright.sync_api import sync_playwright

    (photos / "dots").rename(photos / SCRIPT)
    pcs_dask("run", photos, tmp_path / "run", "--gaussians", 2, "--dims", 100)
    pcs_dask("compare", tmp_path / "run/features.zarr", tmp_path / SCRIPT, "--labels", photos, "--quick", "--dims", 16)
    rows, labels = samples.concepts(200, 16, count=1000)
    samples.write_zarr("x.zarr", rows)
    reported_run("x.zarr", labels=[samples.write_labels("labels.csv", labels)], dims="none", C=1.0)
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", events.append)
        page.on("request", lambda request: request.url.endswith("report.html") or events.append(request.url))
        for directory, charts in ((SCRIPT, 11), ("out", 3), ("run", 2)):
            page.goto((tmp_path / directory / "report.html").as_uri())
            assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == charts
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            if directory == "out":
                assert page.locator("details").count() == 1000
                assert page.evaluate("document.body.scrollHeight") < 4000
        page.fill("#filter", "<scr")
        assert page.locator("summary .text:visible").all_inner_texts() == [SCRIPT]
        assert re.search(r"extract\s+30\s+[\d.]+\s+[\d.]+ kB\s+\d+ MB\s+\d+ MB", page.inner_text("body"))
        assert events == []
