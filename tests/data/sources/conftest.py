import sys

import pytest

from tests.support import write_doc_examples


@pytest.fixture
def doc_examples(tmp_path, monkeypatch):
    """A directory on `sys.path` with the examples of docs/layouts.md."""
    (directory := tmp_path / "code").mkdir()
    write_doc_examples("layouts.md", directory)
    monkeypatch.syspath_prepend(directory)
    yield directory
    for file in directory.glob("*.py"):
        sys.modules.pop(file.stem, None)
