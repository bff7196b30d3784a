// A thread that runs jobs in order, and the results that others poll for.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

namespace ucm::gpu {

// A job gives the seconds that a transfer's bytes took, or throws the transfer's error.
using Job = std::shared_future<double>;

class Executor {
 public:
  explicit Executor(const char* thread_name);
  Executor(const Executor&) = delete;
  ~Executor();  // This blocks until all jobs have ended.

  Job submit(std::function<double()> work);

  bool is_idle();

 private:
  void run();

  struct Queued {
    std::function<double()> work;
    std::promise<double> result;
  };

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Queued> queue_;
  int unfinished_ = 0;
  bool is_closed_ = false;
  std::thread thread_;
};

}  // namespace ucm::gpu
