"""Autograd and tracers cannot see into a kernel. They must get the right result or an error, and never overlook one."""

import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import tokenmill.compat.torch_mlu_ops as tmo
from tokenmill import ops
from tokenmill.ops._schema import tensors_in

from ..tiers import mostly_exhaustive
from .cases import CASES, F32, Draw
from .gradients import NO_GRADIENT, assert_barred, base_of, changed_by, with_history
from .test_against_reference import assert_agree
from .test_repeated_calls import REPEATS

STALE = "modified by an inplace operation"


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_call_bumps_the_versions_of_what_it_writes_and_no_others(case):
    operator = getattr(ops, case.operator)
    for _ in range(REPEATS + 1):
        arguments = case.build(Draw(4), F32)
        tensors = tensors_in([*arguments.values()])
        versions = [x._version for x in tensors]
        _, changed = changed_by(lambda: operator(**arguments), tensors)  # noqa: B023
        bumped = {id(base_of(x)) for x, version in zip(tensors, versions, strict=True) if x._version > version}
        if case.operator not in ("propose_ngrams", "limit_thinking", "hadamard"):  # these may write what was there
            assert bumped == {id(base_of(x)) for x in changed}


@pytest.mark.parametrize("case", [case for case in CASES if not case.operator.startswith("pack_")], ids=str)
def test_forward_works_with_gradients_on_and_backward_raises(case):
    operator = getattr(ops, case.operator)
    expected = operator(**case.build(Draw(4), F32))
    for grad_enabled in [*[False] * REPEATS, True]:  # the first calls leave a shortcut for these very arguments
        anchor = torch.ones((), requires_grad=True)
        arguments = with_history(case.build(Draw(4), F32), anchor)
        tensors = tensors_in([*arguments.values()])
        followed = any(x.requires_grad for x in tensors)
        with torch.set_grad_enabled(grad_enabled):
            result, changed = changed_by(lambda: operator(**arguments), tensors)  # noqa: B023
    assert_agree(result, expected)
    if followed:
        assert_barred([*tensors_in(result), *changed], anchor)


def _relu(x):
    return ops.activate(x, "relu")


def test_a_residual_path_does_not_hide_the_operator():
    x = torch.ones(2, 4, requires_grad=True)
    for product in (ops.linear, tmo.matmul):
        with pytest.raises(RuntimeError, match=NO_GRADIENT):
            (x + product(x, 3 * torch.eye(4))).sum().backward()


def test_under_no_grad_a_result_is_a_constant():
    x = torch.ones(2, 4, requires_grad=True)
    with torch.no_grad():
        constant = ops.linear(x, 3 * torch.eye(4))
    (x * constant).sum().backward()
    assert (x.grad == 3).all()


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
def test_overwriting_a_saved_tensor_is_noticed(backend):
    def overwrite(b):
        ops.activate(b, "relu", out=b)

    torch.compiler.reset()
    overwrite = torch.compile(overwrite, fullgraph=True, backend=backend) if backend else overwrite
    for _ in range(REPEATS + 1):
        b = -torch.ones(2, 4)
        product = torch.ones(2, 4, requires_grad=True) * b
        overwrite(b)
        with pytest.raises(RuntimeError, match=STALE):
            product.sum().backward()


def test_a_write_that_autograd_cannot_record_is_refused_before_it_is_made():
    leaf = torch.nn.Parameter(-torch.ones(2, 4))
    with torch.inference_mode():
        buffer = -torch.ones(2, 4)
    for out, message in ((leaf, "a leaf that requires grad"), (leaf[:], "a leaf"), (buffer, "an inference tensor")):
        with pytest.raises(RuntimeError, match=message):
            ops.activate(leaf, "relu", out=out)
        assert (out == -1).all()
    with torch.no_grad():
        assert (ops.activate(leaf, "relu", out=leaf) == 0).all()
    assert (ops.activate(buffer, "relu", out=buffer) == 0).all()


def test_a_packed_weight_is_a_constant():
    packed = ops.pack_weight(torch.nn.Parameter(torch.ones(4, 32)), "q8_0")
    assert not any(x.requires_grad for x in tensors_in(packed))


def _layer(x, weight, k_cache, v_cache, cos, sin):
    positions = torch.arange(3)
    q, k, v = ops.linear(x, weight).view(3, 5, 16).split([3, 1, 1], 1)
    ops.rope_write_kv(q, k, v, cos, sin, positions, k_cache, v_cache, positions)
    plan = [torch.tensor(part, dtype=torch.int32) for part in ([[0]], [0, 3], [3])]
    return ops.paged_attention(q, k_cache, v_cache, *plan, lse_out=torch.empty(3, 3)) + q + v


@pytest.mark.parametrize("backend", mostly_exhaustive([None, "eager", "aot_eager", "inductor"], "None", "aot_eager"))
def test_a_layer_with_parameters_runs_outside_no_grad(backend):
    torch.compiler.reset()
    layer = torch.compile(_layer, fullgraph=True, backend=backend) if backend else _layer
    x = torch.randn(3, 8)
    weight = torch.nn.Parameter(torch.randn(80, 8))
    tables = ops.rope_tables(torch.arange(3), ops.rope_frequencies(16)[0])
    caches = [torch.zeros(1, 1, 16, 16).mT, torch.zeros(1, 1, 16, 16)]
    with torch.no_grad():
        expected = _layer(x, weight, *caches, *tables)
    for _ in range(2):
        result = layer(x, weight, *caches, *tables)
        torch.testing.assert_close(result, expected)
        with pytest.raises(RuntimeError, match=NO_GRADIENT):
            result.sum().backward()


def test_the_parts_of_a_projection_can_be_rotated_in_turn():
    projection = torch.nn.Linear(8, 48)
    cos, sin = ops.rope_tables(torch.arange(3), ops.rope_frequencies(16)[0])

    def attend(x):
        q, k, v = projection(x).view(1, 3, 3, 16).chunk(3, 2)
        tmo.apply_rotary(q, sin, cos, None, None, False, False, False, 3)
        tmo.apply_rotary(k, sin, cos, None, None, False, False, False, 3)
        return ops.attention(q, k, v, kv_lengths=torch.tensor([3]), lse_out=torch.empty(1, 3, 1)) + k

    x = torch.randn(3, 8)
    with torch.no_grad():
        expected = attend(x)
    result = attend(x)
    assert torch.equal(result, expected)
    assert_barred([result], projection.weight)


def _tables(x):
    return ops.rope_tables(torch.arange(2), x[0])[0]


def _packed(x):
    return ops.pack_weight(x, "q8_0").dequantize()


def _adapted(x):
    return tmo.active(x, "silu", False)


def _dual(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


def _faked(function, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        return function(x)


_TRANSFORMS = {
    "jit.trace": (torch.jit.trace, "torch.jit.trace cannot record"),
    "make_fx": (lambda function, x: make_fx(function)(x), "make_fx"),
    "make_fx before dispatch": (lambda function, x: make_fx(function, pre_dispatch=True)(x), "make_fx"),
    "fake tensors": (_faked, "fake tensors"),
    "vmap": (lambda function, x: torch.vmap(function)(x[None]), "torch.func"),
    "grad": (lambda function, x: torch.func.grad(lambda x: function(x).sum())(x), "torch.func"),
    "functionalize": (lambda function, x: torch.func.functionalize(function)(x), "torch.func"),
    "forward mode": (_dual, "no dual tensors"),
}


@pytest.mark.parametrize("transform", _TRANSFORMS)
@pytest.mark.parametrize("function", [_relu, _tables, _packed, _adapted])
def test_what_would_miss_a_kernel_is_refused(transform, function):
    apply, message = _TRANSFORMS[transform]
    x = torch.randn(2, 4)
    for _ in range(REPEATS):
        function(x)
    with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError, match=message):
        apply(function, x)


@pytest.mark.parametrize("case", {case.operator: case for case in CASES}.values(), ids=str)
def test_no_operator_can_be_traced(case):
    arguments = case.build(Draw(4), F32)
    with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError, match=f"cannot record {case.operator}"):
        torch.jit.trace(lambda x: getattr(ops, case.operator)(**arguments), torch.ones(1))


@pytest.mark.parametrize("transform", mostly_exhaustive(["vmap", "grad", "forward mode"], "forward mode"))
def test_compiling_a_transform_does_not_hide_the_operator(transform):
    torch.compiler.reset()
    apply, _ = _TRANSFORMS[transform]
    with pytest.raises(RuntimeError, match=r"torch\.func|no dual tensors|[Bb]atching rule"):
        torch.compile(lambda x: apply(_relu, x), backend="aot_eager")(torch.randn(2, 4))


@pytest.mark.parametrize("strict", mostly_exhaustive([False, True], "False"))
def test_an_exported_program_runs_the_kernels(strict):
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return x + ops.linear(x, self.weight)

    layer = Layer(4, 4, bias=False)
    exported = torch.export.export(layer, (torch.randn(2, 4),), strict=strict).module()
    x = torch.randn(2, 4)
    torch.testing.assert_close(exported(x), x + x @ layer.weight.T)
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        exported(x).sum().backward()


def test_modes_that_only_watch_are_allowed():
    x = torch.randn(2, 4)
    with FlopCounterMode(display=False), torch.device("cpu"), forward_ad.dual_level():
        assert torch.equal(_relu(x), x.relu())


def test_a_subclass_without_memory_of_its_own_is_refused():
    with pytest.raises(TypeError, match="x must be a plain dense tensor"):
        _relu(TwoTensor(torch.ones(2, 4), torch.ones(2, 4)))


def test_rope_tables_have_their_true_gradient():
    frequencies = torch.tensor([0.5], requires_grad=True)
    ops.rope_tables(torch.tensor([2]), frequencies)[1].sum().backward()
    torch.testing.assert_close(frequencies.grad, 4 * torch.ones(1).cos())
