"""A config file's bytes as text, and advice on the characters that editors slip into it."""

from __future__ import annotations

import codecs
import os
import re

from ipu_kit.errors import ConfigError, Problem

MAX_BYTES = 256 * 1024

# UTF-32 first, since its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LOOKALIKES = (
    ("[\u00a0\u2000-\u200a\u202f\u3000]", "a non-breaking or wide space", "Type an ordinary space instead."),
    ("[\u200b\u2060\ufeff]", "an invisible character (a zero-width space or byte-order mark)", "Delete it."),
    ("(?<!\\w)[\u2018\u2019\u201c-\u201e]", "a curly (smart) quote", "Type a straight quote instead."),
    ("[\u2013\u2212](?=\\d)", "a typographic dash or minus", "Type a plain '-' instead."),
)


def file_error(source: str, message: str, fix: str = "") -> ConfigError:
    problem = Problem("config", message, fix, source=source)
    return ConfigError(str(problem), [problem])


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a config file in UTF-8, UTF-16 or UTF-32, with line feeds for line ends."""
    if not isinstance(path, (str, os.PathLike)):
        raise file_error("", f"Expected the path of a file, got a {type(path).__name__}.")
    name = os.fspath(path)
    try:
        with open(name, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise file_error("", f"Cannot read {name}: {getattr(error, 'strerror', error)}.") from None
    if len(raw) > MAX_BYTES:
        raise file_error(name, f"the file is too large: a config may have {MAX_BYTES // 1024} KiB.")
    encoding = _encoding(raw)
    try:
        return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise file_error(
            f"{name}:{line}", "the encoding is not UTF-8 or UTF-16.", "Save it as UTF-8."
        ) from None


def _encoding(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    if b"\0" in raw[:2]:
        return "utf-16-be" if raw[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def lookalike_advice(text: str) -> tuple[str, str] | None:
    """(message, fix) if `text` holds a character that only looks like YAML's syntax."""
    if not text.isascii():
        for pattern, what, fix in _LOOKALIKES:
            if re.search(pattern, text):
                return f"this line has {what}.", fix
    return None


def syntax_advice(line: str) -> tuple[str, str] | None:
    """(message, fix) for the usual reasons why a line does not parse."""
    code = re.split(r"(?:^|\s)#", line)[0]
    if "\t" in code or line.lstrip(" ").startswith("\t") or "\t#" in line:
        return "this line has a tab, which YAML does not allow here.", "Use spaces."
    pattern = re.search(r"(?:^\s*|[{,]\s*)(\*[\w-]*[*./][^\s:]*|\*)\s*:", code)
    if pattern:
        return "YAML reads a leading * as an alias.", f'Put the pattern in quotes: "{pattern[1]}".'
    if code.startswith(("<<<<<<<", "=======", ">>>>>>>")):
        return "this line is a merge-conflict marker.", "Finish the merge."
    if code.startswith("```"):
        return "this line is a Markdown code fence.", "Delete it."
    return lookalike_advice(code)
