"""The largest inputs that are read. Below these, time and memory grow linearly."""

from curlora.errors import InputError

MAX_FILE_BYTES = 2_000_000_000
"""After decompression."""
MAX_CELL_CHARACTERS = 10_000_000
MAX_ROWS = 20_000_000
MAX_COLUMNS = 2_000
MAX_SHEET_CELLS = 50_000_000
MAX_CLASSES = 10_000


def refuse_large_file(origin: object, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{origin}: holds more than {MAX_FILE_BYTES:,} bytes of data, which is the limit. "
            "Give a sample of it."
        )


def refuse_large_table(origin: object, rows: int = 0, columns: int = 0, lines: int = 0) -> None:
    for count, limit, unit in (
        (rows, MAX_ROWS, "rows"),
        (lines, MAX_ROWS, "lines"),
        (columns, MAX_COLUMNS, "columns"),
    ):
        if count > limit:
            raise InputError(
                f"{origin}: has more than {limit:,} {unit}, which is the limit. Keep only the "
                f"{unit} that are needed."
            )


def cell_too_long(where: str) -> InputError:
    return InputError(
        f"{where}: has more than {MAX_CELL_CHARACTERS:,} characters, which is the limit. Shorten "
        "it, or close the quote that makes it run on."
    )
