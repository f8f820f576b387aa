"""Every snippet and example runs, with a tiny model standing in for those on the hub."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxint4 as j4

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The vision transformer needs its real weights, so `.ci/run` runs it from the hub.
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if path.name != "vit.py"]
RUNNABLE = re.compile(r"^(```python|jaxint4 )", re.MULTILINE)
HUB_ID = re.compile(r"HuggingFaceTB/SmolLM2-[\w.-]*\w")
RUN_PAGE = Path(__file__).with_name("run_page.py")
INSTALLED = os.environ.get("JAXINT4_TEST_PYTHONS", "").split(os.pathsep)


def write_data(folder):
    pairs = [(f"What is {a} plus {b}?", str(a + b)) for a in range(6) for b in range(4)]
    chats = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
        for q, a in pairs
    ]
    questions = [{"prompt": q, "answer": a} for q, a in pairs[:4]]
    for name, rows in {"chats.jsonl": chats, "questions.jsonl": questions}.items():
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    with open(folder / "pairs.csv", "w", newline="") as file:
        csv.writer(file).writerows([("prompt", "completion"), *pairs])
    (folder / "notes.txt").write_text(" ".join(f"{q} It is {a}." for q, a in pairs * 2))


@pytest.fixture(scope="module")
def stand_in(make_checkpoint):
    return make_checkpoint(max_position_embeddings=8192)


@pytest.fixture
def run(tmp_path, tmp_path_factory, stand_in):
    def run(source, *command):
        write_data(tmp_path)
        for name in set(HUB_ID.findall(source.read_text(encoding="utf-8"))):
            shutil.copytree(stand_in, tmp_path / name)  # a folder wins over a hub id
        settings = {
            "XDG_CACHE_HOME": str(tmp_path_factory.getbasetemp() / "cache"),
            # Compiling is nearly all of the time. The README runs as users get it.
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "0" if source == PAGES[0] else "1",
            "JAX_NUM_CPU_DEVICES": "4" if source.name == "devices.md" else "1",
        }
        done = subprocess.run(
            [*command, source],
            cwd=tmp_path,
            env=os.environ | settings,
            capture_output=True,
            text=True,
            timeout=500,
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]

    return run


@pytest.mark.manual
@pytest.mark.parametrize(
    "page", [p for p in PAGES if RUNNABLE.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_page_runs(run, page):
    run(page, sys.executable, RUN_PAGE)


@pytest.mark.manual
@pytest.mark.skipif(not any(INSTALLED), reason="`.ci/install` makes the environments")
@pytest.mark.parametrize("python", INSTALLED, ids=lambda python: Path(python).parent.parent.name)
def test_readme_runs_when_installed(run, python):
    run(PAGES[0], python, RUN_PAGE)


@pytest.mark.manual
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda p: p.name)
def test_example_runs(run, example):
    run(example, sys.executable)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    links = [page.parent / link for link in re.findall(r"\]\(([^):#]+)[#)]", text)]
    folders = "benchmarks|examples|tests|jaxint4|pallas_kernels"
    files = [ROOT / path for path in re.findall(rf"(?<![\w/])(?:{folders})/[\w/]+\.\w+", text)]
    assert [path for path in links + files if not path.exists()] == []


def test_api_page_names_every_export():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in j4.__all__ if not re.search(rf"`{name}\b", text)] == []
