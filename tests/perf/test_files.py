"""Our files and tables, as people keep and read them."""

import json
import re
import stat

import pytest

from tests.helpers import ROOT
from tokensieve import _files
from tokensieve.autotune import store
from tokensieve.perf.harness import results_file
from tokensieve.perf.harness.check import Outcome
from tokensieve.perf.output import report

RESULTS, TABLE = (ROOT / x / "nvidia-h200.json" for x in ("perf/results", "autotune/tables"))


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_saved_file_keeps_its_mode_also_through_a_link(tmp_path, mode):
    (file := tmp_path / "file").touch()
    file.chmod(mode)
    (link := tmp_path / "link").symlink_to(file)
    _files.write(link, b"new")
    assert (file.read_bytes(), stat.S_IMODE(file.stat().st_mode)) == (b"new", mode)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_saved_again_on_windows_opens_the_same(tmp_path, encoding):
    for source, read in (
        (RESULTS, lambda path: results_file.load(path, "tokensieve.bench")),
        (TABLE, store._read),
    ):
        (tmp_path / "again.json").write_text(source.read_text("utf-8"), encoding, newline="\r\n")
        assert read(tmp_path / "again.json") == read(source) != []


def test_another_encoding_is_named_as_the_cause(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps("8×8", ensure_ascii=False), "cp1252")
    with pytest.raises(ValueError, match=r"a\.json must be saved as UTF-8"):
        results_file.load(path, "tokensieve.bench")


@pytest.mark.parametrize(
    ("text", "shown"),
    [("a | b", r"a \| b"), ("a\r\nb", "a b"), ("\x1b[2Ja", "[2Ja"), ("1e5", "1e5"), ("", "")],
)
def test_a_users_text_stays_in_its_cell(text, shown):
    *_, row, _, _ = report.outcomes([Outcome("a", text, "FAIL", "")]).splitlines()
    assert [cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1]] == ["a", shown, "FAIL", ""]
