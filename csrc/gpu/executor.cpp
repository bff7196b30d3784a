#include "executor.h"

#include <pthread.h>

namespace ucm::gpu {

Executor::Executor(const char* thread_name) : thread_([this] { run(); }) {
  pthread_setname_np(thread_.native_handle(), thread_name);
}

Executor::~Executor() {
  {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

Job Executor::submit(std::function<double()> work) {
  std::promise<double> result;
  const Job job = result.get_future();
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back({std::move(work), std::move(result)});
    ++unfinished_;
  }
  changed_.notify_one();
  return job;
}

bool Executor::is_idle() {
  const std::lock_guard lock(mutex_);
  return unfinished_ == 0;
}

void Executor::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return is_closed_ || !queue_.empty(); });
    if (queue_.empty()) return;
    Queued next = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    double seconds = 0;
    std::exception_ptr error;
    try {
      seconds = next.work();
    } catch (...) {
      error = std::current_exception();
    }
    next.work = nullptr;  // Destroying the function releases the events that it holds.
    lock.lock();
    // The count drops first, so that whoever sees the last result also finds the executor idle.
    --unfinished_;
    if (error) {
      next.result.set_exception(error);
    } else {
      next.result.set_value(seconds);
    }
  }
}

}  // namespace ucm::gpu
