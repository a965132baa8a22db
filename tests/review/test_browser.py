"""The review page in Chromium, served by the real command."""

import re
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from review_runs import read_answers, read_tags

import samples
from processes import background, command, free_port, wait_until

pytestmark = [pytest.mark.servers, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")]

SCRIPT = "<script>"


@contextmanager
def start_server(port):
    with background(command("review", "out", "--port", port), "server.log") as process:
        yield process, wait_until(lambda: Path("server.log.out").read_text().strip())


def make_run(cli):
    for pattern in samples.PATTERNS:
        for seed in range(24):
            samples.add_image("photos", pattern, seed, f"=<b>{pattern}-{seed}.png")
    names = {"checks": SCRIPT, "dots": "dots", "stripes": "stripes"}
    lines = [f"=<b>{pattern}-{seed}.png,{name}" for pattern, name in names.items() for seed in range(10)]
    Path("labels.csv").write_text("\n".join(["id,label", *lines]))
    cli("run", "photos", "out", "--labels", "labels.csv", "--gaussians", 2, "--dims", 100)


def test_answers_survive_undo_reload_a_killed_server_and_retraining(cli):
    from playwright.sync_api import expect, sync_playwright

    make_run(cli)
    port, problems, expected = free_port(), [], {}
    expect.set_options(timeout=60_000)

    def wait_for_grid(title):
        expect(page.locator("#title")).to_have_text(title)
        expect(page.locator("#grid")).to_have_attribute("aria-busy", "false")
        page.wait_for_function("() => [...document.images].every(image => image.naturalWidth)")
        return page.locator("#grid figcaption").all_inner_texts()

    def wait_for_answers(count):
        expect(page.locator("#grid .tile:is([data-value=yes], [data-value=no])")).to_have_count(count)
        assert {name: value for (name, _), value in read_answers().items()} == expected

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda r: r.url.startswith(f"http://127.0.0.1:{port}/") or problems.append(r.url))
        with start_server(port) as (server, first_url):
            page.goto(first_url)
            ids = wait_for_grid(f"Is this “{SCRIPT}”?")
            assert page.locator("#concepts .name").all_inner_texts() == [SCRIPT, "dots", "stripes"]
            assert (len(ids), ids[0][:4], page.locator("b").count()) == (12, "=<b>", 0)
            for name in ids[:4]:
                page.keyboard.press("y" if "checks" in name else "n")
                expected[f"'{name}"] = int("checks" in name)
            wait_for_answers(4)
            page.keyboard.press("u")
            expected.popitem()
            wait_for_answers(3)
            page.keyboard.press("s")
            page.keyboard.press("Space")
            expect(page.locator("dialog figcaption")).to_have_text(ids[4])
            page.keyboard.press("Escape")
            for index in (6, 7):
                page.locator("#grid [data-action=yes]").nth(index).click()
                expected[f"'{ids[index]}"] = 1
            wait_for_answers(5)

            page.reload()
            assert not set(wait_for_grid(f"Is this “{SCRIPT}”?")) & {*ids[:4], *ids[6:8]}
            page.click("#undo")
            expected.popitem()
            wait_for_answers(4)
            page.wait_for_load_state("networkidle")
            assert problems == []

            server.kill()
            server.wait()
            page.keyboard.press("y")
            expect(page.locator("#error")).to_contain_text("Not saved")
            wait_for_answers(4)
            assert all("ERR_CONNECTION" in problem for problem in problems)
            problems.clear()

        with start_server(port) as (server, url):
            assert url != first_url
            page.goto(url)
            wait_for_grid(f"Is this “{SCRIPT}”?")
            page.click("[data-view=answered]")
            wait_for_grid(f"Your answers for “{SCRIPT}”")
            wait_for_answers(4)
            page.click("#retrain")
            expect(page.locator("#retraining")).to_contain_text("Retrained as generation 2")
            tags = read_tags()
            assert {name: int(SCRIPT in tags[name[1:]]) for name in expected} == expected

            page.keyboard.press("f")
            wait_for_grid(f"Similar photos: is this “{SCRIPT}”?")
            page.fill("#search", "=<b>dots-20.png")
            page.keyboard.press("Enter")
            assert wait_for_grid(re.compile("Results for “=<b>dots-20.png”"))[0] == "=<b>dots-20.png"
            page.click("[data-view=tagged]")
            page.click("#order")
            expect(page.locator("#order")).to_have_text("surest first")
            page.click("#next")
            expect(page.locator("#previous")).to_be_visible()
            page.set_viewport_size({"width": 360, "height": 700})
            assert page.evaluate(
                "[...document.querySelectorAll('html, main, footer')].every(e => e.scrollWidth <= 360)"
            )
            assert problems == []
            server.send_signal(signal.SIGINT)
            assert server.wait(30) == 0
    assert "Traceback" not in Path("server.log").read_text()
