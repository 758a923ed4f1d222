"""Keep a run's folder the same on two machines."""

from dataclasses import dataclass
from pathlib import Path

from curlora.records.atomic import write_atomically


@dataclass(frozen=True)
class Changes:
    written: dict[str, bytes]
    removed: list[str]

    def apply(self, folder: Path) -> None:
        # The JSON files say that the others are there, and run.json that the stages are.
        for name in sorted(self.written, key=lambda n: (n.endswith(".json"), n == "run.json")):
            write_atomically(folder / name, self.written[name])
        for name in self.removed:
            (folder / name).unlink(missing_ok=True)


class Watcher:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: dict[str, tuple[int, int]] = {}

    def changes(self) -> Changes:
        """Since the last call; at first, every file."""
        files = (file for file in self._folder.rglob("*") if file.is_file())
        stats = {file.relative_to(self._folder).as_posix(): file.stat() for file in files}
        before, self._seen = self._seen, {n: (s.st_ino, s.st_mtime_ns) for n, s in stats.items()}
        changed = (name for name, mark in self._seen.items() if before.get(name) != mark)
        written = {name: (self._folder / name).read_bytes() for name in changed}
        return Changes(written, [name for name in before if name not in self._seen])
