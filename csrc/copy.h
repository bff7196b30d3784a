// Copy loops for each instruction set, chosen at run time.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace ucm {

// Copies `size` bytes. `next` is where the following copy will read; it is only prefetched.
using Copy = void (*)(char* to, const char* from, size_t size, const char* next);

// Returns the names of the instruction sets that this CPU supports, fastest first.
std::vector<std::string> instruction_sets();

// Returns the copy loop for an instruction set. Throws std::invalid_argument for a name that
// instruction_sets() does not list.
Copy copy_for(const std::string& instruction_set);

// Makes the calling thread's streaming stores visible to other threads.
void fence();

}  // namespace ucm
