"""Reading Excel workbooks."""

import pytest

from curlora.errors import InputError
from tests.data.helpers import CLEAN, pairs, read_task, write_workbook


def test_a_workbooks_cells_are_read_as_shown(tmp_path):
    rows = [["Tickets"], [], ["Text", "Label"], [12, True], ["007", 0.0], ["NA", 1, "a note"]]
    data = read_task(write_workbook(tmp_path / "a.xlsx", Notes=[["Read me"]], Rows=rows))
    assert [text for text, _ in pairs(data.train)] == ["12", "007", "NA"]
    assert sorted(data.train.counts.values()) == [1, 2]
    assert data.train.examples[0].where.endswith('sheet "Rows", row 4')


def test_two_sheets_that_fit_need_a_name(tmp_path):
    rows = [("text", "label"), *CLEAN]
    path = write_workbook(tmp_path / "a.xlsx", May=rows, June=rows[:3])
    with pytest.raises(InputError, match=r"May, June\. Name one with `sheet`"):
        read_task(path)
    assert len(read_task({"path": path, "sheet": "June"}).train) == 2
