"""Runs the Python of the README, of each page of the manual and of each notebook: `pytest -m manual`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def blocks(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        return ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    return re.findall(r"(?ms)^```python\n(.*?)^```", text)


PAGES = [
    path for path in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")] if blocks(path)
]


@pytest.mark.manual
@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda path: path.name)
def test_page_runs(page, tmp_path):
    command = [sys.executable, "-c", "\n".join(blocks(page))]
    environment = os.environ | {"MPLBACKEND": "agg"}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr[-3000:]
