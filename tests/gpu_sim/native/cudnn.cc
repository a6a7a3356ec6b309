// libcudnn: the graph ("backend") interface, in which one engine runs any graph, and the older calls.
#include <algorithm>

#include "library.h"

using namespace sim;

namespace {

constexpr int kNotSupported = 3000, kExecutionFailed = 5000;
// From cudnnBackendDescriptorType_t, cudnnBackendAttributeName_t and cudnnBackendAttributeType_t.
constexpr int kPlanDescriptor = 5;
constexpr int kKnobChoices = 302, kDataPointers = 1001, kKnobs = 1302, kNumericalNotes = 1303,
              kBehaviorNotes = 1305;
constexpr int kInt64 = 3, kInt32 = 23, kChar = 24;

struct Descriptor {
  std::vector<Pointer> operands;  // of a variant pack
};

auto& cudnn = *new Library("cudnn", kExecutionFailed);

}  // namespace

#define DESCRIPTOR(kind)                            \
  CREATES_DESCRIPTOR(cudnnCreate##kind##Descriptor) \
  INERT(cudnnDestroy##kind##Descriptor)

DESCRIPTOR(Activation)
DESCRIPTOR(Convolution)
DESCRIPTOR(Dropout)
DESCRIPTOR(Filter)
DESCRIPTOR(LRN)
DESCRIPTOR(Pooling)
DESCRIPTOR(ReduceTensor)
DESCRIPTOR(Tensor)

INERT(cudnnBackendFinalize)
INERT(cudnnDeriveBNTensorDescriptor)
INERT(cudnnSetActivationDescriptor)
INERT(cudnnSetConvolutionGroupCount)
INERT(cudnnSetConvolutionMathType)
INERT(cudnnSetConvolutionNdDescriptor)
INERT(cudnnSetFilterNdDescriptor)
INERT(cudnnSetLRNDescriptor)
INERT(cudnnSetPoolingNdDescriptor)
INERT(cudnnSetReduceTensorDescriptor)
INERT(cudnnSetTensorNdDescriptor)

extern "C" {

size_t cudnnGetVersion() { return 92900; }
int cudnnCreate(void** handle) { return cudnn.create(handle); }
int cudnnDestroy(Pointer handle) { return cudnn.destroy(handle); }
int cudnnSetStream(Pointer handle, cudaStream_t stream) { return cudnn.set_stream(handle, stream); }
int cudnnGetStream(Pointer handle, cudaStream_t* stream) { return cudnn.get_stream(handle, stream); }

const char* cudnnGetErrorString(int status) {
  return status == kNotSupported ? "CUDNN_STATUS_NOT_SUPPORTED" : "CUDNN_STATUS_EXECUTION_FAILED";
}

void cudnnGetLastErrorString(char* text, size_t size) {
  if (size) *text = 0;
}

int cudnnBackendCreateDescriptor(int type, Descriptor** descriptor) {
  if (type == kPlanDescriptor) query([] { count("created", "cudnn plan"); });
  *descriptor = new Descriptor;
  return 0;
}

int cudnnBackendDestroyDescriptor(Descriptor* descriptor) {
  delete descriptor;
  return 0;
}

int cudnnBackendSetAttribute(Descriptor* descriptor, int name, int, int64_t length, const Pointer* values) {
  if (name == kDataPointers) descriptor->operands.assign(values, values + length);
  return 0;
}

// There are no notes and no knobs. Of all else there is one, and numbers such as a workspace's size are zero.
int cudnnBackendGetAttribute(Descriptor*, int name, int type, int64_t room, int64_t* length, char* values) {
  const bool none =
      name == kKnobChoices || name == kKnobs || name == kNumericalNotes || name == kBehaviorNotes;
  if (length) *length = none ? 0 : 1;
  if (values && room) std::fill_n(values, type == kInt64 ? 8 : type == kInt32 ? 4 : type == kChar ? 1 : 0, 0);
  return 0;
}

int cudnnBackendExecute(Pointer handle, Descriptor*, Descriptor* pack) {
  return cudnn.run(__func__, handle, pack->operands);
}

int cudnnGetReductionIndicesSize(Pointer, Pointer, Pointer, Pointer, size_t* bytes) { return *bytes = 0; }
int cudnnGetReductionWorkspaceSize(Pointer, Pointer, Pointer, Pointer, size_t* bytes) { return *bytes = 0; }

int cudnnReduceTensor(Pointer handle, Pointer, Pointer, size_t, Pointer, size_t, Pointer, Pointer, Pointer x,
                      Pointer, Pointer, Pointer y) {
  return cudnn.run(__func__, handle, {x, y});
}

int cudnnAddTensor(Pointer handle, Pointer, Pointer, Pointer x, Pointer, Pointer, Pointer y) {
  return cudnn.run(__func__, handle, {x, y});
}

int cudnnActivationForward(Pointer handle, Pointer, Pointer, Pointer, Pointer x, Pointer, Pointer,
                           Pointer y) {
  return cudnn.run(__func__, handle, {x, y});
}

int cudnnPoolingForward(Pointer handle, Pointer, Pointer, Pointer, Pointer x, Pointer, Pointer, Pointer y) {
  return cudnn.run(__func__, handle, {x, y});
}

int cudnnSoftmaxForward(Pointer handle, int, int, Pointer, Pointer, Pointer x, Pointer, Pointer, Pointer y) {
  return cudnn.run(__func__, handle, {x, y});
}

int cudnnLRNCrossChannelForward(Pointer handle, Pointer, int, Pointer, Pointer, Pointer x, Pointer, Pointer,
                                Pointer y) {
  return cudnn.run(__func__, handle, {x, y});
}

int cudnnBatchNormalizationForwardInference(Pointer handle, int, Pointer, Pointer, Pointer, Pointer x,
                                            Pointer, Pointer y) {
  return cudnn.run(__func__, handle, {x, y});
}

int cudnnGetConvolutionForwardWorkspaceSize(Pointer, Pointer, Pointer, Pointer, Pointer, int, size_t* bytes) {
  return *bytes = 0;
}

int cudnnGetConvolutionForwardAlgorithm_v7(Pointer, Pointer, Pointer, Pointer, Pointer, int, int* found,
                                           char* results) {
  constexpr size_t kResultBytes = 48;
  std::fill_n(results, kResultBytes, 0);
  *found = 1;
  return 0;
}

// The real one times every algorithm, and so waits.
int cudnnFindConvolutionForwardAlgorithmEx(Pointer handle, Pointer, Pointer, Pointer, Pointer, Pointer,
                                           Pointer, Pointer, int, int* found, char* results) {
  cudaStream_t stream = nullptr;
  if (cudnn.get_stream(handle, &stream) || cudaStreamSynchronize(stream)) return kExecutionFailed;
  return cudnnGetConvolutionForwardAlgorithm_v7(handle, nullptr, nullptr, nullptr, nullptr, 1, found,
                                                results);
}

int cudnnConvolutionForward(Pointer handle, Pointer, Pointer, Pointer x, Pointer, Pointer w, Pointer, int,
                            Pointer, size_t, Pointer, Pointer, Pointer y) {
  return cudnn.run(__func__, handle, {x, w, y});
}

int cudnnConvolutionBiasActivationForward(Pointer handle, Pointer, Pointer, Pointer x, Pointer, Pointer w,
                                          Pointer, int, Pointer, size_t, Pointer, Pointer, Pointer z, Pointer,
                                          Pointer bias, Pointer, Pointer, Pointer y) {
  return cudnn.run(__func__, handle, {x, w, z, bias, y});
}

}  // extern "C"
