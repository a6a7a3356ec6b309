// libcublas.
#include "library.h"

using namespace sim;

namespace {

constexpr int kExecutionFailed = 13, kNotSupported = 15;
auto& cublas = *new Library("cublas", kExecutionFailed);

}  // namespace

// For the functions that exist in single and in double precision.
#define GEMM(name)                                                                                    \
  int name(Pointer handle, int, int, int, int, int, Pointer, Pointer a, int, Pointer b, int, Pointer, \
           Pointer c) {                                                                               \
    return cublas.run(#name, handle, {a, b, c});                                                      \
  }
#define STRIDED_GEMM(name)                                                                            \
  int name(Pointer handle, int, int, int, int, int, Pointer, Pointer a, int, int64_t, Pointer b, int, \
           int64_t, Pointer, Pointer c) {                                                             \
    return cublas.run(#name, handle, {a, b, c});                                                      \
  }
#define GEAM(name)                                                                               \
  int name(Pointer handle, int, int, int, int, Pointer, Pointer a, int, Pointer, Pointer b, int, \
           Pointer c) {                                                                          \
    return cublas.run(#name, handle, {a, b, c});                                                 \
  }

INERT(cublasSetMathMode)

extern "C" {

int cublasCreate_v2(void** handle) { return cublas.create(handle); }
int cublasDestroy_v2(Pointer handle) { return cublas.destroy(handle); }
int cublasSetStream_v2(Pointer handle, cudaStream_t stream) { return cublas.set_stream(handle, stream); }
int cublasGetStream_v2(Pointer handle, cudaStream_t* stream) { return cublas.get_stream(handle, stream); }

int cublasGetMathMode(Pointer, int* mode) { return *mode = 0; }

const char* cublasGetStatusName(int status) {
  return status == kNotSupported ? "CUBLAS_STATUS_NOT_SUPPORTED" : "CUBLAS_STATUS_EXECUTION_FAILED";
}

const char* cublasGetStatusString(int status) {
  return status == kNotSupported ? "the requested functionality is not supported"
                                 : "the function failed to launch on the GPU";
}

GEMM(cublasSgemm_v2)
GEMM(cublasDgemm_v2)
GEMM(cublasSgemmBatched)
GEMM(cublasDgemmBatched)
STRIDED_GEMM(cublasSgemmStridedBatched)
STRIDED_GEMM(cublasDgemmStridedBatched)
GEAM(cublasSgeam)
GEAM(cublasDgeam)

int cublasGemmEx(Pointer handle, int, int, int, int, int, Pointer, Pointer a, int, int, Pointer b, int, int,
                 Pointer, Pointer c) {
  return cublas.run(__func__, handle, {a, b, c});
}

int cublasGemmBatchedEx(Pointer handle, int, int, int, int, int, Pointer, Pointer a, int, int, Pointer b, int,
                        int, Pointer, Pointer c) {
  return cublas.run(__func__, handle, {a, b, c});
}

int cublasGemmStridedBatchedEx(Pointer handle, int, int, int, int, int, Pointer, Pointer a, int, int, int64_t,
                               Pointer b, int, int, int64_t, Pointer, Pointer c) {
  return cublas.run(__func__, handle, {a, b, c});
}

int cublasScopy_v2(Pointer handle, int, Pointer x, int, Pointer y) {
  return cublas.run(__func__, handle, {x, y});
}
int cublasSscal_v2(Pointer handle, int, Pointer, Pointer x) { return cublas.run(__func__, handle, {x}); }

}  // extern "C"
