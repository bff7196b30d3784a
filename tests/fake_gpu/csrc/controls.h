// How a test steers the fake driver, and what it learns. ../driver.py reads these fields.
#pragma once

#include <cstddef>

extern "C" {

struct FakeState {
  // These steer. Calls and waits count from 1, so 0 means none.
  long failing_call;
  long is_lost;  // Then the failing call drops all queued work, and all later calls fail too.
  long skipped_stream_wait;
  long skipped_host_wait;
  long eager_streams;  // One bit for each stream, in the order of their making.
  long holds_host_waits;  // Then they block, as on a device that is busy.
  long is_dry;            // Then launches and copies only count.
  long cannot_reach_host_memory;
  long is_capturing;  // As if another thread captured a CUDA graph, in the global mode.
  long event_milliseconds;

  // These count.
  long calls;
  long stream_waits;  // Both only for events that have been recorded.
  long host_waits;
  long launches;
  long copies;
  long misuses;  // Calls that a real driver would refuse, or that would end a capture.
  long streams;
  long live_handles;
  long queued;  // Operations that have not run, in all streams but the first.
};

void fake_get(FakeState* state);
void fake_set(size_t field, long value);  // The fields count from 0.
void fake_reset();

// A test makes the model's stream first, and gives it work with these. None of them can fail.
void* fake_new_stream();
void fake_queue_copy(void* stream, void* target, const void* source, size_t size);
void fake_flush(void* stream);

void fake_register(void* start, size_t size);
void fake_unregister(void* start);

}  // extern "C"
