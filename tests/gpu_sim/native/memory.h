// Device memory and pinned memory.
//
// A device address is mapped with no access, so the host crashes on it; its bytes lie elsewhere. No address
// is given out twice, so a use after free is always recognised.
#pragma once

#include <cstddef>

namespace sim {

struct Block {
  char* start;
  size_t size;
  char* bytes;  // where the host can reach them
  int gpu;
  bool pinned;
  bool freed = false;
  bool registered = false;  // pinned where it lay, and the caller's again afterwards
};

// The block that holds or once held the address. Null for pageable memory.
const Block* block_at(const void* address);
// Where the host can reach the byte at an address of any kind.
char* bytes_at(const void* address);

}  // namespace sim
