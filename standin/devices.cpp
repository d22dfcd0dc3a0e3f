// The GPUs, their contexts and errors. STANDIN_GPUS says how many there are.
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <string>
#include <utility>

#include "stream.h"

namespace {

thread_local int current = 0;
thread_local cudaError_t last_error = cudaSuccess;
std::atomic<bool> has_context[64];

// Read at the first use, as the driver does: a launcher may set the variable after a fork.
const std::vector<int>& visible() {
    static const auto& numbers = *[] {
        auto* found = new std::vector<int>;
        int count = getenv("STANDIN_GPUS") ? atoi(getenv("STANDIN_GPUS")) : 2;
        const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
        for (int number = 0; !chosen && number < count; number++) found->push_back(number);
        std::stringstream entries(chosen ? chosen : "");
        for (std::string entry; getline(entries, entry, ',') && atoi(entry.c_str()) < count;)
            found->push_back(atoi(entry.c_str()));
        return found;
    }();
    return numbers;
}

int succeed() { return 0; }

}  // namespace

int current_device() { return current; }
int physical_device() { return visible().at(current); }
void create_context() { has_context[current] = true; }
cudaError_t fail(cudaError_t error) { return last_error = error; }

extern "C" {

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
    *flags = 0, *active = has_context[device];
    return 0;
}

int cuCtxGetCurrent(void** context) {
    *context = has_context;
    return 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
    *function = reinterpret_cast<void*>(succeed);
    if (!strcmp(name, "cuDevicePrimaryCtxGetState")) *function = reinterpret_cast<void*>(cuDevicePrimaryCtxGetState);
    if (!strcmp(name, "cuCtxGetCurrent")) *function = reinterpret_cast<void*>(cuCtxGetCurrent);
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

void** __cudaRegisterFatBinary(void*) {
    static void* handle;
    return &handle;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
    *count = visible().size();
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
    *device = current;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= static_cast<int>(visible().size())) return fail(cudaErrorInvalidDevice);
    current = device;
    create_context();
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
    *properties = {};
    strcpy(properties->name, "Stand-in");
    properties->uuid.bytes[15] = visible().at(device) + 1;
    properties->pciBusID = visible().at(device);
    properties->major = 8;
    properties->totalGlobalMem = 16ul << 30;
    properties->multiProcessorCount = 8;
    properties->warpSize = 32;
    properties->maxThreadsPerBlock = 1024;
    properties->maxThreadsPerMultiProcessor = 2048;
    properties->sharedMemPerBlock = 48 << 10;
    properties->sharedMemPerBlockOptin = 160 << 10;
    properties->regsPerMultiprocessor = 64 << 10;
    for (int axis = 0; axis < 3; axis++) properties->maxThreadsDim[axis] = 1024, properties->maxGridSize[axis] = 65535;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
    *value = 1;
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
    *attributes = {};
    attributes->ptxVersion = attributes->binaryVersion = 80;
    attributes->maxThreadsPerBlock = 1024;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
    *blocks = 1;
    return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t) { return "cudaError"; }

const char* cudaGetErrorString(cudaError_t error) {
    switch (error) {
        case cudaErrorInvalidDevice: return "invalid device ordinal";
        case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
        case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
        default: return "unknown error";
    }
}
}
