// The Python module: picks an instruction set, cuts the work into blocks and releases the GIL.
// It takes addresses, not tensors, so one build serves every version of torch. ops/native.py checks them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>
#include <tuple>

#include "disk_queue.h"
#include "kernels.h"
#include "thread_pool.h"

namespace py = pybind11;

namespace zero3 {
namespace {

// Fixed, so that a sum of squares does not depend on the number of threads.
constexpr int64_t kBlockNumel = 1 << 16;

// What this CPU can run, fastest first.
std::vector<std::pair<std::string, const Kernels*>> supported() {
  std::vector<std::pair<std::string, const Kernels*>> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) sets.emplace_back("avx512", &avx512_kernels);
  if (__builtin_cpu_supports("avx2")) sets.emplace_back("avx2", &avx2_kernels);  // Every such CPU has F16C.
#endif
  sets.emplace_back("portable", &portable_kernels);
  return sets;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& set : supported()) names.push_back(set.first);
  return names;
}

const Kernels& kernels_for(const std::string& instruction_set) {
  for (const auto& set : supported()) {
    if (set.first == instruction_set) return *set.second;
  }
  throw std::invalid_argument("This CPU cannot run the instruction set '" + instruction_set + "'.");
}

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

using Addresses = std::array<uintptr_t, 2 + kMostStates>;  // Of the weight, the rest of the master, and the state.
using Numbers = std::array<float, 4 + kMostConstants>;      // As `Step.numbers` in ops/rules.py.
using Formats = std::array<Format, kMostStates>;
// The tensors, the state's formats and whether to store it, the weight's dtype, the gradient and its dtype, the
// length, and the step with its seed.
using Update = std::tuple<Addresses, Formats, bool, Dtype, uintptr_t, Dtype, int64_t, Rule, Numbers, int32_t>;

class Runner {
 public:
  Runner(const std::string& instruction_set, int threads)
      : kernels_(kernels_for(instruction_set)), pool_(std::make_unique<ThreadPool>(threads)) {}

  ~Runner() {
    if (getpid() != owner_) (void)pool_.release();  // A forked child has none of the threads to join.
  }

  // The threads are woken once for all the updates, which must not share any memory that they write.
  void update(const std::vector<Update>& updates) {
    std::vector<UpdateArgs> args;
    std::vector<std::tuple<size_t, int64_t, int64_t>> blocks;
    for (const auto& [a, formats, stores_state, weight_dtype, grad, grad_dtype, numel, rule, n, seed] : updates) {
      for (int64_t begin = 0; begin < numel; begin += kBlockNumel) {
        blocks.emplace_back(args.size(), begin, std::min(numel, begin + kBlockNumel));
      }
      args.push_back({{at<void>(a[0]), at<void>(a[1]), weight_dtype},
                      {{{at<void>(a[2]), formats[0]}, {at<void>(a[3]), formats[1]}, {at<void>(a[4]), formats[2]}}},
                      stores_state,
                      {at<void>(grad), grad_dtype},
                      {rule, n[0], n[1], n[2], n[3], {n[4], n[5], n[6], n[7], n[8], n[9]}, seed}});
    }
    pool_->run(blocks.size(), [&](int64_t block) {
      const auto [update, begin, end] = blocks[block];
      kernels_.update(args[update], begin, end);
    });
  }

  double accumulate(uintptr_t total, Dtype total_dtype, uintptr_t value, Dtype dtype, int64_t numel, float scale,
                    bool overwrite) {
    const AccumulateArgs args{at<void>(total), total_dtype, {at<void>(value), dtype}, scale, overwrite};
    std::vector<double> squares(numel / kBlockNumel + 1);
    for_blocks(numel, [&](int64_t begin, int64_t end) {
      squares[begin / kBlockNumel] = kernels_.accumulate(args, begin, end);
    });
    return std::accumulate(squares.begin(), squares.end(), 0.0);
  }

 private:
  template <class Body>
  void for_blocks(int64_t numel, Body body) {
    pool_->run((numel + kBlockNumel - 1) / kBlockNumel,
               [&](int64_t block) { body(block * kBlockNumel, std::min(numel, (block + 1) * kBlockNumel)); });
  }

  const Kernels& kernels_;
  std::unique_ptr<ThreadPool> pool_;
  const pid_t owner_ = getpid();
};

class Files {
 public:
  explicit Files(int threads) : queue_(std::make_unique<DiskQueue>(threads)) {}

  ~Files() {
    if (getpid() != owner_) (void)queue_.release();
  }

  int transfer(const std::vector<std::tuple<int, int64_t, uintptr_t, int64_t>>& given, bool is_write) {
    std::vector<Segment> segments;
    for (const auto& [file, offset, address, nbytes] : given) {
      segments.push_back({file, offset, at<char>(address), nbytes});
    }
    return queue_->transfer(segments, is_write);
  }

 private:
  std::unique_ptr<DiskQueue> queue_;
  const pid_t owner_ = getpid();
};

}  // namespace
}  // namespace zero3

PYBIND11_MODULE(_native, module) {
  using namespace zero3;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  py::enum_<Dtype>(module, "Dtype")
      .value("float32", Dtype::kFloat32)
      .value("bfloat16", Dtype::kBFloat16)
      .value("float16", Dtype::kFloat16);
  py::enum_<Format>(module, "Format")
      .value("float32", Format::kFloat32)
      .value("bfloat16", Format::kBFloat16)
      .value("int8", Format::kInt8)
      .value("uint8", Format::kUInt8);
  py::enum_<Rule>(module, "Rule")
      .value("adam", Rule::kAdam)
      .value("sgd", Rule::kSgd)
      .value("adagrad", Rule::kAdagrad)
      .value("rmsprop", Rule::kRmsProp)
      .value("lion", Rule::kLion);
  module.def("instruction_sets", &instruction_sets);
  py::class_<Files>(module, "DiskQueue").def(py::init<int>()).def("transfer", &Files::transfer, WithoutGil());
  py::class_<Runner>(module, "Runner")
      .def(py::init<const std::string&, int>())
      .def("update", &Runner::update, WithoutGil())
      .def("accumulate", &Runner::accumulate, WithoutGil());
}
