import contextlib

import pytest

from tokenmill import ops


@pytest.fixture(params=["kernel", "reference"])
def backend(request):
    with ops.use_reference() if request.param == "reference" else contextlib.nullcontext():
        yield
