"""Inspect prints one kind of error as a message, and any other under a long traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

from inspect_ai._util.error import PrerequisiteError
from rich.text import Text

from icn_evals.errors import InputError


class Refusal(InputError, PrerequisiteError):
    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = Text(f"Error: {message}")  # Not markup: it may quote the user's text.


@contextmanager
def plain_refusals() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise Refusal(str(error)) from None
