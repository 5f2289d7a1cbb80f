"""The examples on the pages about encryption and serving run."""

import shlex
import shutil
from pathlib import Path

import pytest
from test_docs import ROOT, blocks

from camshaft.cli import main


@pytest.mark.parametrize(("page", "made"), [("encryption", "rekeyed.engine"), ("serving", "results/cats/a.npz")])
def test_a_pages_examples(page, made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    Path("model.key").write_text("0123456789abcdef\n")
    Path("photos/cats").mkdir(parents=True)
    shutil.copy("examples/digits/sample.png", "photos/cats/a.png")
    for line in "".join(blocks(f"docs/{page}.md", "sh")).splitlines():
        words = shlex.split(line)[1:]
        with pytest.raises(SystemExit, match="0"):
            main(words + ["--effort", "0"] * (words[0] == "build"))
    for block in blocks(f"docs/{page}.md", "python"):
        exec(block, {})
    assert Path(made).exists()
