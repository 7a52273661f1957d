"""Text for the examples: the user's own file, or what ships with Python."""

import csv
import importlib
import inspect
import io
from pathlib import Path
from pydoc_data.topics import topics

import webencodings

DOCUMENTED_MODULES = ("argparse", "decimal", "logging", "tarfile", "threading")


class CorpusError(ValueError):
    """A file that cannot be used, and why."""


def python_reference() -> str:
    return "\n\n".join(dict.fromkeys(topics.values()))


def docstrings_by_module() -> list[tuple[str, str]]:
    """The first paragraphs of standard-library docstrings, each labelled with its module."""
    labels: dict[str, str] = {}
    for name in DOCUMENTED_MODULES:
        members = list(vars(importlib.import_module(name)).values())
        owners = [member for member in members if getattr(member, "__module__", None) == name]
        for item in (*owners, *(item for owner in owners if inspect.isclass(owner) for item in vars(owner).values())):
            if callable(item) and isinstance(item.__doc__, str):
                labels.setdefault(" ".join(item.__doc__.strip().split("\n\n")[0].split()), name)
    return list(labels.items())


def read_text(path: Path) -> str:
    """Reads UTF-8, or the UTF-16 that a BOM announces. Every kind of line end becomes a line feed."""
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except OSError as error:
        raise CorpusError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise CorpusError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None
    return io.StringIO(text, newline=None).read()


def read_columns(path: Path, *names: str) -> list[tuple[str, ...]]:
    """The named columns of a table whose cells are parted by commas, semicolons or tabs."""
    lines, wanted = io.StringIO(read_text(path)).readlines(), [name.strip().lower() for name in names]
    for number, line in enumerate(lines[:20]):  # A title may stand above the header.
        for delimiter in "\t;,":
            header = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter), [])]
            if set(wanted) <= set(header):
                return _rows(path, lines, number, delimiter, header, wanted)
    start = "".join(lines[:1]).strip()[:80]
    raise CorpusError(
        f"{path} has no header with the columns {', '.join(names)}. It starts with {start!r}. "
        "Name your columns with `--data.text_column` and, for the classifier, `--data.label_column`."
    )


def _rows(
    path: Path, lines: list[str], header_line: int, delimiter: str, header: list[str], wanted: list[str]
) -> list[tuple[str, ...]]:
    csv.field_size_limit(2**31 - 1)  # A cell may be a whole document.
    reader, rows = csv.reader(lines[header_line + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True), []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row] + [""] * len(header)
            values = tuple(cells[header.index(name)] for name in wanted)
            if any(cells[len(header) :]):
                raise csv.Error(f"it has more cells than the header. Quote any text that contains {delimiter!r}")
            if any(values) and not all(values):
                raise csv.Error(f"its {wanted[values.index('')]} is empty")
            if any(values) and [value.lower() for value in values] != wanted:  # Joined files repeat the header.
                rows.append(values)
    except csv.Error as error:
        raise CorpusError(f"Line {header_line + 1 + reader.line_num} of {path} cannot be used: {error}.") from None
    return rows
