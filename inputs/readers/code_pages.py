"""Decides whether a file without a BOM is in UTF-8 or in a legacy code page.

charset-normalizer's guess is only offered to the user. On short or mostly English files it takes Windows-1252 for
cp1250 or cp949, and Polish for Windows-1252, each with a perfect score, and the run would train on mojibake.
"""

import codecs
import itertools
import re
from typing import BinaryIO

from ...errors import UserError

_CHUNK = 2**16
_JUDGED_WORDS = 2000
_MOST_ODD_SHARE = 0.05  # of the words that are not ASCII; a Western text may hold a few foreign names
# The characters of UTF-8, less those that Windows-1252 text has by chance, such as the end of „Spaß“.
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xc5\xce-\xd1\xd7-\xd9][\x80-\xbf]|[\xe0-\xf4](?![\x85\xa0])[\x80-\xbf]{2}")
_WORD = re.compile(r"[A-Za-z\x80-\x9f\xa1-\U0010ffff]+")
_ACCENTED = "À-ÖØ-öø-ÿŒœ"
# What Western European words do not have, and other code pages or damaged bytes do when read as Windows-1252.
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
    """Returns utf-8, or for a file that is not, `declared` or cp1252. Decoding as utf-8 then finds what is wrong."""
    chunks = iter(lambda: stream.read(_CHUNK), b"")
    sample = next((chunk for chunk in chunks if not chunk.isascii()), b"")
    sample += (following := next(chunks, b""))
    try:
        codecs.getincrementaldecoder("utf-8")().decode(sample, final=not following)
    except UnicodeDecodeError:
        if declared:
            return declared
    else:
        return "utf-8"

    words, odd_words, before = 0, 0, b""
    for chunk in itertools.chain([sample], chunks):  # all of it, since a UTF-8 character anywhere rules cp1252 out
        if not chunk.isascii():
            if _UTF8_CHARACTER.search(before + chunk):
                return "utf-8"
            if words < _JUDGED_WORDS:
                found = [word for word in _WORD.findall(chunk.decode("cp1252", "replace")) if not word.isascii()]
                words, odd_words = words + len(found), odd_words + sum(bool(_ODD.search(word)) for word in found)
            elif odd_words > _MOST_ODD_SHARE * words:
                break
        before = chunk[-2:]
    return "utf-8" if odd_words > _MOST_ODD_SHARE * words else "cp1252"


def explain(error: UnicodeDecodeError, encoding: str) -> str:
    """Returns the cause and the fix for bytes that cannot be decoded."""
    import charset_normalizer

    near = error.object[max(error.start - 20, 0) : error.end + 20].decode(encoding, "replace")
    guess = charset_normalizer.from_bytes(error.object[error.start :][:_CHUNK]).best()
    likely = f" (it may be {guess.encoding})" if guess and not guess.encoding.startswith("utf") else ""
    return (
        f"the text is not valid {encoding}, near {near!r}. Repair it if it is damaged. Save the file as UTF-8 if it is"
        f" in another code page{likely}, or name that in data.encoding."
    )
