// Graph capture and replay.
#include "stream.h"

Capture& capture = *new Capture;

using Graph = std::vector<Work>;

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    capture.mode = mode;
    capture.invalidated = false;
    capture.active = resolve(stream)->capturing = true;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
    for (CUstream_st* stream : all_streams()) stream->capturing = false;
    *graph = reinterpret_cast<cudaGraph_t>(new Graph(std::move(capture.graph)));
    capture.graph.clear();
    capture.active = false;
    return capture.invalidated ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    *status = resolve(stream)->capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
    if (id) *id = 1;
    if (graph) *graph = reinterpret_cast<cudaGraph_t>(&capture.graph);
    if (dependencies) *dependencies = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
    *executable = reinterpret_cast<cudaGraphExec_t>(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    for (const Work& work : *reinterpret_cast<Graph*>(executable)) resolve(stream)->enqueue(work);
    return cudaSuccess;
}
}
