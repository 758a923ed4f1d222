"""Check the classes that `curlora amend` is given, and find which classifier they belong to."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from curlora.data.cells import label_key, normalize_label
from curlora.errors import InputError, suggest
from curlora.names import format_names
from curlora.store.manifest import Manifest


@dataclass(frozen=True)
class Classes:
    """A classifier's classes, as they are before an amendment.

    Args:
        names: All of them, retired ones too.
        retired: Those that are no longer predicted.
        rows: The number of training rows of each.
    """

    names: list[str]
    retired: frozenset[str]
    rows: Counter[str]

    def find(self, name: str) -> str | None:
        """Return the class that `name` is a spelling of, or None."""
        return next((each for each in self.names if label_key(each) == label_key(name)), None)

    def require(self, name: str, option: str) -> str:
        """Return the class that `name` is a spelling of, or raise `InputError` about `option`."""
        found = self.find(name)
        if found is None:
            raise InputError(f'{option}: there is no class "{name}". {suggest(name, self.names)}')
        return found

    def split_rename(self, text: str) -> tuple[str, str]:
        """Return the two names in `OLD=NEW`, of which either may have a "=" in it."""
        splits = [(text[:at], text[at + 1 :]) for at, sign in enumerate(text) if sign == "="]
        if not splits:
            raise InputError(f"--rename {text}: write it as OLD=NEW.")
        return next((pair for pair in reversed(splits) if self.find(pair[0])), splits[0])

    def renamed(self, pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
        """Return each class's new name by its old one, spelled as the head spells its classes."""
        renamed: dict[str, str] = {}
        for given, wanted in pairs:
            option = f"--rename {given}={wanted}"
            old, new = self.require(given, option), normalize_label(wanted)
            if not new or new == old:
                raise InputError(f"{option}: needs a new name after the =.")
            if old in renamed:
                raise InputError(f'{option}: "{old}" is renamed twice. Give it one new name.')
            others = (name for name in (*self.names, *renamed.values()) if name != old)
            new = next((name for name in others if label_key(name) == label_key(new)), new)
            if new in self.retired:
                raise InputError(
                    f'{option}: "{new}" is retired. Give another name, or --retire "{old}" too.'
                )
            renamed[old] = new
        both = renamed.keys() & renamed.values()
        if both:
            name = min(both)
            raise InputError(
                f'--rename: "{name}" is both an old name and a new one, so the order would matter. '
                "Give those in separate commands."
            )
        return renamed

    def merged(self, renamed: Mapping[str, str]) -> list[str]:
        """Return those old names in `renamed` whose classes come to share a name with another."""
        sharing = Counter(renamed.get(name, name) for name in self.names)
        return [old for old, new in renamed.items() if sharing[new] > 1]

    def to_retire(self, names: Iterable[str], renamed: Mapping[str, str]) -> list[str]:
        """Return the classes that `names` are spellings of, which `renamed` must leave alone."""
        found = list(dict.fromkeys(self.require(name, f"--retire {name}") for name in names))
        for name in found:
            if name in self.retired:
                raise InputError(f"--retire {name}: is retired already.")
            if name in renamed or name in renamed.values():
                raise InputError(f"--retire {name}: is in --rename too. Give it in only one.")
        return found


def choose_head(manifest: Manifest, given: str | None) -> str:
    """Return the name of the head to amend: the one `given`, or else the folder's only one."""
    heads: Sequence[str] = list(dict.fromkeys(t.head for t in manifest.tasks if t.head and t.train))
    if not heads:
        raise InputError(
            "None of its tasks has a classification head, so it has no classes or rows to amend. "
            "Correct the files, and run the experiment again."
        )
    if given is None and len(heads) > 1:
        raise InputError(f"It has the classifiers {format_names([*heads])}. Name one with --head.")
    by_name = {task.name: task.head for task in manifest.tasks if task.head}
    by_name |= {head: head for head in heads}
    if given is not None and given not in by_name:
        raise InputError(f'--head: there is no "{given}". {suggest(given, heads)}')
    return heads[0] if given is None else by_name[given]
