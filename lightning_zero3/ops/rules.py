"""The fused optimizers: their hyperparameters, and the constants that one step's kernel gets.

Note [The kernel frame]
Every optimizer's kernel is the same loop around one rule:

    grad = clamp(grad * grad_scale, grad_bound) + weight * l2
    weight = weight * shrink - rule(grad, state, *constants)

The rule also advances up to three tensors of state. One that is None reads as zero and is not stored. Each rule is
written three times under the same names: in reference.py, in gpu.py and in csrc/rules.h.
"""

import math
from typing import NamedTuple, Protocol

MOST_STATES, MOST_CONSTANTS = 3, 6
SQUARES = {"exp_avg_sq", "square_avg", "sum"}  # The keys of state that is never negative.


class Step(NamedTuple):
    rule: str
    constants: tuple[float, ...]
    l2: float = 0.0
    shrink: float = 1.0
    grad_scale: float = 1.0
    grad_bound: float = math.inf
    seed: int = 0  # For the rounding of compact state.

    @property
    def numbers(self) -> tuple[float, ...]:
        """The kernel's scalar arguments: the four that all rules share, then this rule's constants, padded."""
        padding = (0.0,) * (MOST_CONSTANTS - len(self.constants))
        return tuple(map(float, (self.grad_scale, self.grad_bound, self.l2, self.shrink, *self.constants, *padding)))


class Hyperparameters(Protocol):
    """The hyperparameters of one parameter group."""

    @property
    def keys(self) -> tuple[str | None, ...]:
        """The names of the rule's state in `optimizer.state`."""

    def step(self, count: float) -> Step:
        """The constants of step number `count`, which starts at 1."""


class Adam(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    bias_correction: bool = True

    @property
    def keys(self) -> tuple[str | None, ...]:
        return "exp_avg", "exp_avg_sq"

    def step(self, count: float) -> Step:
        root_correction, step_size = 1.0, self.lr
        if self.bias_correction:
            root_correction, step_size = (1 - self.beta2**count) ** -0.5, self.lr / (1 - self.beta1**count)
        constants = 1 - self.beta1, self.beta2, 1 - self.beta2, root_correction, self.eps, step_size
        if self.decoupled:
            return Step("adam", constants, shrink=1 - self.lr * self.weight_decay)
        return Step("adam", constants, l2=self.weight_decay)


class Sgd(NamedTuple):
    lr: float
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool

    @property
    def keys(self) -> tuple[str | None, ...]:
        return ("momentum_buffer" if self.momentum else None,)

    def step(self, count: float) -> Step:
        grad_share = 1 - self.dampening if self.momentum and count > 1 else 1.0  # Momentum starts as the gradient.
        return Step("sgd", (self.momentum, grad_share, self.nesterov, self.lr), l2=self.weight_decay)


class Adagrad(NamedTuple):
    lr: float
    lr_decay: float
    eps: float
    weight_decay: float
    key: str = "sum"

    @property
    def keys(self) -> tuple[str | None, ...]:
        return (self.key,)

    def step(self, count: float) -> Step:
        return Step("adagrad", (self.eps, self.lr / (1 + (count - 1) * self.lr_decay)), l2=self.weight_decay)


class RmsProp(NamedTuple):
    lr: float
    alpha: float
    eps: float
    momentum: float
    weight_decay: float
    centered: bool

    @property
    def keys(self) -> tuple[str | None, ...]:
        return "square_avg", "momentum_buffer" if self.momentum else None, "grad_avg" if self.centered else None

    def step(self, count: float) -> Step:
        centering = 1 - self.alpha if self.centered else 0.0
        constants = self.alpha, 1 - self.alpha, centering, self.eps, self.momentum, self.lr
        return Step("rmsprop", constants, l2=self.weight_decay)


class Lion(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    sign_of_zero: float = 0.0

    @property
    def keys(self) -> tuple[str | None, ...]:
        return ("exp_avg",)

    def step(self, count: float) -> Step:
        constants = self.beta1, 1 - self.beta1, self.beta2, 1 - self.beta2, self.lr, self.sign_of_zero
        return Step("lion", constants, shrink=1 - self.lr * self.weight_decay)


class Lamb(NamedTuple):
    """Adam's uncorrected direction, decay included, scaled by a trust ratio that is each parameter's own.

    So it takes two passes: `direction` to find the norms, then the step.
    """

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    min_trust: float
    max_trust: float
    bias_correction: bool

    @property
    def keys(self) -> tuple[str | None, ...]:
        return "exp_avg", "exp_avg_sq"

    @property
    def direction(self) -> Step:
        """The step that advances the moments and overwrites a copy of the weight with the update's direction."""
        return self._adam(-1.0)._replace(shrink=self.weight_decay)

    def step_size(self, count: float) -> float:
        return self.lr * math.sqrt(1 - self.beta2**count) / (1 - self.beta1**count) if self.bias_correction else self.lr

    def trusting(self, weight_norm: float, direction_norm: float) -> "Lamb":
        """Return these hyperparameters with the rate multiplied by the trust ratio."""
        if weight_norm == 0 or direction_norm == 0:
            return self
        return self._replace(lr=self.lr * max(min(weight_norm / direction_norm, self.max_trust), self.min_trust))

    def step(self, count: float) -> Step:
        step_size = self.step_size(count)
        return self._adam(step_size)._replace(shrink=1 - step_size * self.weight_decay)

    def _adam(self, step_size: float) -> Step:
        return Step("adam", (1 - self.beta1, self.beta2, 1 - self.beta2, 1.0, self.eps, step_size))


class Muon(NamedTuple):
    """Two passes of SGD's rule, with the orthogonalisation of each matrix between them."""

    lr: float
    momentum: float
    weight_decay: float
    eps: float
    nesterov: bool
    coefficients: tuple[float, ...]  # Of the Newton-Schulz iteration.
    iterations: int
    adjustment: str | None  # Of the rate, to a matrix's shape.

    @property
    def keys(self) -> tuple[str | None, ...]:
        return ("momentum_buffer",)

    def step(self, count: float) -> Step:
        """The first pass. For a gradient scaled by `1 - momentum`, it turns a weight of zeros into the direction."""
        return Step("sgd", (self.momentum, 1.0, self.nesterov, -1.0))

    def descent(self, adjusted_lr: float) -> Step:
        """The second pass, whose gradient is the orthogonalised direction."""
        return Step("sgd", (0.0, 1.0, False, adjusted_lr), shrink=1 - self.lr * self.weight_decay)
