"""Record what a release promises: `python -m tests.released.record NAME`, with that release.

A release's files are never written again. A later one gets a folder of its own.
"""

import json
import sys
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.released.experiments import run_all, stored_keys, write_inputs
from tests.released.surface import surface


def record(target):
    target.mkdir()
    with TemporaryDirectory() as scratch, chdir(scratch):
        sys.path.insert(0, scratch)
        sys.dont_write_bytecode = True
        write_inputs(Path())
        run_all()
        for name, values in (("keys", stored_keys(Path("out"))), ("surface", surface())):
            lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
            (target / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        with tarfile.open(target / "folders.tar.xz", "w:xz") as archive:
            archive.add(".", filter=lambda file: None if file.name.endswith(".html") else file)


if __name__ == "__main__":
    record(Path(__file__).parent.absolute() / sys.argv[1])
