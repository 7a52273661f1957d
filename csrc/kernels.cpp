// The loops, written once over a lane type. ops/reference.py is their torch reference, with the same names.
#include "kernels.h"

#include <type_traits>

#include "compact.h"
#include "lanes.h"
#include "rules.h"

#if defined(__SSE__)
#include <xmmintrin.h>
#endif

namespace zero3 {
namespace {

// The moments of a weight that gets zero gradients decay into subnormals and stay there, and x86 multiplies those
// in microcode. Flushing them changes no value by more than 1.2e-38.
struct FlushSubnormals {
#if defined(__SSE__)
  static constexpr unsigned kFlushResultsAndInputs = 0x8040;
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | kFlushResultsAndInputs); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

// Calls `body` with the dtype as a compile-time constant.
template <class Body>
auto with_dtype(Dtype dtype, Body body) {
  if (dtype == Dtype::kBFloat16) return body(std::integral_constant<Dtype, Dtype::kBFloat16>{});
  if (dtype == Dtype::kFloat16) return body(std::integral_constant<Dtype, Dtype::kFloat16>{});
  return body(std::integral_constant<Dtype, Dtype::kFloat32>{});
}

template <class Body>
void with_rule(Rule rule, Body body) {
  if (rule == Rule::kAdam) body(std::integral_constant<Rule, Rule::kAdam>{});
  if (rule == Rule::kSgd) body(std::integral_constant<Rule, Rule::kSgd>{});
  if (rule == Rule::kAdagrad) body(std::integral_constant<Rule, Rule::kAdagrad>{});
  if (rule == Rule::kRmsProp) body(std::integral_constant<Rule, Rule::kRmsProp>{});
  if (rule == Rule::kLion) body(std::integral_constant<Rule, Rule::kLion>{});
}

template <class Lanes, Dtype kDtype>
auto load_input(const Input& input, int64_t i) {
  if constexpr (kDtype == Dtype::kBFloat16) return Lanes::load_bf16(static_cast<const uint16_t*>(input.data) + i);
  if constexpr (kDtype == Dtype::kFloat16) return Lanes::load_fp16(static_cast<const uint16_t*>(input.data) + i);
  if constexpr (kDtype == Dtype::kFloat32) return Lanes::load(static_cast<const float*>(input.data) + i);
}

// As `Master.value` in ops/master.py.
template <class Lanes, Dtype kDtype>
auto load_master(const Master& master, int64_t i) {
  if constexpr (kDtype == Dtype::kBFloat16) {
    return Lanes::load_split(static_cast<uint16_t*>(master.weight) + i, static_cast<int16_t*>(master.rest) + i);
  } else if constexpr (kDtype == Dtype::kFloat16) {
    const auto weight = Lanes::load_fp16(static_cast<uint16_t*>(master.weight) + i);
    const auto rest = Lanes::load(static_cast<float*>(master.rest) + i);
    uint16_t rounded[Lanes::kWidth];
    Lanes::store_fp16(rounded, rest);
    return Lanes::if_equal(Lanes::load_fp16(rounded), weight, rest, weight);
  } else {
    return Lanes::load(static_cast<float*>(master.weight) + i);
  }
}

template <class Lanes, Dtype kDtype>
void store_master(const Master& master, int64_t i, typename Lanes::Floats value) {
  if constexpr (kDtype == Dtype::kBFloat16) {
    Lanes::store_split(static_cast<uint16_t*>(master.weight) + i, static_cast<int16_t*>(master.rest) + i, value);
  } else if constexpr (kDtype == Dtype::kFloat16) {
    Lanes::store_fp16(static_cast<uint16_t*>(master.weight) + i, value);
    Lanes::store(static_cast<float*>(master.rest) + i, value);
  } else {
    Lanes::store(static_cast<float*>(master.weight) + i, value);
  }
}

// The hardware's prefetcher starts anew at each 4 kB page. Asking ahead gained 5 to 10% on a 16-core Xeon.
// On an EPYC with only AVX2, asking as far ahead was 8% slower than asking a quarter as far.
template <Dtype kDtype>
void prefetch(const void* data, int64_t i) {
  constexpr int64_t kAheadNumel = Wide::kWidth == 16 ? 1024 : 256, kItemBytes = kDtype == Dtype::kFloat32 ? 4 : 2;
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(data) + (i + kAheadNumel) * kItemBytes), 0, 2);
}

// The loops take their arguments by value: stores cannot alias a local, so the constants stay in registers.
template <class Lanes, Rule kRule, Dtype kWeight, Dtype kGrad>
void update_loop(const UpdateArgs args, int64_t begin, int64_t end) {
  const Step step = args.step;
  const bool has_master = args.master.weight != nullptr;
  for (int64_t i = begin; i < end; i += Lanes::kWidth) {
    if constexpr (Lanes::kWidth > 1) {
      if (has_master) prefetch<kWeight>(args.master.weight, i);
      if (has_master && kWeight == Dtype::kBFloat16) prefetch<kWeight>(args.master.rest, i);
      if (has_master && kWeight == Dtype::kFloat16) prefetch<Dtype::kFloat32>(args.master.rest, i);
      prefetch<kGrad>(args.grad.data, i);
    }
    const auto weight = has_master ? load_master<Lanes, kWeight>(args.master, i) : typename Lanes::Floats{};
    auto grad = Lanes::clamp(load_input<Lanes, kGrad>(args.grad, i) * step.grad_scale, step.grad_bound);
    if (step.l2 != 0) grad += weight * step.l2;
    typename Lanes::Floats state[kMostStates]{};
#pragma GCC unroll 3
    for (int k = 0; k < kMostStates; ++k) {
      if (args.state[k].data == nullptr) continue;
      if constexpr (Lanes::kWidth > 1) prefetch<Dtype::kFloat32>(args.state[k].data, i);
      state[k] = Lanes::load(static_cast<float*>(args.state[k].data) + i);
    }
    const auto change = Rules<Lanes>::template apply<kRule>(grad, state, step.constants);
#pragma GCC unroll 3
    for (int k = 0; k < kMostStates; ++k) {
      float* const stored = static_cast<float*>(args.state[k].data);
      if (args.stores_state && stored != nullptr) Lanes::store(stored + i, state[k]);
    }
    if (has_master) store_master<Lanes, kWeight>(args.master, i, weight * step.shrink - change);
  }
}

template <class Lanes, Dtype kTotal, Dtype kValue>
double accumulate_loop(const AccumulateArgs args, int64_t begin, int64_t end) {
  constexpr int64_t kRun = 64 * Lanes::kWidth;  // Squares are summed in fp32 for this long, then in fp64.
  double squares = 0;
  for (int64_t run = begin; run < end; run += kRun) {
    typename Lanes::Floats run_squares{};
    for (int64_t i = run; i < end && i < run + kRun; i += Lanes::kWidth) {
      if constexpr (Lanes::kWidth > 1) {
        prefetch<kTotal>(args.total, i);
        prefetch<kValue>(args.value.data, i);
      }
      auto total = load_input<Lanes, kValue>(args.value, i) * args.scale;
      if (!args.overwrite) total += load_input<Lanes, kTotal>({args.total, kTotal}, i);
      if constexpr (kTotal == Dtype::kBFloat16) {
        int16_t zeros[Lanes::kWidth];
        total = Lanes::round_bf16(total);
        Lanes::store_split(static_cast<uint16_t*>(args.total) + i, zeros, total);
      } else {
        Lanes::store(static_cast<float*>(args.total) + i, total);
      }
      run_squares += total * total;
    }
    squares += Lanes::sum(run_squares);
  }
  return squares;
}

int64_t tail_of(int64_t begin, int64_t end) { return end - (end - begin) % Wide::kWidth; }

void update_in_fp32(const UpdateArgs& args, int64_t begin, int64_t end) {
  with_rule(args.step.rule, [&](auto rule) {
    with_dtype(args.master.dtype, [&](auto weight) {
      with_dtype(args.grad.dtype, [&](auto grad) {
        constexpr Rule kRule = decltype(rule)::value;
        constexpr Dtype kWeight = decltype(weight)::value, kGrad = decltype(grad)::value;
        update_loop<Wide, kRule, kWeight, kGrad>(args, begin, tail_of(begin, end));
        update_loop<Scalar, kRule, kWeight, kGrad>(args, tail_of(begin, end), end);
      });
    });
  });
}

template <class T>
T* advanced(T* data, int64_t nbytes) {
  return data == nullptr ? nullptr : reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(data) + nbytes);
}

// Decodes a run of the state into the L1 cache, updates that, and encodes it again.
void update_compact(const UpdateArgs& args, int64_t begin, int64_t end) {
  constexpr int kRun = 8 * kStateBlock;
  const int32_t seed = args.step.seed;
  const CompactState compact[kMostStates]{{args.state[0], seed, 0}, {args.state[1], seed, 1}, {args.state[2], seed, 2}};
  const auto item_bytes = [](Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; };
  alignas(64) float values[kMostStates][kRun];
  for (int64_t first = begin; first < end; first += kRun) {
    const int numel = end - first < kRun ? end - first : kRun;
    UpdateArgs run = args;
    run.master.weight = advanced(args.master.weight, first * item_bytes(args.master.dtype));
    run.master.rest = advanced(args.master.rest, first * (args.master.dtype == Dtype::kFloat16 ? 4 : 2));
    run.grad.data = advanced(args.grad.data, first * item_bytes(args.grad.dtype));
    for (int k = 0; k < kMostStates; ++k) {
      if (args.state[k].data == nullptr) continue;
      compact[k].decode(first, numel, values[k]);
      run.state[k] = {values[k], Format::kFloat32};
    }
    update_in_fp32(run, 0, numel);
    for (int k = 0; k < kMostStates; ++k) {
      if (args.stores_state && args.state[k].data != nullptr) compact[k].encode(first, numel, values[k]);
    }
  }
}

void update(const UpdateArgs& args, int64_t begin, int64_t end) {
  [[maybe_unused]] const FlushSubnormals flush;
  (args.state[0].format == Format::kFloat32 ? update_in_fp32 : update_compact)(args, begin, end);
}

template <Dtype kTotal>
double accumulate_into(const AccumulateArgs& args, int64_t begin, int64_t end) {
  return with_dtype(args.value.dtype, [&](auto value) {
    constexpr Dtype kValue = decltype(value)::value;
    return accumulate_loop<Wide, kTotal, kValue>(args, begin, tail_of(begin, end)) +
           accumulate_loop<Scalar, kTotal, kValue>(args, tail_of(begin, end), end);
  });
}

double accumulate(const AccumulateArgs& args, int64_t begin, int64_t end) {
  if (args.total_dtype == Dtype::kBFloat16) return accumulate_into<Dtype::kBFloat16>(args, begin, end);
  return accumulate_into<Dtype::kFloat32>(args, begin, end);
}

}  // namespace

const Kernels ZERO3_KERNELS{update, accumulate};

}  // namespace zero3
