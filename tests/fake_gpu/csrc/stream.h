// A fake GPU's stream. Nothing in it runs until a wait forces it, which is as late as CUDA allows.
#pragma once

#include <deque>
#include <functional>
#include <memory>

namespace fake {

struct Stream {
  std::deque<std::function<void()>> queued;
  long num_done = 0;
  bool is_eager = false;  // Then all runs at once. A missing wait can also show that way.
};

// A point in a stream, as an event records it. Without a stream it has been reached.
struct Mark {
  static Mark end_of(const std::shared_ptr<Stream>& stream) {
    return {stream, stream ? stream->num_done + static_cast<long>(stream->queued.size()) : 0};
  }

  void force() const {
    while (stream && stream->num_done < position && !stream->queued.empty()) {
      stream->queued.front()();
      stream->queued.pop_front();
      ++stream->num_done;
    }
  }

  std::shared_ptr<Stream> stream;
  long position = 0;
};

}  // namespace fake
