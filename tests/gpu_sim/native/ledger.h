// This process's counters and controls, in the file $GPU_SIM_LEDGERS/PID.
//
// The file is mapped, so a test can read and steer a running server, and what a killed one counted remains.
// ledger.py has the same layout. Callers hold the lock of calls.h.
#pragma once

#include <cstdint>
#include <string>

namespace sim {

// Written by tests. Zero means "not set".
struct Controls {
  int64_t memory_limit;  // bytes, for each GPU
  int64_t sticky_error;  // a cudaError_t
  char breaks_at[488];   // if set, the error waits for a kernel whose name contains this
};

Controls& controls();

// Adds to the counter `name` of the table `table`, which is a field of ledger.py's Counts.
void count(const std::string& table, const std::string& name, int64_t amount = 1);

}  // namespace sim
