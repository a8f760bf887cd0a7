"""Labels of states, actions and features, and how messages list and suggest them."""

import difflib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from cvxbirl.errors import InputError


def as_labels(labels: Iterable[Any] | None, size: int, name: str) -> tuple[str, ...]:
    """Distinct, non-empty text; the indices by default."""
    if labels is None:
        return tuple(map(str, range(size)))
    if not isinstance(labels, Iterable):
        raise InputError(f"{name} must be a list of {size} labels, not {labels!r}.")
    text = tuple(map(str, labels))
    if len(text) != size:
        raise InputError(f"{name} has {len(text)} labels, but {size} are needed.")
    if len(set(text)) != size:
        repeated = Counter(text).most_common(1)[0][0]
        raise InputError(f'{name} has the label "{repeated}" twice. Make the labels distinct.')
    if "" in text or "\0" in "".join(text):
        raise InputError(f"{name} has a label that is empty or holds a NUL. Rename it.")
    return text


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists the first few."""
    words = list(known)
    near = difflib.get_close_matches(word, words[:200_000], n=1)
    return f'Did you mean "{near[0]}"?' if near else f"Known: {listing(words, 10)}."


def listing(words: Sequence[str], most: int = 5) -> str:
    """The first few words in quotes, and how many more there are."""
    shown = ", ".join(f'"{word}"' for word in words[:most])
    return shown + (f" and {len(words) - most} more" if len(words) > most else "")


def choice(word: Any, known: Iterable[str], name: str) -> str:
    """The known word that was meant, whatever its case and its hyphens or underscores."""
    spellings = {option.replace("_", "-"): option for option in known}
    found = spellings.get(str(word).strip().lower().replace("_", "-"))
    if found is None:
        raise InputError(f'Unknown {name} "{word}". {suggestion(str(word), spellings.values())}')
    return found
