"""What a worker needs of an experiment, with copies of the local files that it names."""

import io
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import ray
from ray.cloudpickle import CloudPickler

_UNSAFE_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack")  # never loaded


@dataclass(frozen=True)
class Shipment:
    """Pickled, as all that Ray carries is, between a driver and its own workers. Never stored."""

    id: str
    content: bytes
    files: dict[str, Any]
    """A reference in Ray's store to each file's bytes, by its place on the worker."""

    @classmethod
    def of(cls, content: object, paths: set[Path]) -> "Shipment":
        places = {path: f"{number}/{path.absolute().name}" for number, path in enumerate(paths)}
        files = {}
        for path, place in places.items():
            for file in path.iterdir() if path.is_dir() else [path]:
                if file.is_file() and file.suffix not in _UNSAFE_WEIGHTS:
                    name = f"{place}/{file.name}" if path.is_dir() else place
                    files[name] = ray.put(file.read_bytes())

        class Packer(CloudPickler):
            def persistent_id(self, value: object) -> str | None:
                return places.get(value) if isinstance(value, Path) else None

        buffer = io.BytesIO()
        packer: Any = Packer
        packer(buffer).dump(content)
        return cls(uuid4().hex, buffer.getvalue(), files)

    def unpack(self, folder: Path) -> Any:
        """The content, with each shipped path pointing to its copy under `folder`."""
        for name, reference in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(ray.get(reference))

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, place: str) -> Path:
                return folder / place

        return Unpacker(io.BytesIO(self.content)).load()
