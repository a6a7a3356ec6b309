// libcublasLt. Its handles keep nothing, since each call names its stream.
#include <cstring>

#include "library.h"

using namespace sim;

constexpr int kExecutionFailed = 13;
constexpr size_t kHeuristicResultBytes = 96;

INERT(cublasLtDestroy)
INERT(cublasLtMatmulAlgoConfigSetAttribute)
INERT(cublasLtMatmulAlgoInit)
INERT(cublasLtMatmulDescDestroy)
INERT(cublasLtMatmulDescSetAttribute)
INERT(cublasLtMatmulPreferenceDestroy)
INERT(cublasLtMatmulPreferenceSetAttribute)
INERT(cublasLtMatrixLayoutDestroy)
INERT(cublasLtMatrixLayoutSetAttribute)
CREATES_DESCRIPTOR(cublasLtCreate)
CREATES_DESCRIPTOR(cublasLtMatmulDescCreate)
CREATES_DESCRIPTOR(cublasLtMatmulPreferenceCreate)
CREATES_DESCRIPTOR(cublasLtMatrixLayoutCreate)

extern "C" {

// There is one algorithm, and it needs no workspace.
int cublasLtMatmulAlgoGetHeuristic(Pointer, Pointer, Pointer, Pointer, Pointer, Pointer, Pointer, int,
                                   void* results, int* found) {
  memset(results, 0, kHeuristicResultBytes);
  *found = 1;
  return 0;
}

int cublasLtMatmul(Pointer, Pointer, Pointer, Pointer a, Pointer, Pointer b, Pointer, Pointer, Pointer c,
                   Pointer, Pointer d, Pointer, Pointer, Pointer workspace, size_t, cudaStream_t stream) {
  return apart(call, [&] { launch("cublasLtMatmul", stream, {a, b, c, d, workspace}); }) ? kExecutionFailed
                                                                                         : 0;
}

}  // extern "C"
