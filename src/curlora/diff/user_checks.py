"""Load the checks that a user gives to `diff`, as objects or as "file.py:name"."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from curlora.config.user_code.files import load_object
from curlora.diff.check import Check
from curlora.errors import InputError


def load_checks(given: Sequence[object]) -> list[Check]:
    """Return the checks, after running any Python files that define them.

    Args:
        given: Checks, or strings of the form "file.py:name". A name may hold a list of checks.
    """
    checks = []
    for each in given:
        if isinstance(each, Check):
            checks.append(each)
        elif isinstance(each, str):
            checks += _load_from_file(each)
        else:
            raise InputError(
                f"`checks` has a {type(each).__name__}. Give each as a curlora.Check, or as "
                '"file.py:name".'
            )
    return checks


def _load_from_file(reference: str) -> list[Check]:
    """Run the file in "file.py:name", and return the check, or the checks, that `name` holds."""
    path, _, name = reference.rpartition(":")
    if not (path.endswith(".py") and name):
        raise InputError(f"--check {reference}: write it as FILE.py:NAME, such as ours.py:polite.")
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(f"--check {reference}: there is no file {file}. Check the path.")
    found = load_object(file, name)
    checks: list[Any] = list(found) if isinstance(found, list | tuple) else [found]
    if not (checks and all(isinstance(check, Check) for check in checks)):
        raise InputError(
            f"--check {reference}: is a {type(found).__name__}. It must be a "
            "curlora.Check(name, cases, score), or a list of them."
        )
    return checks
