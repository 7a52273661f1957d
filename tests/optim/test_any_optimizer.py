"""An optimizer is right whatever it does with its state, and whatever is wrapped around its step."""

import warnings
from functools import partial, wraps
from unittest.mock import patch

import pytest
import torch
from torch import optim

from lightning_zero3.optim.fused import FusedStep
from lightning_zero3.optim.known import recipe_for
from lightning_zero3.tensor.sharded import ShardedTensor
from tests.support.optimizers import Optimized, fit_quietly
from tests.support.oracle import (
    CROWDED,
    DDP,
    ON_DEVICE,
    ROOMY,
    Program,
    assert_matches_ddp,
    assert_same,
    make_trainer,
    observe,
    see,
)

ADAMW = partial(optim.AdamW, lr=0.02, eps=1e-2)
SHORT = {"max_epochs": 1, "limit_val_batches": 0}


def _wrapped(around, parameters):
    optimizer = ADAMW(parameters)
    optimizer.step = partial(around, optimizer, optimizer.step)
    return optimizer


def skips(optimizer, step, closure):
    loss, optimizer.calls = closure(), getattr(optimizer, "calls", 0) + 1
    return step(lambda: loss) if optimizer.calls % 2 else loss


def edits_gradients(optimizer, step, closure):
    closure()
    optimizer.param_groups[0]["params"][0].grad.neg_()
    step()


def steps_twice(optimizer, step, closure):
    step(closure)
    step()


def edits_in_a_later_hook(optimizer, step, closure):
    def hook(_, args, kwargs):
        return args[:1], {"closure": lambda: (args[1](), optimizer.param_groups[0]["params"][0].grad.neg_())[0]}

    step(closure)
    if not hasattr(optimizer, "handle"):  # It counts from the next step, as does one that a callback registers.
        optimizer.handle = optimizer.register_step_pre_hook(hook)


@pytest.mark.parametrize("around", [skips, edits_gradients, steps_twice, edits_in_a_later_hook])
@pytest.mark.parametrize(("size", "options"), [(1, ON_DEVICE), (1, ROOMY), (2, CROWDED)])
def test_a_wrapper_decides_what_the_step_sees(ranks, size, options, around):
    assert_matches_ddp(ranks(size), partial(fit_quietly, partial(_wrapped, around)), options, **SHORT)


def _fit_with_a_patched_class(trainer):
    ADAMW([torch.zeros(1)])
    with patch.object(optim.AdamW, "step", lambda *args, step=optim.AdamW.step, **kwargs: step(*args, **kwargs)):
        fit_quietly(ADAMW, trainer)


def test_hooks_that_run_twice_make_one_update(ranks):
    assert_matches_ddp(ranks(1), _fit_with_a_patched_class, CROWDED, **SHORT)


def test_a_subclass_is_fused_unless_it_changes_the_step():
    def recipe(**members):
        subclass = type("Leaf", (type("Middle", (optim.AdamW,), members),), {})
        return recipe_for(subclass([torch.zeros(1)]))

    for fused in recipe(), recipe(describe=lambda self: "", state_dict=lambda self: {}):
        assert not fused.is_overridden
    assert recipe(step=lambda self, closure=None: None).is_overridden
    assert recipe(step=wraps(lambda: None)(lambda self: None)).is_overridden
    assert recipe(_init_group=lambda *_: False) is None


class CallsTheInheritedStep(optim.AdamW):
    """It edits before and after, and every third time does not call."""

    calls = 0

    def step(self, closure):
        loss, (first, *_) = closure(), self.param_groups[0]["params"]
        self.calls += 1
        with torch.no_grad():
            first.grad.add_(first, alpha=0.1)
            if self.calls % 3:
                super().step()
                self.state[first]["exp_avg"].mul_(0.9)
            first.sub_(first.grad, alpha=0.01)
        return loss


class PassesItsClosureOn(optim.SGD):
    def step(self, closure):
        return optim.SGD.step(self, closure)


class HoldsItsState(optim.Adagrad):
    def step(self, closure):
        held = self.state[self.param_groups[0]["params"][0]]["sum"]
        loss = super().step(closure)
        held.mul_(0.5)
        return loss


class BorrowsOnlyAHelper(optim.AdamW):
    def step(self, closure):
        loss, parameters, gradients = closure(), [], []
        with torch.no_grad():
            for group in self.param_groups:
                self._init_group(group, parameters, gradients, [], [], [], [])
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.sub_(gradient, alpha=0.1)
        return loss


def _two_groups(cls, parameters):
    first, *others = parameters
    return cls(
        [{"params": others}, {"params": [first], "amsgrad": True}],
        lr=0.02,
        **({} if cls is PassesItsClosureOn else {"eps": 1e-2}),
    )


def _seen_and_fused_steps(cls, options):
    with patch.object(FusedStep, "step", autospec=True, side_effect=FusedStep.step) as step:
        return observe(partial(fit_quietly, partial(_two_groups, cls)), options, **SHORT), step.call_count


@pytest.mark.parametrize(
    ("cls", "fused"), [(CallsTheInheritedStep, 4), (PassesItsClosureOn, 5), (HoldsItsState, 5), (BorrowsOnlyAHelper, 0)]
)
@pytest.mark.parametrize(("size", "options"), [(1, ON_DEVICE), (1, ROOMY), (2, {})])
def test_a_subclass_is_fused_where_it_calls_the_inherited_step(ranks, size, options, cls, fused):
    seen, counts = zip(*ranks(size).run(_seen_and_fused_steps, cls, options), strict=True)
    assert_same([wanted for wanted, _ in ranks(size).run(_seen_and_fused_steps, cls, DDP)], seen)
    assert counts == (fused,) * size


def _told(make):
    with patch("lightning_zero3.plugins.strategy.rank_zero_info") as tell:
        observe(partial(fit_quietly, make), {}, max_steps=2, limit_val_batches=0)
    return [text for (text,), _ in tell.call_args_list if "step" in text]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (ADAMW, "fuses AdamW's step."),
        (optim.NAdam, "no kernel for NAdam"),
        (partial(_two_groups, CallsTheInheritedStep), "inherits. No kernel covers the options of groups [1]"),
    ],
)
def test_the_log_says_once_which_route_is_taken(ranks, make, words):
    ((text,),) = ranks(1).run(_told, make)
    assert words in text


class Momentum(optim.Optimizer):
    """A subclass says how its state is made, and how it decays."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.parameters = self.param_groups[0]["params"]

    def step(self, closure):
        loss = closure()
        with torch.no_grad():
            if not self.state:
                self.state.update((p, {"m": m}) for p, m in zip(self.parameters, self.make(), strict=True))
            self.decay()
            for parameter in self.parameters:
                parameter.add_(self.state[parameter]["m"].add_(parameter.grad).float(), alpha=-0.1)
        return loss

    def make(self):
        return [torch.zeros(p.shape, device=p.device) for p in self.parameters]

    def decay(self):
        for state in self.state.values():
            state["m"].mul_(0.5)


class InOneBuffer(Momentum):
    def make(self):
        self.flat = torch.cat([each.flatten() for each in super().make()])
        return map(torch.Tensor.view_as, self.flat.split([p.numel() for p in self.parameters]), super().make())

    def decay(self):
        self.flat.mul_(0.5)


class InASecondList(Momentum):
    def make(self):
        self.moments = super().make()
        return self.moments

    def decay(self):
        torch._foreach_mul_(self.moments, 0.5)


class Halving(torch.Tensor):
    def halve(self):
        self.mul_(0.5)

    __torch_function__ = torch._C._disabled_torch_function_impl


class InASubclass(Momentum):
    def make(self):
        return [each.as_subclass(Halving) for each in super().make()]

    def decay(self):
        for state in self.state.values():
            state["m"].halve()


class BesideAViewOfTheWeight(Momentum):
    def decay(self):
        for parameter, state in self.state.items():
            state["m"].mul_(0.5).add_(state.setdefault("weight", parameter.detach()), alpha=0.1)


class InSixteenBits(Momentum):
    def make(self):
        return [torch.zeros_like(self.parameters[0], dtype=torch.bfloat16), *(m.bfloat16() for m in super().make()[1:])]


@pytest.mark.filterwarnings("ignore:.*neither sharded nor offloaded")
@pytest.mark.parametrize("make", [InOneBuffer, InASecondList, InASubclass, BesideAViewOfTheWeight])
@pytest.mark.parametrize(("size", "options"), [(1, ON_DEVICE), (1, ROOMY), (2, CROWDED)])
def test_state_keeps_its_links(ranks, size, options, make):
    assert_matches_ddp(ranks(size), partial(fit_quietly, make), options, **SHORT)


def _dtypes_of_state():
    (trainer := make_trainer(CROWDED, precision="bf16-true", max_steps=3)).fit(Optimized(InSixteenBits))
    return {(type(state["m"]), state["m"].dtype) for state in trainer.optimizers[0].state.values()}


def test_state_keeps_a_dtype_that_its_step_chose(ranks):
    assert ranks(1).run(_dtypes_of_state) == [{(ShardedTensor, torch.bfloat16)}]


class RestoresSixteenBits(InSixteenBits):
    def decay(self):
        for parameter, state in self.state.items():
            state["m"].lerp_(parameter.grad.bfloat16(), 0.5)

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        for state in self.state.values():
            state["m"] = state["m"].bfloat16()


def _fit_and_resume(trainer):
    (first := trainer(max_steps=2)).fit(Optimized(RestoresSixteenBits))
    first.save_checkpoint(path := f"{first.default_root_dir}/a.ckpt")
    trainer(max_steps=4).fit(Optimized(RestoresSixteenBits), ckpt_path=path)


@pytest.mark.parametrize(("size", "options"), [(1, ON_DEVICE), (1, ROOMY), (2, CROWDED)])
def test_state_keeps_a_dtype_that_its_loader_chose(ranks, size, options):
    assert_matches_ddp(ranks(size), _fit_and_resume, options, precision="bf16-true", tolerance=2e-2, **SHORT)


class LooksAhead(Momentum):
    """Its constructor copies the weights."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.slow = [parameter.detach().clone() for parameter in self.parameters]
        for parameter, slow in zip(self.parameters, self.slow, strict=True):
            self.state[parameter] = {"slow": slow, "m": torch.zeros_like(parameter)}

    def decay(self):
        super().decay()
        torch._foreach_lerp_(self.parameters, self.slow, 0.5)
        torch._foreach_copy_([state["slow"] for state in self.state.values()], self.parameters)


@pytest.mark.parametrize(("size", "options"), [(1, ON_DEVICE), (1, ROOMY), (2, CROWDED)])
def test_state_from_the_constructor_suits_the_masters(ranks, size, options):
    main = partial(fit_quietly, LooksAhead)
    assert_matches_ddp(ranks(size), main, options, precision="bf16-true", tolerance=2e-2, **SHORT)


class Compiled(Momentum):
    def decay(self):
        torch.compile(_decay, backend="aot_eager", fullgraph=True)([(p.detach(), p.grad) for p in self.parameters])


def _decay(pairs):
    for weight, gradient in pairs:
        weight.copy_(weight - 0.1 * gradient.tanh())


def test_a_step_may_call_compiled_code(ranks):
    assert_matches_ddp(ranks(1), partial(fit_quietly, Compiled), CROWDED, **SHORT)


class RankZeroKeepsOne(Momentum):
    def make(self):
        moments = super().make()
        self.kept = moments[0] if torch.distributed.get_rank() == 0 else None
        return moments


def _sharded_and_warned(make):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (trainer := make_trainer(CROWDED, max_steps=2)).fit(Optimized(make))
    sharded = [isinstance(state["m"], ShardedTensor) for state in trainer.optimizers[0].state.values()]
    return sharded, any("neither sharded nor offloaded" in str(each.message) for each in caught)


def test_only_state_with_another_owner_on_some_rank_stays_whole(ranks):
    assert ranks(2).run(_sharded_and_warned, Momentum) == [([True] * 4, False)] * 2
    assert ranks(2).run(_sharded_and_warned, RankZeroKeepsOne) == [([False, True, True, True], True)] * 2


class Averaging(optim.SGD):
    """As a schedule-free optimizer, it moves the weights towards its state and back outside its step."""

    def step(self, closure):
        loss = super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("start", parameter.detach().clone())
        return loss

    @torch.no_grad()
    def move(self, weight):
        for parameter, state in self.state.items():
            (parameter if parameter.ndim > 1 else parameter.data).lerp_(state["start"].to(parameter.device), weight)


class ValidatesElsewhere(Program):
    def extend(self):
        self.scale = torch.nn.Parameter(torch.tensor(1.0))

    def forward(self, inputs):
        return self.scale * super().forward(inputs)

    @classmethod
    def main(cls, trainer):
        (trainer := trainer()).fit(model := cls())
        del trainer.optimizers[0].state[model.scale]  # Now neither it nor its state is sharded.
        trainer.optimizers[0].move(1.0)
        see("start", model.net[0].weight)

    def configure_optimizers(self):
        return Averaging(self.parameters(), 0.3)

    def on_validation_start(self):
        self.optimizers().optimizer.move(0.5)

    def on_validation_end(self):
        self.optimizers().optimizer.move(-1.0)


@pytest.mark.parametrize(("size", "options"), [(1, ON_DEVICE), (1, ROOMY), (2, CROWDED)])
def test_16_bit_weights_mix_with_state_outside_the_step(ranks, size, options):
    assert_matches_ddp(ranks(size), ValidatesElsewhere.main, options, precision="bf16-true", tolerance=2e-2)


class AssignsGradients(Momentum):
    def decay(self):
        for parameter in self.parameters:
            parameter.grad = parameter.grad / 2


class KeepsGradients(Momentum):
    """Backward adds to tensors of its own."""

    has_assigned = False

    def __init__(self, parameters):
        super().__init__(parameters)
        self.gradients = [torch.zeros(p.shape, dtype=p.dtype, device=p.device) for p in self.parameters]

    def gradient_for(self, number, parameter):
        return self.gradients[number].copy_(parameter.grad)

    def zero_grad(self):
        for gradient in self.gradients:
            gradient.zero_()

    def decay(self):
        super().decay()
        if not self.has_assigned:
            self.gradients, self.has_assigned = [self.gradient_for(*each) for each in enumerate(self.parameters)], True
            for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
                parameter.grad = gradient


@pytest.mark.parametrize("optimizer", [AssignsGradients, KeepsGradients])
@pytest.mark.parametrize("options", [ON_DEVICE, ROOMY, CROWDED])
def test_a_step_may_assign_to_the_gradient_of_a_16_bit_weight(ranks, options, optimizer):
    main = partial(fit_quietly, optimizer)
    assert_matches_ddp(ranks(1), main, options, precision="bf16-true", tolerance=2e-2, **SHORT)


class KeepsWideGradients(KeepsGradients):
    def gradient_for(self, number, parameter):
        return parameter.grad * 1


class KeepsShardedGradients(KeepsGradients):
    def gradient_for(self, number, parameter):
        return parameter.grad.clone()


@pytest.mark.parametrize(
    ("optimizer", "precision"), [(KeepsWideGradients, "bf16-true"), (KeepsShardedGradients, "32-true")]
)
@pytest.mark.parametrize("options", [ON_DEVICE, ROOMY])
def test_a_kept_gradient_that_backward_would_miss_is_refused(ranks, options, optimizer, precision):
    main = partial(fit_quietly, optimizer)
    ((_, failure),) = ranks(1).outcomes(observe, main, options, precision=precision, **SHORT)
    assert "backward would add to a copy" in failure


def _eight_bit_adamw(parameters):
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(parameters, 0.02, eps=1e-2, min_8bit_size=64)


@pytest.mark.parametrize(("size", "options"), [(1, ON_DEVICE), (1, ROOMY), (2, CROWDED)])
def test_the_eight_bit_adamw_of_bitsandbytes(ranks, size, options):
    assert_matches_ddp(ranks(size), partial(fit_quietly, _eight_bit_adamw), options, **SHORT)
