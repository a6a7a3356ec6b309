#include "ledger.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <unordered_map>

namespace sim {
namespace {

struct Entry {
  int64_t value;
  char key[504];  // "table name"
};

constexpr int64_t kMostEntries = 16383;

struct File {
  std::atomic<int64_t> length;  // raised only once the new entry's key is written
  Controls controls;
  Entry entries[kMostEntries];
};
static_assert(sizeof(File) == 512 * (kMostEntries + 1));

[[noreturn]] void give_up(const std::string& what) {
  perror(("gpu_sim: " + what).c_str());
  abort();
}

File* open_file() {
  const char* folder = getenv("GPU_SIM_LEDGERS");
  if (!folder) give_up("GPU_SIM_LEDGERS is not set");
  const std::string path = std::string(folder) + "/" + std::to_string(getpid());
  const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC, 0600);
  if (descriptor < 0 || ftruncate(descriptor, sizeof(File))) give_up(path);
  void* mapped = mmap(nullptr, sizeof(File), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (mapped == MAP_FAILED) give_up(path);
  close(descriptor);
  return static_cast<File*>(mapped);
}

File* const file = open_file();
auto& entries = *new std::unordered_map<std::string, Entry*>;

}  // namespace

Controls& controls() { return file->controls; }

void count(const std::string& table, const std::string& name, int64_t amount) {
  const std::string key = (table + " " + name).substr(0, sizeof(Entry::key) - 1);
  Entry*& entry = entries[key];
  if (!entry) {
    if (file->length == kMostEntries) give_up("the ledger is full");
    entry = &file->entries[file->length];
    key.copy(entry->key, key.size());
    ++file->length;
  }
  entry->value += amount;
}

}  // namespace sim
