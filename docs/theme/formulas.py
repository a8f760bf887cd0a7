"""A griffe extension for the site: the star of V* in a docstring starts no italics."""

import re

import griffe

CODE_OR_STAR = re.compile(r"(`[^`]*`)|(?<=\w)\*")


class KeepStars(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = CODE_OR_STAR.sub(lambda m: m[1] or r"\*", obj.docstring.value)
