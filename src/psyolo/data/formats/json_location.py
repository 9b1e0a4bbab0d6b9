"""Line numbers of JSON list entries for error messages, which the parser does not record."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from psyolo.utils.file_io import read_text

_SEPARATORS = re.compile(r"[\s,:]*")


def find_entry_line(path: Path, keys: Sequence[str], index: int) -> int:
    """Return the line number of entry `index` in the list under the first of `keys` that has a list.

    `path` must contain a valid JSON object. It is parsed again, so call this only to report an error.
    """
    text, decoder = read_text(path), json.JSONDecoder()

    def skip_separators(position: int) -> int:
        match = _SEPARATORS.match(text, position)
        return match.end() if match else position

    value_offsets, position = {}, skip_separators(text.index("{") + 1)
    while text[position] != "}":
        key, position = decoder.raw_decode(text, position)
        value_offsets[key] = skip_separators(position)
        position = skip_separators(decoder.raw_decode(text, value_offsets[key])[1])
    offsets = (value_offsets[key] for key in keys if key in value_offsets)
    position = skip_separators(next(offset for offset in offsets if text[offset] == "[") + 1)
    for _ in range(index):
        position = skip_separators(decoder.raw_decode(text, position)[1])
    return text.count("\n", 0, position) + 1
