// Reads and writes files with many requests in flight. It takes any offset, address and length, and still only makes
// the aligned calls that O_DIRECT allows. Threads over pread and pwrite need no library, and containers block io_uring.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

namespace zero3 {

constexpr int64_t kDiskBlockBytes = 4096;

struct Segment {
  int file;
  int64_t offset;
  char* data;
  int64_t nbytes;
};

class DiskQueue {
 public:
  explicit DiskQueue(int threads);
  ~DiskQueue();

  // Returns 0 once all segments are done, or else the first errno. Any number of threads may call it at once, for
  // bytes that do not overlap. The files must end on a block's edge.
  int transfer(const std::vector<Segment>& segments, bool is_write);

 private:
  struct Call {
    bool is_write;
    int64_t pending = 0;
    int error = 0;
    std::condition_variable done;
  };
  struct Request {
    Segment segment;
    Call* call;
  };

  void serve();
  int carry_out(const Segment& segment, bool is_write, char* bounce);
  void stop();

  std::mutex mutex_;  // Guards the queue and the calls.
  std::condition_variable posted_;
  std::deque<Request> queue_;
  bool stopping_ = false;
  std::mutex shared_blocks_;  // Two writers may each own a part of one block.
  std::vector<std::thread> threads_;
};

}  // namespace zero3
