"""A user's text as LaTeX source that prints it, under any engine and with no package."""

import itertools
import re
import unicodedata

_SYMBOLS = {
    **{symbol: "\\" + symbol for symbol in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    # The default font has other glyphs in these places.
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "−": "$-$",
    "∞": r"$\infty$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "≈": r"$\approx$",
}
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"  # the letters that have a command of their name
# What pdflatex sets as it stands: these characters, and a Latin letter with one of these accents.
_KNOWN = "ßæÆœŒøØłŁı¡¿§°²³µ×·£€–—‘’“”…†‡→←"
_IN_T1 = "ąĄęĘįĮųŲðÐþÞđĐŋŊ«»„"  # these need that font encoding, which every document knows
_ACCENTS = {
    "\u0300": "`",
    "\u0301": "'",
    "\u0302": "^",
    "\u0303": "~",
    "\u0304": "=",
    "\u0306": "u",
    "\u0307": ".",
    "\u0308": '"',
    "\u030a": "r",
    "\u030b": "H",
    "\u030c": "v",
    "\u0327": "c",
}
_NUMBER = re.compile(r"(\(?)-(?=\d|inf\b)")


def escape(text: str) -> str:
    """The source for one cell of a table.

    pdflatex has no glyphs for most scripts. It prints their code points, and XeLaTeX and LuaLaTeX
    the characters themselves.
    """
    line = "".join(" " if unicodedata.category(c) == "Cc" or c.isspace() else c for c in text)
    parts = []
    characters = unicodedata.normalize("NFC", line)
    for is_known, run in itertools.groupby(characters, lambda c: _source(c) is not None):
        if is_known:
            parts += [_source(character) or "" for character in run]
        else:
            foreign = "".join(run)
            points = " ".join(f"U+{ord(character):04X}" for character in foreign)
            parts.append(rf"\ifdefined\Umathcode {foreign}\else({points})\fi{{}}")
    source = re.sub("-(?=-)", "-{}", "".join(parts))  # two hyphens would join into a dash
    if negative := _NUMBER.match(source):
        return f"{negative[1]}$-${source[negative.end() :]}"
    # At the start of a row, these would be read as an option of the line break before it.
    return "{}" + source if source.lstrip().startswith(("[", "*")) else source


def _source(character: str) -> str | None:
    """None for a character that pdflatex cannot set."""
    if character in _SYMBOLS:
        return _SYMBOLS[character]
    if character in _GREEK:
        name = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
        return f"$\\{name.title() if character.isupper() else name.lower()}$"
    if character.isascii() or character in _KNOWN:
        return character
    if character in _IN_T1:
        return rf"{{\ifdefined\Umathcode\else\fontencoding{{T1}}\selectfont\fi {character}}}"
    parts = unicodedata.normalize("NFD", character)
    if len(parts) == 2 and parts[0].isascii() and parts[1] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1]]}{{{parts[0]}}}"
    return None
