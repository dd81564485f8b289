"""Turn a file's bytes into text, or say which line cannot be read."""

from __future__ import annotations

import codecs
import re
import sys
from pathlib import Path

import charset_normalizer

from leanstep.cli.errors import CommandError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "a gzip archive",
    b"PAR1": "a Parquet file",
}
# Other scripts make long runs of high bytes, and Central European letters read as symbols (³, ¿, ¾) inside words.
_NOT_WESTERN = re.compile(rb"[\x80-\x9f\xa1-\xff]{4}|[a-z][\xa3\xa5\xb1\xb3\xb6\xb9\xbc\xbe\xbf][a-z\xe0-\xff]")


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, with `\\n` for every kind of line end and without byte-order marks."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    for signature, kind in _NOT_TEXT.items():
        if raw.startswith(signature):
            raise CommandError(f"{path} is {kind}. Save it as CSV, TSV or JSON Lines")

    declared = encoding or _unicode_encoding(raw)
    try:
        text = raw.decode(declared or "utf-8")
    except LookupError:
        raise CommandError(f"--encoding {encoding} is not an encoding; try utf-8, cp1252 or shift_jis") from None
    except UnicodeDecodeError as error:
        line = _unify_line_ends(raw[: error.start].decode(error.encoding, "replace")).count("\n") + 1
        problem = f"{path}, line {line}: byte 0x{raw[error.start]:02X} is not valid {declared or 'UTF-8'}"
        if declared:
            raise CommandError(f"{problem}. Mend that line, or give the right --encoding") from None
        text = _decode_legacy(raw, problem)
    # Files that were joined end to end carry a mark at each seam.
    return _unify_line_ends(text).replace("\ufeff", "")


def _unify_line_ends(text: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", text)


def _unicode_encoding(raw: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if raw.startswith(mark):
            return encoding
    # A file starts with a name or a brace, so UTF-16 without a mark shows as a zero in every other byte.
    start = raw[:8]
    if len(start) == 8 and any(start[0::2]) != any(start[1::2]):
        return "utf-16-le" if start[0] else "utf-16-be"
    return None


def _decode_legacy(raw: bytes, problem: str) -> str:
    """Accept Windows-1252, which Excel writes, if nothing fits better. Telling the others apart would be a guess."""
    lines = [line for line in raw.splitlines() if not line.isascii()]
    if sum(map(_is_utf8, lines)) * 2 >= len(lines):
        raise CommandError(f"{problem}, though other lines are. Mend that line, or give --encoding")
    matches = charset_normalizer.from_bytes(b"\n".join(lines[:2000]))
    best = matches.best()
    western = next((match for match in matches if "cp1252" in match.could_be_from_charset), None)
    if best and western and western.chaos <= best.chaos and not _NOT_WESTERN.search(raw):
        try:
            text = raw.decode("cp1252")
        except UnicodeDecodeError:
            pass
        else:
            sample = re.findall(r"\S*[^\x00-\x7f]\S*", str(western))[:3]
            print(f"{problem}, so reading Windows-1252. If {sample} looks wrong, give --encoding.", file=sys.stderr)
            return text
    guess = f" (it may be {best.encoding})" if best else ""
    raise CommandError(f"{problem}. Save the file as UTF-8, or name its encoding with --encoding{guess}")


def _is_utf8(line: bytes) -> bool:
    return line.decode("utf-8", "ignore").encode() == line
