"""Reading Parquet files and saved data sets."""

from datasets import ClassLabel, Dataset, DatasetDict

from tests.data.helpers import CLEAN, pairs, read_task


def test_a_saved_dataset_and_its_parquet_export_name_their_classes(tmp_path):
    numbered = Dataset.from_dict({"text": [text for text, _ in CLEAN], "label": [1, 0, 1]})
    dataset = numbered.cast_column("label", ClassLabel(names=["negative", "positive"]))
    DatasetDict(train=dataset, test=dataset.select([2, 1])).save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    data = read_task(tmp_path / "saved", eval={"path": tmp_path / "saved", "split": "test"})
    assert (pairs(data.train), pairs(data.eval)) == (CLEAN, [CLEAN[2], CLEAN[1]])
    assert pairs(read_task(tmp_path / "a.parquet").train) == CLEAN
    assert pairs(read_task(dataset.select([2, 1])).train) == [CLEAN[2], CLEAN[1]]
