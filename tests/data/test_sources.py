"""Reading the built-in data sets from a local folder."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from curlora.config import TextConfig
from curlora.data.texts import load_text
from curlora.errors import InputError
from tests.data.helpers import pairs, read_all, write
from tests.support import SHARED_DATA


@pytest.mark.real_data
def test_the_publishers_files_give_the_rows_of_their_parquet_twins():
    published = SHARED_DATA / "as-published"
    tasks = [
        {"name": "mrpc", "watch": True},
        {"name": "sst2", "watch": True},
        {"name": "sentiment140", "watch": True, "eval": {"split": "test", "sample": "first"}},
    ]
    twins, own = read_all(*tasks, data_dir=SHARED_DATA), read_all(*tasks, data_dir=published)
    assert [len(data.eval) for data in own.values()] == [408, 872, 498]
    for name in twins:
        assert pairs(own[name].eval) == pairs(twins[name].eval)
    assert load_text(TextConfig(), published).text == load_text(TextConfig(), SHARED_DATA).text

    mine = {"name": "mine", "watch": True, "format": "label_words", "label": "quality"}
    mine |= {"eval": published / "MRPC/dev.tsv", "text": ["#1 String", "#2 String"]}
    mine["labels"] = ["not_equivalent", "equivalent"]
    assert pairs(read_all(mine)["mine"].eval) == pairs(twins["mrpc"].eval)


@pytest.mark.real_data
def test_the_other_built_in_tasks_have_the_counts_of_their_sources():
    tasks = read_all("rte", "cola", "ag_news", "dbpedia", "squad", data_dir=SHARED_DATA)
    assert tasks["rte"].eval.counts == {"entailment": 146, "not_entailment": 131}
    assert tasks["cola"].eval.counts == {"unacceptable": 322, "acceptable": 721}
    assert list(tasks["ag_news"].eval.counts.values()) == [250] * 4
    assert list(tasks["dbpedia"].eval.counts.values()) == [71] * 14
    assert len({row.group for row in tasks["squad"].eval.examples}) == 50


def test_a_folder_of_unpacked_downloads(tmp_path):
    files = {
        "CoLA": 'gj04\t1\t\t"Go," he said.\ngj04\t0\t*\tSaid go he.\n',
        "RTE": 'index\tsentence1\tsentence2\tlabel\n0\t"a\tb\tentailment\n1\tc"\td\tnot_entailment',
    }
    for name, content in files.items():
        (folder := tmp_path / "glue_data" / name).mkdir(parents=True)
        write(folder / "train.tsv", content)
        write(folder / "dev.tsv", content)
    tasks = read_all("cola", "rte", data_dir=tmp_path)
    assert pairs(tasks["cola"].eval)[0] == ('"Go," he said.', "acceptable")
    assert pairs(tasks["rte"].eval) == [('"a', "b", "entailment"), ('c"', "d", "not_entailment")]
    with pytest.raises(InputError, match=r"train\.parquet.*SST-2/train\.tsv"):
        read_all("sst2", data_dir=tmp_path)


def test_dbpedias_title_and_content_make_its_text(tmp_path):
    (tmp_path / "dbpedia").mkdir()
    table = pa.table(
        {"label": [0, 13], "title": ["Acme", "Emma"], "content": [" A firm.", " A book."]}
    )
    pq.write_table(table, tmp_path / "dbpedia/test.parquet")
    data = read_all({"name": "dbpedia", "watch": True}, data_dir=tmp_path)["dbpedia"]
    assert pairs(data.eval) == [("Acme\nA firm.", "Company"), ("Emma\nA book.", "Written Work")]
