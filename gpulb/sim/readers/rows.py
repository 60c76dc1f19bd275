"""Splits a trace's text into records, whether it is JSON or a table."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import orjson

# Column names, as `_plain` spells them: Mooncake's, Azure's, the access log's and BurstGPT's.
_FIELDS = {
    "time": ("timestamp", "time"),
    "prompt": ("inputlength", "contexttokens", "prompttokens", "requesttokens", "inputtokens"),
    "output": ("outputlength", "generatedtokens", "outputtokens", "responsetokens"),
}
_FIELD_OF = {name: field for field, names in _FIELDS.items() for name in names}
_LINES_BEFORE_HEADER = 20
_NO_RECORDS = (
    "holds no requests; expected Mooncake JSON lines (timestamp, input_length, output_length), "
    "Azure CSV (TIMESTAMP, ContextTokens, GeneratedTokens) or a gpulb access log"
)


class TraceError(Exception):
    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


class Row(NamedTuple):
    line: int
    values: dict[str, object]  # By plain name, and the three that all formats have by field.
    from_json: bool


def split_rows(text: str) -> Iterator[Row]:
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a\0")
    rows = _table_rows(text) or _json_rows(text)
    first = next(rows, None)
    if first is None:
        raise TraceError(_NO_RECORDS)
    yield first
    yield from rows


def _plain(name: str) -> str:
    plain = re.sub(r"[^a-z0-9]", "", name.lower())
    return _FIELD_OF.get(plain, plain)


def _table_rows(text: str) -> Iterator[Row] | None:
    lines = text.split("\n", _LINES_BEFORE_HEADER)[:_LINES_BEFORE_HEADER]
    for number, line in enumerate(lines):
        for delimiter in ",;\t|":
            header = [_plain(cell) for cell in line[:4096].split(delimiter)]
            if "{" not in line and _FIELDS.keys() <= set(header):
                return _rows_under(header, text.split("\n", number + 1)[-1], number + 1, delimiter)
    return None


def _rows_under(header: list[str], body: str, above: int, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    try:
        for raw in reader:
            cells, line = [cell.strip() for cell in raw], above + reader.line_num
            values: dict[str, object] = dict(zip(header, cells, strict=False))
            if _is_decoration(cells):
                continue
            if any(cells[len(header) :]):
                raise TraceError(f"has {len(cells)} columns, but the header {len(header)}", line)
            yield Row(line, values, from_json=False)
    except csv.Error as error:
        raise TraceError(f"is not valid CSV: {error}", above + reader.line_num) from None


def _is_decoration(cells: list[str]) -> bool:
    """A blank row, the header again, a row of units or totals, or a comment."""
    has_number = any(re.search(r"\d", cell) for cell in cells)
    return not has_number or cells[0].lower().startswith(("#", "total", "sum"))


def _json_rows(text: str) -> Iterator[Row]:
    """Objects one to a line, indented or in an array. Other log lines may stand between them."""
    names: dict[str, str] = {}
    position, line, counted = 0, 1, 0
    while (start := text.find("{", position)) >= 0:
        line, counted = line + text.count("\n", counted, start), start
        record, position = _object_at(text, start, line)
        values = {names.get(k) or names.setdefault(k, _plain(k)): v for k, v in record.items()}
        if "time" in values and ("prompt" in values or "output" in values):
            yield Row(line, values, from_json=True)
        elif "prompt" in values:
            raise TraceError("has no timestamp", line)


def _object_at(text: str, start: int, line: int) -> tuple[dict[str, object], int]:
    end = text.find("\n", start)
    end = len(text) if end < 0 else end
    try:
        if end - start < 1 << 16:  # Or a one-line array would be copied once for each record.
            return orjson.loads(text[start:end]), end
    except orjson.JSONDecodeError:
        pass
    try:
        record, end = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        # A log that is still being written ends in half a line.
        broken = text[start:end].rstrip()
        if '"input_length"' in broken and (broken.endswith("}") or text[end:].strip()):
            raise TraceError("is not valid JSON", line) from None
        return {}, end
    return record, end
