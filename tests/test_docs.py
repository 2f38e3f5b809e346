"""Runs the examples in the README and in docs/, and follows their links."""

import inspect
import re
import shlex
import shutil
from pathlib import Path

import pytest
from support.cli import run_cli

import ipu_kit as ik
from ipu_kit.config.yaml import dump_yaml, parse_yaml
from ipu_kit.job import load_job

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?```(\w+)\n(.*?)```", re.DOTALL)

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [text for skipped, kind, text in found if kind == language and not skipped]


def pages_with(language, marker=""):
    chosen = [page for page in PAGES if any(marker in block for block in blocks(page, language))]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


@pages_with("python")
def test_python_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)
    for test in (value for name, value in namespace.items() if name.startswith("test_")):
        test(*map(request.getfixturevalue, inspect.signature(test).parameters))


@pages_with("sh", "ipu-kit ")
def test_commands_succeed(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    for line in (line for line in lines if line.startswith("ipu-kit ")):
        result = run_cli(*shlex.split(line, comments=True)[1:])
        assert result.code == 0, f"{line}\n{result.out}{result.err}"


@pages_with("yaml")
def test_yaml_examples_are_jobs_or_parts_of_one(page, tmp_path):
    for name in ("model.py", "train.npz", "eval.npz", "train.csv", "eval.jsonl"):
        (tmp_path / name).touch()
    for block in blocks(page, "yaml"):
        given = parse_yaml(block, page.name).data
        if "scopes" in given:
            given = {"strategy": given}
        (tmp_path / "job.yaml").write_text(dump_yaml({"model": {"factory": "model.py:build"}, **given}))
        assert load_job(tmp_path / "job.yaml", purpose="check").model is not None
        ik.IpuStrategy(**given.get("strategy", {}))


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", BLOCK.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@for_each_page
def test_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_api_reference_names_all_that_is_public():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    methods = [name for name in vars(ik.IpuStrategy) if not name.startswith("_")]
    assert [name for name in [*ik.__all__, *methods] if not re.search(rf"`{name}[`(]", page)] == []


def test_the_tutorials_job_runs(tmp_path, monkeypatch):
    page = ROOT / "docs" / "tutorial.md"
    monkeypatch.chdir(tmp_path)
    for block in (block for block in blocks(page, "python") if "write_text" in block):
        exec(block, {"Path": Path})
    for line in re.findall(r"^ipu-kit (\w+ job\.yaml.*)", page.read_text(encoding="utf-8"), re.MULTILINE):
        assert run_cli(*line.split()).code == 0, line
    assert (tmp_path / "bundle" / "job.yaml").exists()
