"""Random sequences of PyTorch's calls give the same on a job as on a plain model."""

import copy
import random

import pytest
import torch
import twins
from test_gradients import CHANGES
from torch import nn, optim
from twins import IDS, STYLES, Side, assert_same

CALLS = 250
ADAGRAD = {"eps": 0.1, "initial_accumulator_value": 0.1}


class Script:
    """Each public method is a call, which gets a number that both sides share."""

    def __init__(self, side):
        self._side, self._model, self._optimizer = side, side.model, side.optimizer
        self._scheduler = optim.lr_scheduler.CosineAnnealingLR(side.optimizer, 7, 0.01)
        self._scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        self._states, self._copies = [], []
        side.train(0)

    def backward(self, number):
        if (loss := twins.loss(self._model, number)).requires_grad:
            loss.backward()

    def step(self, number):
        self.backward(number)
        nn.utils.clip_grad_norm_(self._model.parameters(), 2)
        self._side.step()

    def scaled_step(self, number):
        self._optimizer.zero_grad()
        self._model.requires_grad_(True)
        overflow = 1e36 if number % 3 == 0 else 1
        self._scaler.scale(twins.loss(self._model, number) * overflow * overflow).backward()
        self._scaler.step(self._optimizer)
        self._side.end_step()
        self._scaler.update()
        self._optimizer.zero_grad()
        return self._scaler.get_scale()

    def discard(self, number):
        owners = self._model, self._optimizer, self._model.users, self._model.top
        owners[number % 4].zero_grad(set_to_none=number % 3 > 0)

    def clip(self, number):
        if number % 2:
            return nn.utils.clip_grad_norm_(
                self._model.parameters(), 0.3, [1, 2, "inf"][number % 3]
            )
        if any(it.grad is not None for it in self._model.parameters()):
            nn.utils.clip_grad_value_(self._model.parameters(), 0.1)

    def change_gradient(self, number):
        if self._model.users.weight.grad is not None:
            list(CHANGES.values())[number % len(CHANGES)](self._model.users.weight)

    def freeze(self, number):
        [self._model, self._model.users, self._model.top][number % 3].requires_grad_(number % 5 > 1)

    def set_mode(self, number):
        self._model.train(number % 2 == 0)

    def schedule(self, number):
        self._scheduler.step()

    def change_weights(self, number):
        self._model.top[1].weight.data.mul_(0.9)
        self._model.users.weight.data[number % IDS] = number % 7 / 7

    def keep_state(self, number):
        self._states.append(copy.deepcopy([self._model.state_dict(), self._optimizer.state_dict()]))

    def load_state(self, number):
        if self._states:
            model, optimizer = copy.deepcopy(self._states[number % len(self._states)])
            self._model.load_state_dict(model)
            if number % 2:
                self._optimizer.load_state_dict(optimizer)

    def copy_model(self, number):
        self._copies.append(copy.deepcopy(self._model))
        return twins.values(self._copies[number % len(self._copies)])


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("seed", range(4))
def test_random_calls_give_what_plain_pytorch_does(join, style, seed):
    plugin, kind, named = [("sgd", optim.SGD, {}), ("adagrad", optim.Adagrad, ADAGRAD)][seed % 2]
    job = join(twins.settings(plugin, **named))
    sides = Side(job, style, kind, **named), Side(kind=kind, **named)
    scripts, draw = list(map(Script, sides)), random.Random(seed)
    calls = [name for name in vars(Script) if not name.startswith("_")] + ["step", "backward"] * 2
    for _ in range(CALLS):
        name, number = draw.choice(calls), draw.randrange(10_000)
        print(name, number)
        assert_same(*(getattr(it, name)(number) for it in scripts))
        assert_same(*(twins.values(it.model) for it in sides))
    for script in scripts:
        script.step(0)
    assert_same(twins.exported(job.save()), twins.values(sides[1].model))
