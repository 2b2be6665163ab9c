"""Importing the engine leaves the garbage collector as the program had set it."""

import subprocess
import sys

import pytest

_PROGRAM = """
import contextlib, gc
from tokenmill.imports import importing
{setting}
with contextlib.suppress(ImportError), importing({module!r}):
    print(gc.isenabled())
    raise ImportError
print(gc.isenabled(), gc.get_freeze_count() > 2000)
"""


@pytest.mark.parametrize(
    ("setting", "module", "expected"),
    [
        ("", "absent", "False True False"),
        ("", "gc", "True True False"),
        ("gc.disable()", "absent", "False False False"),
        ("gc.freeze()", "absent", "True True True"),
    ],
)
def test_the_collector_pauses_only_for_a_first_import_and_only_if_it_is_as_python_set_it(setting, module, expected):
    program = _PROGRAM.format(setting=setting, module=module)
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True, text=True).stdout
    assert printed.split() == expected.split()
