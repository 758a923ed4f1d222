"""Shared sample rows, shortcuts for reading one task, and writers of test files."""

import zipfile
from xml.sax.saxutils import escape

from curlora.config import load_experiment
from curlora.data.inputs import load_inputs

CLEAN = [("a fine film", "positive"), ("a dull film", "negative"), ("well made", "positive")]
RECORDS = [{"text": text, "label": label} for text, label in CLEAN]


def read_all(*tasks, data_dir=None, **settings):
    values = {"model": "m", "tasks": list(tasks), "perplexity": None, **settings}
    return load_inputs(load_experiment(values), data_dir).tasks


def read_task(train, **task):
    """Read one task. `train` is also its evaluation source, unless `eval` is given."""
    return read_all({"name": "t", "train": train, "eval": train, **task})["t"]


def pairs(split):
    return [(*row.texts, row.label) for row in split.examples]


def rows_with(labels):
    return [{"text": f"text {number}", "label": label} for number, label in enumerate(labels)]


def write(path, content, encoding="utf-8"):
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return path


def write_workbook(path, **sheets):
    """Write an xlsx file. A sheet is a list of rows, or maps cells like "B2" to values."""
    main = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    links = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    package = "http://schemas.openxmlformats.org/package/2006/relationships"
    numbered = list(enumerate(sheets, start=1))
    listed = "".join(f'<sheet name="{it}" sheetId="{n}" r:id="r{n}"/>' for n, it in numbered)
    targets = "".join(
        f'<Relationship Id="r{n}" Type="{links}/worksheet" Target="worksheets/sheet{n}.xml"/>'
        for n, _ in numbered
    )
    book = f'<Relationship Id="r" Type="{links}/officeDocument" Target="xl/workbook.xml"/>'
    parts = {
        "_rels/.rels": f'<Relationships xmlns="{package}">{book}</Relationships>',
        "xl/workbook.xml": (
            f'<workbook xmlns="{main}" xmlns:r="{links}"><sheets>{listed}</sheets></workbook>'
        ),
        "xl/_rels/workbook.xml.rels": f'<Relationships xmlns="{package}">{targets}</Relationships>',
    }
    for n, name in numbered:
        data = f"<sheetData>{_sheet_rows(sheets[name])}</sheetData>"
        parts[f"xl/worksheets/sheet{n}.xml"] = f'<worksheet xmlns="{main}">{data}</worksheet>'
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path


def _sheet_rows(sheet):
    if isinstance(sheet, dict):
        return "".join(f"<row>{_cell(place, value)}</row>" for place, value in sheet.items())
    return "".join(
        f'<row r="{n}">{"".join(_cell(f"{chr(65 + i)}{n}", it) for i, it in enumerate(row))}</row>'
        for n, row in enumerate(sheet, start=1)
    )


def _cell(place, value):
    if isinstance(value, str):
        text = f'<t xml:space="preserve">{escape(value)}</t>'
        return f'<c r="{place}" t="inlineStr"><is>{text}</is></c>'
    kind = "b" if isinstance(value, bool) else "n"
    return f'<c r="{place}" t="{kind}"><v>{+value}</v></c>'
