"""Parts a model's thinking from its answer, the same way wherever tokens happen to be cut."""

from typing import Literal

THINK_START, THINK_END = "<think>", "</think>"


def undecided_suffix(text: str, tag: str) -> int:
    """Where the tail begins that may yet turn out to be white space and then `tag`."""
    starts = range(max(0, len(text) - len(tag) + 1), len(text))
    partial = next((at for at in starts if tag.startswith(text[at:])), len(text))
    return len(text[:partial].rstrip())


class ReasoningSplitter:
    """A thought comes first or not at all. White space around it is dropped."""

    def __init__(self, thinking: Literal["no", "maybe", "yes"]) -> None:
        self._thinking, self._held, self._trimming = thinking, "", thinking == "yes"

    def add(self, text: str, last: bool) -> tuple[str, str]:
        """The new reasoning, and the new answer."""
        text, self._held, thought = self._held + text, "", ""
        if self._thinking == "maybe":
            start = text.lstrip()
            if start.startswith(THINK_START):
                self._thinking, self._trimming, text = "yes", True, start.removeprefix(THINK_START)
            elif THINK_START.startswith(start) and not last:
                self._held = text
                return "", ""
            else:
                self._thinking = "no"
        if self._thinking == "yes":
            thought, ended, text = self._trim(text).partition(THINK_END)
            if not ended:
                safe = len(thought) if last else undecided_suffix(thought, THINK_END)
                self._held = thought[safe:]
                return thought[:safe], ""
            self._thinking, self._trimming = "no", True
        return thought.rstrip(), self._trim(text)

    def _trim(self, text: str) -> str:
        if self._trimming:
            text = text.lstrip()
            self._trimming = not text
        return text
