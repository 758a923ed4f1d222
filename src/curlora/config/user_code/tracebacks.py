"""Show users the part of a traceback that lies in their own code."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from curlora.errors import InputError

_PACKAGE = Path(__file__).parents[2]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def is_users_file(file: str | Path) -> bool:
    """Return whether a file of code belongs to neither Python, curlora nor an installed library."""
    path = Path(file)
    is_installed = {"site-packages", "dist-packages"}.intersection(path.parts)
    is_written = path.suffix == ".py" or path.name.startswith(("<ipython", "<stdin"))
    is_known = path.is_relative_to(_PACKAGE) or path.is_relative_to(_STANDARD_LIBRARY)
    return is_written and not (is_installed or is_known)


def users_frames(error: BaseException) -> traceback.StackSummary:
    """Return the frames of an error's traceback that are in users' code, the innermost last."""
    frames = traceback.extract_tb(error.__traceback__)
    return traceback.StackSummary.from_list([f for f in frames if is_users_file(f.filename)])


def users_traceback(error: BaseException) -> str:
    """Format an error as Python would, but with only the frames in users' code."""
    lines = [*users_frames(error).format(), *traceback.format_exception_only(error)]
    return "Traceback (most recent call last):\n" + "".join(lines).rstrip()


def error_place(error: BaseException) -> str:
    """Return the last place in users' code that an error came through, as "ours.py, line 3"."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{Path(error.filename).name}, line {error.lineno}"
    frames = users_frames(error)
    return f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""


@contextmanager
def showing_users_errors() -> Iterator[None]:
    """Turn an error that came through users' code into an `InputError` with their traceback."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        place = error_place(error)
        if not place:
            raise
        message = str(error).strip().partition("\n")[0]
        summary = f"{place}: {type(error).__name__}: {message}"
        raise InputError(f"{summary}\n{users_traceback(error)}") from None
