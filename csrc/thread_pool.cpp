#include "thread_pool.h"

#include <pthread.h>

namespace zero3 {

ThreadPool::ThreadPool(int threads) {
  try {
    for (int i = 1; i < threads; ++i) {
      threads_.emplace_back([this] { serve(); });
      pthread_setname_np(threads_.back().native_handle(), "zero3-kernel");
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::run(int64_t count, const Task& task) {
  if (count <= 1) {
    if (count == 1) task(0);
    return;
  }
  const std::lock_guard turn(one_caller_);
  std::unique_lock lock(mutex_);
  task_ = &task;
  count_ = count;
  next_ = 0;
  ++round_;
  lock.unlock();
  posted_.notify_all();

  work();

  lock.lock();
  left_.wait(lock, [this] { return working_ == 0; });
  task_ = nullptr;
}

void ThreadPool::serve() {
  std::unique_lock lock(mutex_);
  for (uint64_t seen = 0;;) {
    posted_.wait(lock, [&] { return stopping_ || round_ != seen; });
    if (stopping_) return;
    seen = round_;
    if (task_ == nullptr) continue;
    ++working_;
    lock.unlock();
    work();
    lock.lock();
    if (--working_ == 0) left_.notify_one();
  }
}

void ThreadPool::work() {
  for (int64_t index; (index = next_++) < count_;) (*task_)(index);
}

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

}  // namespace zero3
