// Each optimizer's rule, over a lane type: it advances `state` and returns what to take from the weight.
// See Note [The kernel frame] in ops/rules.py. ops/reference.py has the same rules under the same names.
#pragma once

#include <array>

#include "kernels.h"

namespace zero3 {
namespace {

template <class Lanes>
struct Rules {
  using Floats = typename Lanes::Floats;
  using Constants = std::array<float, kMostConstants>;

  static Floats adam(Floats grad, Floats* state, const Constants& constants) {
    const auto [one_minus_beta1, beta2, one_minus_beta2, root_correction, eps, step_size] = constants;
    Floats &exp_avg = state[0], &exp_avg_sq = state[1];
    exp_avg += (grad - exp_avg) * one_minus_beta1;
    exp_avg_sq = exp_avg_sq * beta2 + grad * one_minus_beta2 * grad;
    return exp_avg * step_size / (Lanes::sqrt(exp_avg_sq) * root_correction + eps);
  }

  static Floats sgd(Floats grad, Floats* state, const Constants& constants) {
    const float momentum = constants[0], grad_share = constants[1], nesterov = constants[2], lr = constants[3];
    Floats& buffer = state[0];
    buffer = buffer * momentum + grad * grad_share;
    return nesterov != 0 ? (grad + buffer * momentum) * lr : buffer * lr;
  }

  static Floats adagrad(Floats grad, Floats* state, const Constants& constants) {
    const float eps = constants[0], step_size = constants[1];
    Floats& squares = state[0];
    squares += grad * grad;
    return grad * step_size / (Lanes::sqrt(squares) + eps);
  }

  static Floats rmsprop(Floats grad, Floats* state, const Constants& constants) {
    const auto [alpha, one_minus_alpha, centering, eps, momentum, lr] = constants;
    Floats &square_avg = state[0], &buffer = state[1], &grad_avg = state[2];
    square_avg = square_avg * alpha + grad * one_minus_alpha * grad;
    grad_avg += (grad - grad_avg) * centering;
    buffer = buffer * momentum + grad / (Lanes::sqrt(square_avg - grad_avg * grad_avg) + eps);
    return buffer * lr;
  }

  static Floats lion(Floats grad, Floats* state, const Constants& constants) {
    const auto [beta1, one_minus_beta1, beta2, one_minus_beta2, lr, sign_of_zero] = constants;
    Floats& exp_avg = state[0];
    const Floats direction = Lanes::sign(exp_avg * beta1 + grad * one_minus_beta1);
    exp_avg = exp_avg * beta2 + grad * one_minus_beta2;
    return (direction + (1.0f - direction * direction) * sign_of_zero) * lr;
  }

  template <Rule kRule>
  static Floats apply(Floats grad, Floats* state, const Constants& constants) {
    if constexpr (kRule == Rule::kAdam) return adam(grad, state, constants);
    if constexpr (kRule == Rule::kSgd) return sgd(grad, state, constants);
    if constexpr (kRule == Rule::kAdagrad) return adagrad(grad, state, constants);
    if constexpr (kRule == Rule::kRmsProp) return rmsprop(grad, state, constants);
    if constexpr (kRule == Rule::kLion) return lion(grad, state, constants);
  }
};

}  // namespace
}  // namespace zero3
