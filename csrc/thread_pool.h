// Threads of our own, because launchers set OMP_NUM_THREADS=1 and torch's pool serves the forward pass.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace zero3 {

class ThreadPool {
 public:
  using Task = std::function<void(int64_t)>;

  explicit ThreadPool(int threads);  // The caller of `run` counts as one of them.
  ~ThreadPool();

  // Calls task(0) to task(count - 1) and returns when all have ended. Threads take the next number as they become
  // free, so one that shares its core with Python does not hold up the others. Tasks must not throw.
  void run(int64_t count, const Task& task);

 private:
  void serve();
  void work();
  void stop();

  std::mutex one_caller_;
  std::mutex mutex_;  // Guards all below but `next_`.
  std::condition_variable posted_, left_;
  const Task* task_ = nullptr;  // Null between runs, so a thread that wakes late stays out.
  int64_t count_ = 0;
  std::atomic<int64_t> next_{0};
  uint64_t round_ = 0;
  int working_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace zero3
