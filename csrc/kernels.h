// The CPU kernels: plain functions on pointers, over the elements [begin, end). They keep no state.
#pragma once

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

// The constants of one step, as in `AdamStep` of ops/reference.py.
struct AdamStep {
  float grad_scale, grad_bound, l2, shrink, one_minus_beta1, beta2, one_minus_beta2, root_correction, eps, step_size;
};

struct AdamArgs {
  Master master;
  Input grad;
  float* exp_avg;
  float* exp_avg_sq;
  AdamStep step;
};

struct AccumulateArgs {
  float* total;
  Input value;
  float scale;
  bool overwrite;
};

struct Kernels {
  void (*adam)(const AdamArgs&, int64_t begin, int64_t end);
  double (*accumulate)(const AccumulateArgs&, int64_t begin, int64_t end);  // Returns the total's sum of squares.
};

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels;

}  // namespace zero3
