import pytest

from curlora.config import load_experiment
from curlora.errors import InputError

TEXT = "note: café\nmodel: m\ntasks:\n  - name: mrpc\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_file_from_windows_or_a_web_page(tmp_path, encoding):
    path = tmp_path / "a.yaml"
    path.write_bytes(TEXT.replace("\n", "\r\n").replace(" ", "\xa0").encode(encoding))
    experiment = load_experiment(path)
    assert (experiment.file.note, experiment.tasks[0].name) == ("café", "mrpc")


def aliases(template, levels):
    lines = (f"a{n + 1}: &a{n + 1} {template.replace('*', f'*a{n}')}" for n in range(levels))
    return "a0: &a0 {x: y}\n" + "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 1_000_001, "above 1,000,000 bytes"),
        ("a: " + "[" * 100_000, "nested more than 40 deep"),
        ("a: &a [*a]", "nested more than 40 deep"),
        (aliases("[*]", 50), "nested more than 40 deep"),
        (aliases("[*, *, *, *, *, *, *, *, *]", 12), "aliases expand to more than"),
        (aliases("{<<: [*, *, *, *, *, *, *, *]}", 12), "aliases expand to more than"),
        ("training:\n\tepochs: 1", "line 2.*not tabs"),
        ('model: "C:\\models\\x"', "single quotes"),
        ("seeds: !!int x", "not valid YAML"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=lambda it: it[:20],
)
def test_a_file_that_cannot_be_taken(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_experiment(tmp_path / "a.yaml")


def test_aliases_work_within_the_limits(tmp_path):
    tasks = "[{name: mrpc, training: &t {epochs: 7}}, {name: rte, training: {<<: *t}}]"
    (tmp_path / "a.yaml").write_text(f"model: m\ntasks: {tasks}")
    assert load_experiment(tmp_path / "a.yaml").tasks[1].training.epochs == 7


def test_a_mapping_that_holds_itself():
    values = {"model": "m"}
    values["tasks"] = [values]
    with pytest.raises(InputError, match="nested"):
        load_experiment(values)
