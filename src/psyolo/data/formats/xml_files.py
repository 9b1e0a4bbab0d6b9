"""Parsing of untrusted XML label files with lxml."""

import re
from pathlib import Path

from lxml import etree

from psyolo.errors import UserError
from psyolo.utils.file_io import check_file_size, decode_text

MAX_FILE_BYTES = 32_000_000
MAX_ELEMENTS = 1_000_000
REPLACEMENT_CHARACTER = "\ufffd"  # replaces bytes that cannot be decoded
_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]{0,80}encoding=["']([\w-]+)""")
# The encoding overrides the file's declaration, because `read_xml` has transcoded the text.
_PARSER = etree.XMLParser(
    encoding="utf-8", resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True
)


def read_xml(path: Path) -> etree.Element:
    """Return the root element of `path`, with all tags in lowercase and without namespaces.

    Raises a UserError for invalid XML, entity declarations, or a file that exceeds the limits.
    """
    check_file_size(path, MAX_FILE_BYTES)
    try:
        text = _decode_xml(path.read_bytes()).replace("\r\n", "\n").replace("\r", "\n")
        if "<!ENTITY" in text:
            line_number = text.count("\n", 0, text.index("<!ENTITY")) + 1
            raise UserError(f"{path}, line {line_number}: XML entities are not allowed.")
        if text.count("<") - text.count("</") > MAX_ELEMENTS:
            raise UserError(f"{path} exceeds the limit of {MAX_ELEMENTS:,} elements.")
        root = etree.fromstring(text.encode(), _PARSER)
    except (etree.XMLSyntaxError, ValueError, LookupError) as error:
        reason = str(error).partition(", line")[0].strip()
        raise UserError(f"{path}, line {getattr(error, 'lineno', 1)}: invalid XML ({reason:.200}).") from None
    for element in root.iter("*"):
        if (tag := element.tag.rpartition("}")[2].lower()) != element.tag:
            element.tag = tag
    return root


def find_text(element: etree.Element, tag_path: str) -> str:
    """Return the stripped text of the first descendant at `tag_path`, such as "size/width", or ""."""
    return element.findtext(tag_path, "").strip()


def _decode_xml(content: bytes) -> str:
    """Decode leniently: Windows tools write image paths in the local code page, often undeclared."""
    try:
        return decode_text(content)
    except UnicodeDecodeError:
        match = _DECLARED_ENCODING.match(content)
        return content.decode(match[1].decode(), "replace") if match else decode_text(content, "replace")
