"""The loops that people write, each run on one of our tables and on `nn.Embedding`, with no other change."""

import contextlib
import copy
import io
import math
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

from tokenmill import embedding as e

from ..parallel.threads import on_ranks
from .twins import COUNT, DIM, KEYS, START, assert_alike, batch, loss_of, ours, theirs, train

# Each loop takes a function that builds the model, and one that builds its optimiser. It returns the trained model.


def plain(build, optimize):
    return train(model := build(), optimize(model.parameters()))


def scaled(build, optimize, clip=False, **options):
    optimizer = optimize((model := build()).parameters(), **options)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    for number in range(6):
        optimizer.zero_grad()
        loss = loss_of(model, number)
        if number == 2:  # only the table's gradient overflows
            loss = loss + 1e36 * model.look_up(torch.tensor([3])).sum()
        scaler.scale(loss * math.nan if number == 4 else loss).backward()
        if clip:
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15
    return model


def between(action, build, optimize):
    """Runs `action(model, number)` between each backward pass and its step, which is skipped if that returns True."""
    optimizer = optimize((model := build()).parameters())
    for number in range(5):
        model.zero_grad()
        loss_of(model, number).backward()
        if action(model, number) is not True:
            optimizer.step()
    return model


def clip_by_hand(model, number):
    norm = sum(p.grad.data.pow(2).sum() for p in model.parameters()).sqrt()
    for p in model.parameters():
        p.grad.data = p.grad.data / norm
        p.grad *= 3
        p.grad = p.grad.clamp(-1, 1)


def put_aside(model, number):
    kept = copy.deepcopy([p.grad for p in model.parameters()])
    model.zero_grad()
    loss_of(model, 50).backward()
    for p, grad in zip(model.parameters(), kept, strict=True):
        p.grad = grad


def accumulated(build, optimize, set_to_none=True):
    optimizer = optimize((model := build()).parameters())
    for number in range(12):
        (loss_of(model, number) / 4).backward()
        if number % 4 == 3:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    return model


def never_zeroed(build, optimize):
    optimizer = optimize((model := build()).parameters())
    for number in range(3):
        loss_of(model, number).backward()
        optimizer.step()
    return model


def unused_at_times(build, optimize, set_to_none):
    optimizer = optimize((model := build()).parameters())
    for number in range(6):
        loss = loss_of(model, number, with_table=number % 3 != 1)
        optimizer.zero_grad(set_to_none)
        loss.backward()
        clip_grad_norm_(model.parameters(), 1.0, math.inf)
        optimizer.step()
    return model


def checkpointed_loss(model, number, reentrant):
    def segment(x, offset):
        return x * loss_of(model, number + offset)

    def nested(x):
        return checkpoint(segment, x, 20, use_reentrant=reentrant) + segment(x, 30)

    one = torch.ones((), requires_grad=True)
    parts = checkpoint(segment, one, 10, use_reentrant=reentrant), checkpoint(nested, one, use_reentrant=reentrant)
    return (loss_of(model, number) + sum(parts)) / 4


def checkpointed(build, optimize, reentrant):
    optimizer = optimize((model := build()).parameters())
    for number in range(3):
        optimizer.zero_grad()
        checkpointed_loss(model, number, reentrant).backward()
        optimizer.step()
    return model


def scheduled(schedule, build, optimize):
    scheduler = schedule(optimizer := optimize((model := build()).parameters()))
    for number in range(6):
        train(model, optimizer, [number])
        scheduler.step(*[1.0] * isinstance(scheduler, optim.lr_scheduler.ReduceLROnPlateau))
    return model


def frozen_for_a_while(build, optimize):
    train(model := build(), optimizer := optimize(model.parameters()), [0])
    model.requires_grad_(False).head.requires_grad_(True)
    train(model, optimizer, [1, 2])
    return train(model.requires_grad_(True), optimizer, [3])


def compiled(build, optimize, backend="aot_eager"):
    torch.compiler.reset()
    train(torch.compile(model := build(), backend=backend), optimize(model.parameters()))
    return model


def compiled_step(build, optimize):
    torch.compiler.reset()
    optimizer = optimize((model := build()).parameters())

    @torch.compile(backend="eager")
    def step(*batches):
        optimizer.zero_grad()
        for ids, labels in batches:
            (model(ids) - labels).square().mean().backward()
        clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()

    for number in range(3):
        step(batch(number), batch(number + 10))
    return model


def compiled_while_a_gradient_waits(build, optimize):
    torch.compiler.reset()
    optimizer = optimize((model := build()).parameters())
    forward = torch.compile(lambda ids: model(ids).to(next(model.parameters()).dtype), backend="eager")
    clip = torch.compile(lambda: clip_grad_norm_(model.parameters(), 0.1), backend="eager")
    for number in range(3):
        forward(batch(number)[0][number:]).square().sum().backward()  # a new shape compiles again
        clip()
        optimizer.step()
    return model


def through_a_file(contents, **options):
    torch.save(contents, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def resumed(build, optimize, optimizer_first=False):
    train(model := build(), optimizer := optimize(model.parameters()), range(3))
    states = through_a_file([model.state_dict(), optimizer.state_dict()], weights_only=True)
    model = build(filled=False)
    optimizer = optimize(model.parameters())
    for part, state in list(zip((model, optimizer), states, strict=True))[:: -1 if optimizer_first else 1]:
        part.load_state_dict(state)
    return train(model, optimizer, range(3, 6))


def copied(duplicate, build, optimize):
    train(model := build(), optimizer := optimize(model.parameters()), range(3))
    copied_optimizer, twin = duplicate((optimizer, model))
    train(model, optimizer, [9])
    return train(twin, copied_optimizer, range(3, 6))


def with_closure(build, optimize):
    optimizer = optimize((model := build()).parameters())

    def closure(number):
        optimizer.zero_grad()
        loss_of(model, number).backward()
        clip_grad_norm_(model.parameters(), 0.5)

    optimizer.step(partial(closure, 0))
    optimizer.step(closure=partial(closure, 1))
    return model


def with_hooks(build, optimize):
    optimizer = optimize((model := build()).parameters())
    optimizer.register_step_pre_hook(lambda *_: clip_grad_value_(model.parameters(), 0.3))
    optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(min=-0.1))
    for number in range(4):
        loss_of(model, number).backward()
        optimizer.step()
    return model


def two_optimizers(build, optimize):
    model = build()
    optimizers = optimize(model.table.parameters()), optim.SGD(model.head.parameters(), 0.01)
    for number in range(6):
        model.zero_grad()
        loss_of(model, number).backward()
        optimizers[number % 2].step()
    return model


def group_added_later(build, optimize):
    optimizer = optimize((model := build()).head.parameters())
    model.table.requires_grad_(False)
    train(model, optimizer, range(2))
    optimizer.add_param_group({"params": model.table.requires_grad_().parameters()})
    return train(model, optimizer, range(2, 5))


def other_gradients_taken(build, optimize):
    optimizer = optimize((model := build()).parameters())
    for number in range(3):
        optimizer.zero_grad()
        vectors = model.look_up(batch(number)[0])
        loss = model.head(vectors).square().mean()
        torch.autograd.grad(loss, list(model.head.parameters()), retain_graph=True)
        loss.backward(inputs=list(model.head.parameters()), retain_graph=True)
        [slope] = torch.autograd.grad(loss, vectors, create_graph=True)
        (loss + slope.square().sum()).backward()
        optimizer.step()
    return model


def a_pass_fails(build, optimize):
    def fail(model, number):
        first = torch.ones((), requires_grad=True) * 2
        first.register_hook(lambda gradient: 1 / 0)
        with pytest.raises(ZeroDivisionError):  # after the lookup's own backward, which gets only zeros
            (first * 0 * model.look_up(torch.tensor([1]))).sum().backward()

    return between(fail, build, optimize)


def autocast(build, optimize):
    optimizer = optimize((model := build()).parameters())
    for number in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, number)
        loss.backward()
        optimizer.step()
    return model


def clipping(*arguments, **options):
    return partial(between, lambda model, number: clip_grad_norm_(model.parameters(), *arguments, **options))


schedulers = optim.lr_scheduler
LOOPS = {
    "plain": plain,
    "scaler": scaled,
    "scaler and clipping": partial(scaled, clip=True),
    "scaler, fused": partial(scaled, fused=True),
    "scaler and clipping, fused": partial(scaled, clip=True, fused=True),
    "clip 2-norm": clipping(0.5),
    "clip 1-norm": clipping(0.5, 1, foreach=True),
    "clip 3-norm": clipping(0.5, 3, foreach=False),
    "clip max-norm": clipping(0.5, math.inf),
    "clip value": partial(between, lambda model, number: clip_grad_value_(model.parameters(), 0.1)),
    "clip by hand": partial(between, clip_by_hand),
    "gradients put aside": partial(between, put_aside),
    "skipped steps": partial(between, lambda model, number: number in (1, 2)),
    "accumulation": accumulated,
    "accumulation, zeroed in place": partial(accumulated, set_to_none=False),
    "never zeroed": never_zeroed,
    "unused": partial(unused_at_times, set_to_none=True),
    "unused, zeroed in place": partial(unused_at_times, set_to_none=False),
    "checkpointing": partial(checkpointed, reentrant=False),
    "checkpointing, reentrant": partial(checkpointed, reentrant=True),
    "warm-up": partial(scheduled, lambda o: schedulers.LambdaLR(o, lambda step: step / 4)),
    "one cycle": partial(scheduled, lambda o: schedulers.OneCycleLR(o, 0.2, 9, cycle_momentum=False)),
    "plateau": partial(scheduled, lambda o: schedulers.ReduceLROnPlateau(o, patience=1)),
    "frozen parent": frozen_for_a_while,
    "torch.compile": compiled,
    "torch.compile, while a gradient waits": compiled_while_a_gradient_waits,
    "state_dict": resumed,
    "state_dict, optimiser first": partial(resumed, optimizer_first=True),
    "deepcopy": partial(copied, copy.deepcopy),
    "torch.save": partial(copied, partial(through_a_file, weights_only=False)),
    "closure": with_closure,
    "hooks": with_hooks,
    "two optimisers": two_optimizers,
    "group added later": group_added_later,
    "autograd.grad": other_gradients_taken,
    "failed pass": a_pass_fails,
    "autocast": autocast,
}
# The table's own optimiser, and the torch optimiser that does the same.
SETUPS = {
    "following AdamW": (None, partial(optim.AdamW, lr=0.05, weight_decay=0.1)),
    "own Adagrad": (e.Adagrad(0.1, 0.2), partial(optim.Adagrad, lr=0.1, initial_accumulator_value=0.2, eps=0)),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_trains_as_with_nn_embedding(loop, setup):
    own, optimize = SETUPS[setup]
    model = LOOPS[loop](partial(ours, own), optimize)
    assert_alike(model, LOOPS[loop](lambda filled=True: theirs(), optimize))
    assert not torch.allclose(model.results()[0], START, atol=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("loop", [compiled_step, partial(compiled, backend="inductor")], ids=["whole step", "inductor"])
def test_more_of_torch_compile(loop):
    optimize = partial(optim.Adam, lr=0.05)
    assert_alike(loop(ours, optimize), loop(theirs, optimize))


OPTIMIZERS = [
    partial(optim.SGD, lr=0.05),
    partial(optim.SGD, lr=0.05, weight_decay=0.1, maximize=True),
    partial(optim.SGD, lr=0.05, momentum=0.8, dampening=0.3, foreach=True),
    partial(optim.SGD, lr=0.05, momentum=0.8, nesterov=True, weight_decay=0.1),
    partial(optim.Adagrad, lr=0.1, lr_decay=0.2, eps=1e-2, initial_accumulator_value=0.3),
    partial(optim.Adagrad, lr=0.1, weight_decay=0.1),
    partial(optim.Adam, lr=torch.tensor(0.05), betas=(0.7, 0.9), eps=1e-2),
    partial(optim.Adam, lr=0.05, weight_decay=0.1, maximize=True),
    partial(optim.AdamW, lr=0.05, betas=(0.9, 0.5), amsgrad=True),
    partial(optim.RMSprop, lr=0.01, alpha=0.8, eps=1e-2),
    partial(optim.RMSprop, lr=0.01, momentum=0.7, weight_decay=0.1),
    partial(optim.RMSprop, lr=0.01, momentum=0.7, centered=True),
]


@pytest.mark.parametrize("optimize", OPTIMIZERS, ids=lambda one: f"{one.func.__name__}-{'-'.join(one.keywords)}")
def test_a_table_follows_every_setting_and_resumes(optimize):
    assert_alike(resumed(ours, optimize), train(twin := theirs(), optimize(twin.parameters()), range(6)))


@pytest.mark.parametrize("own", [None, e.Adam(0.05)], ids=["following", "own"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_sparse_adam_moves_only_the_rows_of_a_step(own, set_to_none):
    def loop(model):
        optimizer = optim.SparseAdam(model.table.parameters(), lr=0.05)
        for number in range(8):
            loss_of(model, number, with_table=number not in (4, 5)).backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none)
        return model

    assert_alike(loop(ours(own)), loop(theirs(sparse=True)))


def test_rows_that_training_makes_learn_as_if_they_had_always_been_there():
    twin = theirs()
    twin.table.weight.data = e.HashEmbedding(DIM, e.SGD())(KEYS).detach()
    model = ours(filled=False)
    for one in (model, twin):
        train(one, optim.Adam(one.parameters(), 0.05), range(20))
    assert model.table.count() == COUNT
    assert_alike(model, twin)


def _new_optimizer(model, optimizer):
    return optim.Adam(model.parameters(), 0.02)


def _other_kind(model, optimizer):
    return optim.RMSprop(model.parameters(), 0.01)


def _state_cleared(model, optimizer):
    optimizer.state.clear()
    return optimizer


def _weights_rolled_back(model, optimizer):
    best = copy.deepcopy(model.state_dict())
    train(model, optimizer, [7, 8]).load_state_dict(best)
    return optimizer


def _all_rolled_back(model, optimizer):
    states = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    train(model, optimizer, [7, 8]).load_state_dict(states[0])
    optimizer.load_state_dict(states[1])
    optimizer.load_state_dict(optimizer.state_dict())
    return optimizer


def _plain_sgd_between(model, optimizer):
    train(model, optim.SGD(model.parameters(), 0.1), [7])
    return optimizer


def _in_evaluation_mode(model, optimizer):
    model.eval()
    return optimizer


@pytest.mark.parametrize(
    "change",
    [
        _new_optimizer,
        _other_kind,
        _state_cleared,
        _weights_rolled_back,
        _all_rolled_back,
        _plain_sgd_between,
        _in_evaluation_mode,
    ],
)
def test_the_state_of_a_torch_optimiser_is_that_optimisers(change):
    def loop(model):
        train(model, optimizer := optim.Adam(model.parameters(), 0.05), range(3))
        return train(model, change(model, optimizer), range(3, 6))

    assert_alike(loop(ours()), loop(theirs()))


def test_groups_chosen_by_shape_and_name_get_their_settings():
    def loop(model):
        decayed = [p for name, p in model.named_parameters() if p.ndim >= 2 and name.endswith("weight")]
        groups = [{"params": decayed, "weight_decay": 0.5}, {"params": [model.head.bias], "lr": 0.3}]
        return train(model, optim.AdamW(groups, 0.05, weight_decay=0))

    assert_alike(loop(ours()), loop(theirs()))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_pass_is_one_step_of_a_table_that_nothing_holds(reentrant):
    model, twin = ours(e.Adam(0.05)), theirs(sparse=True)
    optimizer = optim.SparseAdam(twin.table.parameters(), 0.05)
    for number in range(3):
        optimizer.zero_grad()
        for one in (model, twin):
            checkpointed_loss(one, number, reentrant).backward()
        optimizer.step()
    assert model.table.step == 3
    assert_alike(model, twin)


def data_parallel(model, group, optimize, unused=False, **options):
    """Accumulates under `no_sync`, scales and clips. One rank alone has an overflow."""
    wrapped = DistributedDataParallel(model, process_group=group, find_unused_parameters=unused, **options)
    optimizer = optimize(model.parameters())
    scaler = torch.amp.GradScaler("cpu")
    for number in range(12):
        synced = number % 3 == 2
        with contextlib.nullcontext() if synced or options.get("static_graph") else wrapped.no_sync():
            loss = loss_of(wrapped, 2 * number + group.rank(), with_table=not (unused and number in (2, 9, 10, 11)))
            if number == 4 and group.rank() == 1:
                loss = loss * math.inf
            scaler.scale(loss).backward()
        if synced:
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 0.5, 3)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=number < 6)
    return model.results()


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_as_bucket_view": True}, {"unused": True, "gradient_as_bucket_view": True}, {"static_graph": True}],
    ids=lambda options: "-".join(options) or "plain",
)
def test_two_ranks_train_as_with_nn_embedding(setup, options):
    own, optimize = SETUPS[setup]
    first, second = on_ranks(2, lambda group: data_parallel(ours(own, group=group), group, optimize, **options))
    expected, _ = on_ranks(2, lambda group: data_parallel(theirs(), group, optimize, **options))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first, expected, atol=2e-5, rtol=2e-5)


def test_fillers_and_waiting_keys_count_in_no_norm():
    table = e.HashEmbedding(1, padding_key=0, frozen_keys=[1], admission=e.Admission(2, default_value=0))
    optim.SGD(table.parameters())
    table(torch.tensor([0, 0, 1, 1, 2, 3, 3])).sum().backward()
    assert clip_grad_norm_(table.parameters(), 9) == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_lookups_take_the_models_dtype_and_rows_keep_theirs(dtype):
    model = ours()
    optimizer = optim.SGD(model.parameters(), 0.05)
    loss_of(model, 0).backward()
    model.to(dtype)
    assert torch.equal(model.table.items()[1], START)
    assert model.table.bags(KEYS[None]).dtype == model.table(KEYS).dtype == dtype
    optimizer.step()
    train(model, optimizer, [1, 2])
    twin = train(twin := theirs(), optim.SGD(twin.parameters(), 0.05), range(3))
    torch.testing.assert_close(model.results()[0].float(), twin.results()[0], atol=0.02, rtol=0)


def test_an_assigned_optimiser_is_not_scheduled_twice():
    table = e.HashEmbedding(1, e.SGD(1.0), initializer=e.Constant(0))
    optimizer = optim.SGD(table.parameters(), 0.5)
    optimizer.param_groups[0]["lr"] = 0.25
    for expected in (-0.5, -2.5):
        optimizer.zero_grad()
        table(torch.tensor([7])).sum().backward()
        optimizer.step()
        assert table.items()[1].item() == expected
        table.optimizer = e.SGD(2.0)


def test_a_moving_average_of_a_mapped_table_knows_later_keys():
    table = e.MappedEmbedding(4, 2)
    table(torch.tensor([50]))
    average, snapshot = optim.swa_utils.AveragedModel(table).eval(), copy.deepcopy(table).eval()
    optimizer = optim.SGD(table.parameters(), 1.0)
    table(keys := torch.tensor([60, 70])).sum().backward()
    optimizer.step()
    average.update_parameters(table)
    assert torch.equal(average(keys), table(keys))
    assert torch.equal(snapshot(keys), snapshot.weight[[4, 4]])
    nn.Sequential(table).requires_grad_(False)(torch.tensor([80]))
    assert table.get_extra_state().tolist() == [50, 60, 70]


def _by_loading(table):
    twin = e.MappedEmbedding(table.capacity, table.dim)
    twin.load_state_dict(table.state_dict())
    return twin


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, _by_loading])
def test_a_moving_average_keeps_the_mapping_of_its_original(duplicate, training):
    table = e.MappedEmbedding(9, 2)
    start = copy.deepcopy(table.state_dict())
    average = duplicate(table).train(training)
    snapshot = duplicate(table).eval()
    optimizer = optim.SGD(table.parameters(), 1.0)
    for keys in ([1, 2], [3], [4, 5]):
        if keys == [4, 5]:
            table.load_state_dict(start)
        table(torch.tensor(keys)).sum().backward()
        optimizer.step()
        with torch.no_grad():
            average.weight.lerp_(table.weight, 0.5)
            average(torch.tensor([99]))
        assert torch.equal(average.get_extra_state(), table.get_extra_state())
    assert not len(snapshot.get_extra_state())
    average.train()(torch.tensor([99]))  # with gradients, it learns by itself
    assert average.get_extra_state().tolist() == [4, 5, 99]
