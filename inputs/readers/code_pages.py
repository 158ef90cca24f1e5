"""Decides whether a file without a BOM is in UTF-8 or in a legacy code page.

charset-normalizer's guess is only offered to the user. On short or mostly English files it takes Windows-1252 for
cp1250 or cp949, and Polish for Windows-1252, each with a perfect score, and the run would train on mojibake.
"""

import codecs
import itertools
import re
from collections.abc import Iterable
from typing import BinaryIO

from ...errors import UserError

_CHUNK_BYTES = 2**16
_JUDGED_WORDS = 2000  # the words that are not ASCII, by which a file is judged
_MAX_ODD_SHARE = 0.05  # of those words; a Western text may hold a few foreign names
# The characters of UTF-8, less those that Windows-1252 text has by chance, such as the end of „Spaß“.
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xc5\xce-\xd1\xd7-\xd9][\x80-\xbf]|[\xe0-\xf4](?![\x85\xa0])[\x80-\xbf]{2}")
_WORD = re.compile(r"[A-Za-z\x80-\x9f\xa1-\U0010ffff]+")
_ACCENTED = "À-ÖØ-öø-ÿŒœ"
# A word is odd if it has one of these. Western European words do not, but text in other code pages and damaged bytes
# do when they are read as Windows-1252.
_ODD = re.compile(
    rf"""
    [ðþýÿÐÞÝŸšžŠŽƒ¤¦¨¬¯¸ˆ˜‚\ufffd]
    | [A-Za-z{_ACCENTED}] [^A-Za-z{_ACCENTED}’´·–—…×\xad] [A-Za-z{_ACCENTED}]  # a symbol inside a word
    | [{_ACCENTED}]{{3}}(?<!ääö)(?<!ééé) | ^[{_ACCENTED}]{{2}}$ | [¡-¿]{{3}}   # another script
    | [a-z][À-ÖØ-Þ] | [ÂÃ](?![A-Za-z]) | â€                                    # a part of a UTF-8 character
    | õ(?!e) | ì[a-z] | [øæ].{{,9}}[áíì] | [áíì].{{,9}}[øæ]                    # Hungarian and Czech in cp1250
    | [a-z]ñ$                                                                  # and Polish
    """,
    re.VERBOSE,
)


def check_code_page(name: str) -> None:
    """Refuses a value of data.encoding that is not a code page in which ASCII stands for itself."""
    try:
        is_known = b"a,\r\n".decode(name) == "a,\r\n"
    except (LookupError, ValueError):
        is_known = False
    if not is_known:
        raise UserError(
            f"data.encoding is {name!r}; it must be a code page such as cp1251, gbk or cp932. UTF-8 and UTF-16 are"
            " recognised without it."
        )


def find_code_page(stream: BinaryIO, declared: str = "") -> str:
    """Returns the encoding to read a file in: "utf-8", or for a file that is not, `declared` or else "cp1252".

    A file that fits none of these also gets "utf-8", so that decoding it fails at the byte that is wrong.
    """
    chunks = iter(lambda: stream.read(_CHUNK_BYTES), b"")
    first_non_ascii = next((chunk for chunk in chunks if not chunk.isascii()), b"")
    following = next(chunks, b"")
    sample = first_non_ascii + following
    try:
        codecs.getincrementaldecoder("utf-8")().decode(sample, final=not following)
    except UnicodeDecodeError:
        return declared or ("cp1252" if _is_western(itertools.chain([sample], chunks)) else "utf-8")
    return "utf-8"


def _is_western(chunks: Iterable[bytes]) -> bool:
    """Returns whether a file reads as Western European text in Windows-1252, with no UTF-8 character anywhere."""
    words = odd_words = 0
    overlap = b""  # a UTF-8 character may span two chunks
    for chunk in chunks:
        if not chunk.isascii():
            if _UTF8_CHARACTER.search(overlap + chunk):
                return False
            if words < _JUDGED_WORDS:
                non_ascii = [word for word in _WORD.findall(chunk.decode("cp1252", "replace")) if not word.isascii()]
                words += len(non_ascii)
                odd_words += sum(bool(_ODD.search(word)) for word in non_ascii)
            elif odd_words > _MAX_ODD_SHARE * words:
                return False
        overlap = chunk[-2:]
    return odd_words <= _MAX_ODD_SHARE * words


def explain_decode_error(error: UnicodeDecodeError, encoding: str) -> str:
    """Returns the cause and the fix for bytes that cannot be decoded."""
    import charset_normalizer

    near = error.object[max(error.start - 20, 0) : error.end + 20].decode(encoding, "replace")
    guess = charset_normalizer.from_bytes(error.object[error.start :][:_CHUNK_BYTES]).best()
    likely = f" (it may be {guess.encoding})" if guess and not guess.encoding.startswith("utf") else ""
    return (
        f"the text is not valid {encoding}, near {near!r}. Repair it if it is damaged. Save the file as UTF-8 if it is"
        f" in another code page{likely}, or name that in data.encoding."
    )
