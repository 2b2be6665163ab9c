"""Makes the errors of the `tokenizers` library our own."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def library_errors(problem: str) -> Iterator[None]:
    """Raises `ValueError` that starts with `problem`.

    The library raises a bare `Exception`, or for a panic a `BaseException` whose class cannot be imported.
    """
    try:
        yield
    except BaseException as error:
        if type(error) in (Exception, TypeError, UnicodeEncodeError) or type(error).__name__ == "PanicException":
            raise ValueError(f"{problem}: {error}") from None
        raise
