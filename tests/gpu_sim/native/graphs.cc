// Captured graphs: their nodes, and their replay. A node's handle is the address of its Work.
#include <algorithm>

#include "capture.h"

using namespace sim;

namespace {

struct Graph {
  int gpu;
  std::vector<Work> nodes;  // in the order of their capture
};

auto& graphs = *new Handles<Graph>("graph");
auto& executables = *new Handles<Graph>("executable graph");

const Work& node_of(cudaGraphNode_t handle) {
  const Work* node = reinterpret_cast<const Work*>(handle);
  for (const auto& [key, graph] : graphs.all())
    if (node >= graph->nodes.data() && node < graph->nodes.data() + graph->nodes.size()) return *node;
  reject(cudaErrorInvalidValue, "use of a node of a destroyed graph");
}

Stream& stream_for(const Graph& graph, cudaStream_t handle) {
  Stream& stream = stream_of(handle);
  if (stream.gpu != graph.gpu) reject(cudaErrorInvalidValue, "a graph is launched on another GPU's stream");
  if (stream.capture) invalidate(*stream.capture, cudaErrorStreamCaptureUnsupported, "a graph's launch");
  return stream;
}

}  // namespace

extern "C" {

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  *graph = nullptr;
  return release([&] {
    Stream& stream = stream_of(handle);
    graphs.add(graph, std::make_shared<Graph>(Graph{stream.gpu, end_capture(stream)}));
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return release([&] { graphs.remove(graph); });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* handles, size_t* length) {
  return query([&] {
    auto& nodes = graphs.at(graph)->nodes;
    for (size_t i = 0; handles && i < *length; ++i)
      handles[i] = i < nodes.size() ? reinterpret_cast<cudaGraphNode_t>(&nodes[i]) : nullptr;
    *length = handles ? std::min(*length, nodes.size()) : nodes.size();
  });
}

cudaError_t cudaGraphNodeGetType(cudaGraphNode_t node, cudaGraphNodeType* type) {
  return query([&] { *type = node_of(node).type; });
}

cudaError_t cudaGraphMemcpyNodeGetParams(cudaGraphNode_t node, cudaMemcpy3DParms* copy) {
  return query([&] {
    if (node_of(node).type != cudaGraphNodeTypeMemcpy) fail(cudaErrorInvalidValue);
    *copy = node_of(node).copy;
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return call([&] {
    unsafe_in_capture("cudaGraphInstantiate");
    executables.add(executable, graphs.at(graph));
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(executable, graph, flags);
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return release([&] {
    unsafe_in_capture("cudaGraphExecDestroy");
    executables.remove(executable);
  });
}

cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
  return call([&] { stream_for(*executables.at(executable), stream); });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return call([&] {
    const auto graph = executables.at(executable);
    const auto replay = [graph] { std::for_each(graph->nodes.begin(), graph->nodes.end(), perform); };
    submit(stream_for(*graph, stream), {cudaGraphNodeTypeGraph, "a graph", {}, replay});
    size_t kernels = 0;
    for (const Work& node : graph->nodes) {
      count_work(node, true);
      kernels += node.type == cudaGraphNodeTypeKernel;
    }
    count("replays", std::to_string(kernels));
  });
}

}  // extern "C"
