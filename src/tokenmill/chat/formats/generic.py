"""For a template that shows no known syntax. Calls are read in the two commonest forms, Hermes's and Llama 3's."""

from ..call_rules import CallRules
from .base import BARE
from .hermes import CLOSE, OPEN, Hermes, tagged
from .llama3 import PYTHON_TAG


class Generic(Hermes):
    signature = ()
    call_markers = (OPEN, CLOSE, PYTHON_TAG)
    openers = (OPEN, PYTHON_TAG)
    bare_openers = ("{",)
    writes_bare = True

    def call_rules(self, rules: CallRules) -> dict[str, str]:
        """A required call is bare JSON, which any model can write."""
        call = rules.json_call("arguments", "parameters")
        bare = rules.several(call, '"; "')
        return {BARE: bare, OPEN: tagged(rules, call), PYTHON_TAG: bare}
