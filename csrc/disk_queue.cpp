#include "disk_queue.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <memory>

namespace zero3 {
namespace {

constexpr int64_t kRequestBytes = 1 << 20;

int move_all(int file, int64_t offset, char* data, int64_t nbytes, bool is_write) {
  while (nbytes > 0) {
    const ssize_t moved = is_write ? pwrite(file, data, nbytes, offset) : pread(file, data, nbytes, offset);
    if (moved < 0 && errno == EINTR) continue;
    if (moved < 0) return errno;
    if (moved == 0) return EIO;  // The file has been cut short.
    offset += moved, data += moved, nbytes -= moved;
  }
  return 0;
}

// The length of a segment's first request: a part of one block, or whole blocks.
int64_t first_request_bytes(const Segment& segment) {
  const int64_t into_block = segment.offset % kDiskBlockBytes;
  if (into_block != 0 || segment.nbytes < kDiskBlockBytes) return std::min(segment.nbytes, kDiskBlockBytes - into_block);
  return std::min(segment.nbytes - segment.nbytes % kDiskBlockBytes, kRequestBytes);
}

}  // namespace

DiskQueue::DiskQueue(int threads) {
  try {
    for (int i = 0; i < threads; ++i) {
      threads_.emplace_back([this] { serve(); });
      pthread_setname_np(threads_.back().native_handle(), "zero3-disk");
    }
  } catch (...) {
    stop();
    throw;
  }
}

DiskQueue::~DiskQueue() { stop(); }

int DiskQueue::transfer(const std::vector<Segment>& segments, bool is_write) {
  Call call;
  call.is_write = is_write;
  std::unique_lock lock(mutex_);
  for (Segment left : segments) {
    while (left.nbytes > 0) {
      const int64_t nbytes = first_request_bytes(left);
      queue_.push_back({{left.file, left.offset, left.data, nbytes}, &call});
      ++call.pending;
      posted_.notify_one();
      left.offset += nbytes, left.data += nbytes, left.nbytes -= nbytes;
    }
  }
  call.done.wait(lock, [&] { return call.pending == 0; });
  return call.error;
}

void DiskQueue::serve() {
  const std::unique_ptr<char, decltype(&std::free)> bounce(
      static_cast<char*>(std::aligned_alloc(kDiskBlockBytes, kRequestBytes)), &std::free);
  std::unique_lock lock(mutex_);
  while (true) {
    posted_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const auto [segment, call] = queue_.front();
    queue_.pop_front();
    lock.unlock();
    const int error = bounce ? carry_out(segment, call->is_write, bounce.get()) : ENOMEM;
    lock.lock();
    if (call->error == 0) call->error = error;
    if (--call->pending == 0) call->done.notify_one();
  }
}

int DiskQueue::carry_out(const Segment& segment, bool is_write, char* bounce) {
  const auto [file, offset, data, nbytes] = segment;
  const bool is_partial = nbytes < kDiskBlockBytes;
  if (!is_partial && reinterpret_cast<uintptr_t>(data) % kDiskBlockBytes == 0) {
    return move_all(file, offset, data, nbytes, is_write);
  }
  const int64_t skipped = offset % kDiskBlockBytes, length = is_partial ? kDiskBlockBytes : nbytes;
  std::unique_lock turn(shared_blocks_, std::defer_lock);
  if (is_partial) turn.lock();
  if (is_partial || !is_write) {
    if (const int error = move_all(file, offset - skipped, bounce, length, false)) return error;
  }
  if (!is_write) {
    std::memcpy(data, bounce + skipped, nbytes);
    return 0;
  }
  std::memcpy(bounce + skipped, data, nbytes);
  return move_all(file, offset - skipped, bounce, length, true);
}

void DiskQueue::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

}  // namespace zero3
