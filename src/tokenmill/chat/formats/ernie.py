"""ERNIE 4.5 Thinking. It writes calls as Hermes does, and puts tags around the answer that follows its reasoning.

...</think>
<response>
The answer.
</response>
"""

from .hermes import OPEN, Hermes


class Ernie(Hermes):
    answer = "<response>", "</response>"
    signature = (OPEN, "<response>")
