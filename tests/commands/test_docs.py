import re
from pathlib import Path

import pytest

import samples

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OTHER_PROGRAMS_OPTIONS = ("--no-nanny", "--preload", "--nthreads", "--nworkers", "--local-dir")


@pytest.mark.servers
def test_the_python_examples_run(cli, photos, capsys):
    cli("run", photos, "out", "--gaussians", 4)
    samples.add_image(".", "dots", 99, "photo.jpg")
    Path("labels.csv").write_text("id,tags\nphoto.jpg,dots\n")
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL):
        exec(example, {})
    printed = capsys.readouterr().out
    assert "[['dots']]" in printed
    assert "recovered True" in printed
    assert re.search(r"accuracy 0\.[89] at 48", printed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_documented_option_exists(cli):
    option, text = re.compile(r"(?<![\w-])--[A-Za-z][\w-]*"), "".join(page.read_text() for page in PAGES)
    commands = ("run", "extract", "predict", "evaluate", "schedule", "status", "verify", "compare", "poster")
    commands += ("find", "duplicates", "export", "review", "rollback")
    offered = set(option.findall("".join(cli.text(command, "--help") for command in commands)))
    assert set(option.findall(text)) - offered == {"--help", *OTHER_PROGRAMS_OPTIONS}
