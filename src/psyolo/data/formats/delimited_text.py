"""Parsers for list files, and for label files with one row of numbers per box in any common locale."""

import re
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from psyolo.errors import UserError
from psyolo.utils.file_io import read_text

MAX_FILE_BYTES = 32_000_000
MAX_ROW_LENGTH = 1_000_000
MAX_LIST_BYTES = 500_000_000
MAX_LIST_LINES = 5_000_000
AMBIGUOUS_COMMA = re.compile(r"(?<![\d,.])[1-9]\d{0,2},\d{3}(?![\d,])")  # 1,024 is either 1024 or 1.024
_AMBIGUOUS_POINT = re.compile(r"(?<![\d,.])[1-9]\d?\.\d{3}(?![\d.])")  # 1.200 is either 1200 or 1.2
_ROW_CHUNK_SIZE = 20_000
_DELIMITERS_TO_SPACES = str.maketrans(',;"', "   ")
_ROW = re.compile(r"\S.*")
_NONEMPTY_ROW = re.compile(r'[^\s,;"].*')
_OVERLONG_ROW = re.compile(f"^.{{{MAX_ROW_LENGTH + 1}}}", re.M)
_COMMENT = re.compile(r"#(?!N/[AD]\b|NV\b|[A-Z/0]+[!?]).*")  # excludes spreadsheet errors: #N/A, #REF!
# No-break space, and the byte order marks and end-of-file characters that concatenated files contain.
_INVISIBLE_CHARACTERS = ("\xa0", "\ufeff", "\x1a")
_QUOTED_DECIMAL = re.compile(r'"-?\d+,\d+(?:[eE][-+]?\d+)?"')
_HEADER_ROW = re.compile(r"\A\s*+(?=[^\d\n]{0,200}$).*(\bw\b|width).*(\bh\b|height).*", re.I | re.M)
_ROW_WITH_OTHER_DELIMITER = re.compile(r'^.*?\d"?[ ;\t]++"?-?\d.*', re.M)  # space, semicolon or tab
# A class name or remark after the numbers. Words for a missing number are not remarks.
_TRAILING_TEXT = re.compile(
    r"^((?:[-+.\d]\S*+ ++){5,}+)(?:(?!(?:nan|inf|n/?a|null|none)\b)[^\W\d]\S*+ *+)++$", re.I
)
_COMMA_IN_NUMBER = re.compile(r"\d,\d")

# Maps parsed rows [N, any] to a format's columns [N, column_count], or raises ValueError with the reason.
RowConverter = Callable[[np.ndarray], np.ndarray]


def read_label_files(
    paths: Sequence[Path | None],
    convert_rows: RowConverter,
    column_count: int,
    max_rows: int,
    *,
    is_pixels: bool = False,
) -> tuple[np.ndarray, list[int]]:
    """Return the rows [N, column_count] of all `paths`, concatenated, and the row count of each.

    A path of None has no rows. Rows that are not finite numbers reach `convert_rows` with zero columns.
    An invalid row, or more than `max_rows` in a file, raises a UserError with its location.
    With `is_pixels`, values can exceed 1,000, so a possible thousands separator is rejected too.
    """
    tables, row_counts, pending_rows, pending_paths = [np.zeros((0, column_count))], [], [], []
    for file_count, path in enumerate(paths, 1):
        rows = _ROW.findall(_read_normalized_text(path, max_rows, is_pixels)) if path else []
        row_counts.append(len(rows))
        pending_rows += rows
        pending_paths += [path] * len(rows) if path else []
        # One NumPy call per chunk is much faster than one per file.
        if pending_rows and (len(pending_rows) >= _ROW_CHUNK_SIZE or file_count == len(paths)):
            try:
                tables.append(_parse_rows(pending_rows, convert_rows, column_count))
            except ValueError:
                raise _locate_invalid_row(pending_rows, pending_paths, convert_rows, column_count) from None
            pending_rows, pending_paths = [], []
    return np.concatenate(tables), row_counts


def read_fields(path: Path, max_rows: int, *, is_pixels: bool = True) -> list[tuple[int, list[str]]]:
    """Return (line number, fields) for each nonempty row of a label file, which can contain text."""
    lines = _read_normalized_text(path, max_rows, is_pixels).split("\n")
    return [(line_number, fields) for line_number, line in enumerate(lines, 1) if (fields := line.split())]


def read_list_file(path: Path) -> list[tuple[int, str]]:
    """Return (line number, entry) for a file with one name or path per line, with forward slashes."""
    text = read_text(path, MAX_LIST_BYTES)
    if text.count("\n") > MAX_LIST_LINES:
        raise UserError(f"{path} exceeds the limit of {MAX_LIST_LINES:,} lines.")
    lines = (line.strip().rstrip(",;").strip('"').replace("\\", "/") for line in text.split("\n"))
    return [entry for entry in enumerate(lines, 1) if entry[1] and not entry[1].startswith("# ")]


def format_ambiguous_separator(number: str) -> str:
    """Return the error message for a `number` such as 1,024 or 1.200."""
    name = "comma" if "," in number else "point"
    return (
        f"the {name} in {number} is either a thousands or a decimal separator. Write the number without it."
    )


def _read_normalized_text(path: Path, max_rows: int, is_pixels: bool) -> str:
    text = read_text(path, MAX_FILE_BYTES)
    # Check the limits first: normalizing millions of rows or numbers would allocate gigabytes.
    if len(text) > max_rows and next(islice(_NONEMPTY_ROW.finditer(text), max_rows, None), None):
        raise UserError(f"{path} exceeds the limit of {max_rows:,} boxes per image.")
    if len(text) > MAX_ROW_LENGTH and (row := _OVERLONG_ROW.search(text)):
        raise UserError(f"{_locate_match(path, row)}: the row exceeds {MAX_ROW_LENGTH:,} characters.")
    if is_pixels and "." in text and any(delimiter in text for delimiter in ";\t"):
        # Locales with a decimal comma group thousands this way. One other decimal point rules that out.
        number = _AMBIGUOUS_POINT.search(text)
        if number and not re.search(r"\d\.\d", _AMBIGUOUS_POINT.sub("", text)):
            raise UserError(f"{_locate_match(path, number)}: {format_ambiguous_separator(number[0])}")
    return _normalize_delimiters(text, path)


def _normalize_delimiters(text: str, path: Path) -> str:
    """Return `text` as space-separated numbers with decimal points. Line numbers are preserved."""
    text = _COMMENT.sub("", text)
    if text.startswith(("sep=", '"sep=')):  # Excel's delimiter declaration
        text = _ROW.sub("", text, count=1)
    for character in _INVISIBLE_CHARACTERS:
        text = text.replace(character, " ")
    if '"' in text and ";" not in text and "\t" not in text:
        _reject_ambiguous_commas(_QUOTED_DECIMAL, text, path)
        text = _QUOTED_DECIMAL.sub(_replace_decimal_comma, text)
    if "," in text and any(delimiter in text for delimiter in " ;\t"):
        # In a row with another delimiter, a comma is a decimal separator. One unambiguous case confirms it.
        if not _COMMA_IN_NUMBER.search(AMBIGUOUS_COMMA.sub("", text)):
            _reject_ambiguous_commas(_ROW_WITH_OTHER_DELIMITER, text, path)
        text = _ROW_WITH_OTHER_DELIMITER.sub(
            lambda row: _COMMA_IN_NUMBER.sub(_replace_decimal_comma, row[0]), text
        )
    text = text.translate(_DELIMITERS_TO_SPACES)
    header = _HEADER_ROW.match(text)
    return "\n" * header[0].count("\n") + text[header.end() :] if header else text


def _reject_ambiguous_commas(scope: re.Pattern[str], text: str, path: Path) -> None:
    for match in scope.finditer(text):
        if number := AMBIGUOUS_COMMA.search(match[0]):
            raise UserError(f"{_locate_match(path, match)}: {format_ambiguous_separator(number[0])}")


def _replace_decimal_comma(number: re.Match[str]) -> str:
    return number[0].replace(",", ".")


def _locate_match(path: Path, match: re.Match[str]) -> str:
    line_number = match.string.count("\n", 0, match.start()) + 1
    return f"{path}, line {line_number}"


def _parse_rows(rows: list[str], convert_rows: RowConverter, column_count: int) -> np.ndarray:
    if (table := _parse_table(rows)).size:
        return convert_rows(table)
    rows = [_TRAILING_TEXT.sub(r"\1", " ".join(row.split())) for row in rows]
    # Polygon rows differ in length, so parse each length separately.
    lengths, table = np.array([len(row.split()) for row in rows]), np.empty((len(rows), column_count))
    for length in np.unique(lengths):
        indices = np.flatnonzero(lengths == length)
        table[indices] = convert_rows(_parse_table([rows[index] for index in indices]))
    return table


def _parse_table(rows: list[str]) -> np.ndarray:
    """Return the table [N, columns], or [N, 0] unless `rows` form a rectangle of finite numbers."""
    try:
        table = np.loadtxt(rows, ndmin=2, comments=None)
    except ValueError:
        return np.zeros((len(rows), 0))
    return table if len(table) == len(rows) and np.isfinite(table).all() else np.zeros((len(rows), 0))


def _locate_invalid_row(
    rows: list[str], row_paths: list[Path], convert_rows: RowConverter, column_count: int
) -> UserError:
    """Return the error of the first invalid row, found by bisection: a call per row would take seconds."""
    start, stop, reason = 0, len(rows), ""
    while start < stop:
        middle = (start + stop + 1) // 2
        try:
            _parse_rows(rows[start:middle], convert_rows, column_count)
            start = middle
        except ValueError as error:
            stop, reason = middle if middle > start + 1 else start, str(error)
    path = row_paths[start]
    matches = _ROW.finditer(_normalize_delimiters(read_text(path), path))
    row = next(islice(matches, start - row_paths.index(path), None))
    return UserError(f"{_locate_match(path, row)}: {reason}.")
