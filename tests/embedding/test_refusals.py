"""Loops that a table cannot match. Each gets an error before a row is wrong."""

import copy
import math
import pickle
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

from tokenmill import embedding as e

from ..parallel.threads import on_ranks
from .twins import KEYS, START, assert_alike, batch, loss_of, ours, theirs, train


def _adam(model):
    return optim.Adam(model.parameters(), 0.05)


def nan_label(model):
    optimizer = _adam(model)
    (loss_of(model, 0) * math.nan).backward()
    optimizer.step()


def penalty_on_all_parameters(model):
    _adam(model)
    (loss_of(model, 0) + sum(p.square().sum() for p in model.parameters())).backward()


def gradient_asked_for(model):
    _adam(model)
    torch.autograd.grad(loss_of(model, 0), list(model.parameters()), allow_unused=True)


def gradients_added_by_hand(model):
    _adam(model)
    model.table(KEYS[:2]).sum().backward()
    first = model.table.proxy_weight.grad.clone()
    model.zero_grad()
    model.table(KEYS[2:4]).sum().backward()
    model.table.proxy_weight.grad += first


def gradients_reduced_by_hand(model):
    _adam(model)
    with mock.patch.multiple(torch.distributed, is_initialized=lambda: True, get_world_size=lambda: 2):
        loss_of(model, 0).backward()
    torch.distributed.all_reduce(model.table.proxy_weight.grad.data)


def noise_in_gradients(model):
    optimizer = _adam(model)
    loss_of(model, 0).backward()
    for parameter in model.parameters():
        parameter.grad += torch.randn_like(parameter.grad)
    optimizer.step()


def optimizer_made_late(model):
    loss_of(model, 0).backward()
    _adam(model).step()


def state_of_a_following_table(model):
    train(other := ours(), optimizer := _adam(other))
    _adam(model).load_state_dict(optimizer.state_dict())


def hogwild(model):
    model.share_memory()
    with mock.patch("os.getpid", return_value=-1):
        loss_of(model, 0)


def step_inside_backward(model):
    optimizer = _adam(model)
    model.table.proxy_weight.register_post_accumulate_grad_hook(lambda parameter: optimizer.step())
    loss_of(model, 0).backward()


def replaced_parameters(model):
    copies = {name: p.detach().requires_grad_() for name, p in model.named_parameters()}
    torch.func.functional_call(model, copies, batch(0)[0])


def unknown_optimizer(model):
    train(model, optim.Adadelta(model.parameters()))


def subclassed_optimizer(model):
    train(model, type("Mine", (optim.SGD,), {})(model.parameters()))


def no_epsilon(model):
    train(model, optim.Adam(model.parameters(), eps=0))


def new_key_in_evaluation(model):
    optimizer = _adam(model.eval())
    model.table(torch.tensor([12345])).sum().backward()
    optimizer.step()


def state_of_a_dense_table(model):
    train(twin := theirs(), optimizer := _adam(twin))
    _adam(model).load_state_dict(optimizer.state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("loop", "own", "error", "message"),
    [
        (nan_label, None, FloatingPointError, "NaN"),
        (nan_label, e.SGD(), FloatingPointError, "NaN"),
        (lambda model: (loss_of(model, 0) * math.nan).backward(), e.SGD(), FloatingPointError, "NaN"),
        (lambda model: (loss_of(model, 0) * 1e30).backward(), e.FTRL(), FloatingPointError, "overflows"),
        (lambda model: torch.amp.GradScaler("cpu").scale(loss_of(model, 0)).backward(), e.SGD(), RuntimeError, "Scal"),
        (penalty_on_all_parameters, None, RuntimeError, "penalty"),
        (gradient_asked_for, None, RuntimeError, "autograd.grad"),
        (gradients_added_by_hand, None, RuntimeError, "different keys"),
        (gradients_reduced_by_hand, None, RuntimeError, "give it a group"),
        (noise_in_gradients, None, RuntimeError, "noise"),
        (optimizer_made_late, None, RuntimeError, "Make the optimiser first"),
        (lambda model: train(model.eval(), _adam(model)), e.SGD(), RuntimeError, r"Call train\(\)"),
        (state_of_a_following_table, e.Adam(), ValueError, "no optimiser of its own"),
        (hogwild, e.SGD(), RuntimeError, "shared memory"),
        (step_inside_backward, None, RuntimeError, "post_accumulate"),
        (replaced_parameters, e.SGD(), RuntimeError, "FSDP"),
        (unknown_optimizer, None, TypeError, "Adadelta"),
        (subclassed_optimizer, None, TypeError, "Mine"),
        (no_epsilon, None, ValueError, "eps"),
        (new_key_in_evaluation, None, RuntimeError, r"call train\(\)"),
        (state_of_a_dense_table, None, ValueError, "dense parameter"),
        (lambda model: torch.jit.trace(model, batch(0)[0]), None, RuntimeError, "constant"),
    ],
)
def test_the_error_comes_before_any_update(loop, own, error, message):
    with pytest.raises(error, match=message):
        loop(model := ours(own))
    assert torch.equal(model.table.items()[1], START)
    assert torch.equal(model.head.weight, ours().head.weight)


def test_training_goes_on_after_a_refused_step():
    model, twin = ours(), ours()
    optimizer = _adam(model)
    (loss_of(model, 0) * math.nan).backward()
    with pytest.raises(FloatingPointError):
        optimizer.step()
    assert torch.equal(train(model, optimizer).results()[0], train(twin, _adam(twin)).results()[0])


def test_lookups_that_no_step_follows_raise_nothing():
    model = ours()
    loss_of(model, 0)  # before the optimiser is made
    train(model, _adam(model))
    optimizer = _adam(model := ours(e.SGD()))
    assert not model.eval().table(KEYS).requires_grad
    loss_of(model.train(), 0, with_table=False).backward()
    optimizer.step()


def test_a_table_with_neither_rows_nor_an_optimiser_says_so():
    with pytest.raises(RuntimeError, match="no rows and no optimiser"):
        loss_of(ours(filled=False), 0).backward()
    assert not ours().table(KEYS).requires_grad  # one with rows serves them


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("direction", [torch.clone, torch.sign])
def test_an_update_written_by_hand_is_refused(direction, training, dtype):
    def step(model):
        loss = loss_of(model.to(dtype).train(training), 0)
        model.zero_grad()
        loss.backward()
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.data -= 0.1 * direction(parameter.grad)
        return model

    with pytest.raises(RuntimeError, match="hand-written"):
        step(step(ours()))
    frozen = ours()
    frozen.table.requires_grad_(False)
    step(step(frozen))


def test_a_serving_table_leaves_the_rest_of_the_model_to_train():
    def loop(model):
        optimizer = _adam(model.head)
        for number in range(3):
            optimizer.zero_grad()
            loss_of(model, number).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return train(model, _adam(model.requires_grad_()))

    twin = theirs()
    twin.table.requires_grad_(False)
    assert_alike(loop(ours()), loop(twin))


def test_any_torch_optimiser_can_hold_a_table_with_its_own():
    model = ours(e.SGD(0.1))
    assert train(model, optim.Adadelta(model.parameters())).table.step == 5


def test_two_optimisers_with_state_cannot_take_turns():
    first, second = _adam(model := ours()), _adam(model)
    train(train(model, first, [0]), second, [1])
    with pytest.raises(RuntimeError, match="take turns"):
        train(model, first, [2])


def _by_data(average, model):
    for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
        mean.data.mul_(0.9999).add_(parameter.data, alpha=0.0001)


def _by_state_dict(average, model):
    for mean, value in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        if mean.is_floating_point():
            mean.lerp_(value, 0.01)


@pytest.mark.parametrize("update", [_by_data, _by_state_dict])
def test_a_moving_average_of_parameters_is_refused(update, tmp_path):
    average = copy.deepcopy(model := ours()).eval()
    update(average, train(model, optimizer := _adam(model), [0]))
    uses = average.results, average.state_dict, lambda: e.export(average, tmp_path), lambda: train(model, optimizer)
    for use in uses:
        with pytest.raises(RuntimeError, match="moving average"):
            use()
    average.load_state_dict(model.state_dict())
    assert torch.equal(average.results()[0], model.results()[0])
    train(model, optimizer)


def test_all_parameters_may_be_initialised_but_not_overwritten_later():
    def initialize():
        for parameter in model.parameters():
            nn.init.uniform_(parameter, -0.1, 0.1)

    model = ours(filled=False)
    initialize()
    train(model, _adam(model))
    initialize()
    with pytest.raises(RuntimeError, match="wrote to the proxy_weight"):
        loss_of(model, 0)


@pytest.mark.parametrize("table", [lambda: e.HashEmbedding(2, e.SGD()), lambda: e.MappedEmbedding(9, 2)])
def test_ranks_do_not_learn_apart(table):
    def attempt(group):
        wrapped = DistributedDataParallel(table(), process_group=group)
        with pytest.raises(RuntimeError, match="would learn by itself"):
            wrapped(KEYS)

    on_ranks(2, attempt)


@pytest.mark.parametrize("own", [None, e.SGD()], ids=["served", "in evaluation mode"])
def test_a_table_that_does_not_learn_needs_no_group(own):
    def loop(group):
        model = ours(own)
        if own:
            model.table.eval()
        optimizer = _adam(model if own else model.head)
        return train(DistributedDataParallel(model, process_group=group), optimizer).module.table

    for table in on_ranks(2, loop):
        assert table.step == 0
        assert torch.equal(table.items()[1], START)


def test_one_ranks_nan_stops_all_ranks():
    def attempt(group):
        table = ours(e.SGD(), group=group).table
        with pytest.raises(FloatingPointError):
            (table(KEYS[:1]) * (math.nan if group.rank() else 1)).sum().backward()
        with pytest.raises(TypeError, match="save and load"):
            pickle.dumps(table)
        return copy.deepcopy(table).eval()(KEYS)

    assert all(torch.equal(rows, START) for rows in on_ranks(2, attempt))
