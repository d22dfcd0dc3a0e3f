// Device memory is host memory. It is never freed, as queued work may still use it.
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

#include "stream.h"

namespace {

constexpr size_t ALIGNMENT = 512;

struct Allocation {
    size_t bytes;
    cudaMemoryType type;
    int device;
};
std::mutex& mutex = *new std::mutex;
auto& allocations = *new std::map<const char*, Allocation>;

cudaError_t allocate(void** address, size_t bytes, cudaMemoryType type) {
    *address = memset(aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 1) * ALIGNMENT), 0, bytes);
    std::lock_guard<std::mutex> lock(mutex);
    allocations[static_cast<char*>(*address)] = {bytes, type, current_device()};
    return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** address, size_t bytes) {
    create_context();
    return allocate(address, bytes, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
    return allocate(address, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    create_context();
    *free = *total = 16ul << 30;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
    auto address = static_cast<const char*>(pointer);
    *attributes = {};
    std::lock_guard<std::mutex> lock(mutex);
    auto found = allocations.upper_bound(address);
    if (found == allocations.begin()) return cudaSuccess;
    const auto& [start, allocation] = *--found;
    if (address < start + allocation.bytes) attributes->type = allocation.type, attributes->device = allocation.device;
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    if (resolve(stream)->is_idle() && !resolve(stream)->capturing) {  // waking its thread would swamp a benchmark
        memmove(target, source, bytes);
    } else if (kind == cudaMemcpyHostToDevice) {  // the host may reuse its buffer once this returns
        std::string staged(static_cast<const char*>(source), bytes);
        resolve(stream)->enqueue([=] { memcpy(target, staged.data(), bytes); });
    } else {
        resolve(stream)->enqueue([=] { memmove(target, source, bytes); });
    }
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
    resolve(stream)->enqueue([=] { memset(target, value, bytes); });
    return cudaSuccess;
}
}
