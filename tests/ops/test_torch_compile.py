import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tokenmill import ops

from ..tiers import mostly_exhaustive
from .cases import CASES, F32, Draw
from .test_against_reference import assert_agree

# Packing is done once, ahead of the compiled code, and looks at the values that it made.
_EXTRA = {"fused_moe-range", "mul_mat_id-q8_0-shared", "project-three", "feed_forward-gated", "attention-padded"}
_EXTRA |= {"linear-q8_0-quantized-input", "linear-fp8-blocks", "rope_write_kv-norm-last", "get_rows-q8_0"}
_CASES = [c for c in CASES if (c.core and not c.operator.startswith("pack_")) or str(c) in _EXTRA]
_CASES = [c for c in _CASES if c.operator != "paged_attention" or c.label == "in-place-window"]
_CASES += [c for c in CASES if str(c) == "paged_attention-mixed"]
_USUAL = {case.operator: str(case) for case in reversed(_CASES)}.values()  # one for each operator


@pytest.mark.parametrize("case", mostly_exhaustive(_CASES, *_USUAL), ids=str)
def test_operator_compiles_into_one_graph(case):
    operator = getattr(ops, case.operator)
    torch.compiler.reset()
    compiled = torch.compile(lambda call: operator(**call), fullgraph=True, backend="aot_eager")
    for seed in (3, 4):  # new sizes make it compile again, for symbolic ones
        traced, eager = Draw(seed), Draw(seed)
        assert_agree(compiled(case.build(traced, F32)), operator(**case.build(eager, F32)))
        assert_agree(traced.guarded, eager.guarded)


def test_operators_chain_in_one_graph():
    weight = ops.pack_weight(torch.randn(40, 64), "q8_0")

    def step(x):
        logits = ops.linear(ops.rms_norm(x * 2, quantize=weight.group), weight)
        return logits, ops.sample(logits, temperature=0.8, top_k=5, seeds=3)

    x = torch.randn(3, 64)
    torch.testing.assert_close(torch.compile(step, fullgraph=True, backend="aot_eager")(x), step(x), rtol=0, atol=0)


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "tokenmill":
            self.seen.append((func, args))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("case", {c.operator: c for c in CASES if c.core}.values(), ids=str)
def test_registered_operator_passes_opcheck(case, monkeypatch):
    call = case.build(Draw(4), F32)
    with monkeypatch.context() as patch, _Calls() as calls:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)  # go through the dispatcher
        getattr(ops, case.operator)(**call)
    registered, arguments = calls.seen[0]
    # opcheck takes NaN for a change, and cannot tell the aliases of one tensor apart.
    arguments = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.nan_to_num() if x.dtype == F32 else x.clone(), arguments
    )
    # It has no comparison for FP8.
    arguments = [x.view(torch.int8) if getattr(x, "dtype", 0) == torch.float8_e4m3fn else x for x in arguments]
    assert set(torch.library.opcheck(registered, tuple(arguments)).values()) == {"SUCCESS"}
