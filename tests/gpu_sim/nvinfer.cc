// Enough of TensorRT 10 for onnxruntime's provider to start and read its options. The process ends when
// the provider asks for a network, after printing the flags that it asked with.
#include <array>
#include <cstdio>
#include <cstdlib>

namespace {

using Method = long (*)(void*, unsigned);
constexpr int kCreateNetwork = 8;  // its place among the builder's virtual methods

// TensorRT's public objects forward each call to a second object, which follows their own method table.
struct Object {
  const Method* own = methods.data();
  const Method** implementation = &own;
  std::array<Method, 64> methods;

  Object() {
    methods.fill([](void*, unsigned) { return 0L; });
  }
};

long report_network(void*, unsigned flags) {
  std::printf("network flags: %u\n", flags);
  std::fflush(stdout);
  std::_Exit(0);
}

}  // namespace

extern "C" {
int getInferLibVersion() { return 101601; }
void* getPluginRegistry() { return new Object; }
void* createInferRuntime_INTERNAL() { return new Object; }
void* createInferRefitter_INTERNAL() { return nullptr; }
void* createNvOnnxParser_INTERNAL() { return nullptr; }
void* createNvOnnxParserRefitter_INTERNAL() { return nullptr; }

void* createInferBuilder_INTERNAL() {
  auto* builder = new Object;
  builder->methods[kCreateNetwork] = report_network;
  return builder;
}
}
