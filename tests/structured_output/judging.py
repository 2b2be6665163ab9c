"""Asks a compiled constraint whether it allows a text."""

from tokenmill.structured_output import wait_for_masks

from ..engine.tiny import EOS


def judge(constraint, tokenizer):
    def allows(text):
        matcher = constraint.matcher()
        tokens = tokenizer.encode(text, add_special_tokens=False)
        for count, token in enumerate(tokens, 1):
            matcher.advance(token)
            wait_for_masks([matcher], 120)
            try:
                if matcher.take_answer():
                    return count == len(tokens)
            except ValueError:
                return False
        return bool(matcher.mask[EOS // 8] >> EOS % 8 & 1)

    return allows
