// The CPU kernels: plain functions on pointers, over the elements [begin, end). They keep no state.
#pragma once

#include <array>
#include <cstdint>

namespace zero3 {

enum class Dtype { kFloat32, kBFloat16, kFloat16 };

struct Input {
  const void* data;
  Dtype dtype;
};

// An fp32 master. What `rest` holds follows from the weight's dtype:
// nothing for fp32, the signed low 16 bits for bf16, and the whole fp32 value for fp16.
struct Master {
  void* weight;
  void* rest;
  Dtype dtype;
};

enum class Format { kFloat32, kBFloat16, kInt8, kUInt8 };

struct State {
  void* data;  // Null for what the optimizer does not keep.
  Format format;
};

constexpr int kMostStates = 3, kMostConstants = 6;

enum class Rule { kAdam, kSgd, kAdagrad, kRmsProp, kLion };

// As `Step` in ops/rules.py.
struct Step {
  Rule rule;
  float grad_scale, grad_bound, l2, shrink;
  std::array<float, kMostConstants> constants;
  int32_t seed;
};

struct UpdateArgs {
  Master master;                         // Null if only the state is advanced.
  std::array<State, kMostStates> state;  // All fp32, or all compact.
  bool stores_state;
  Input grad;
  Step step;
};

struct AccumulateArgs {
  void* total;
  Dtype total_dtype;  // fp32 or bf16.
  Input value;
  float scale;
  bool overwrite;
};

struct Kernels {
  void (*update)(const UpdateArgs&, int64_t begin, int64_t end);
  double (*accumulate)(const AccumulateArgs&, int64_t begin, int64_t end);  // Returns the total's sum of squares.
};

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels;

}  // namespace zero3
