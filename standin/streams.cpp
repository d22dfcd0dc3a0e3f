// Streams, events and kernels. A kernel computes nothing.
#include <sched.h>
#include <unistd.h>

#include <cstdlib>
#include <thread>

#include "stream.h"

namespace {

constexpr long LAUNCH_QUEUE = 1024;  // a host that is this far ahead of a stream blocks in its next launch

// Never freed, as streams run on while the process exits.
std::mutex& registry_mutex = *new std::mutex;
std::vector<CUstream_st*>& registry = *new std::vector<CUstream_st*>;
std::atomic<CUstream_st*> default_streams[64];

thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

// CUDA forbids a call that looks at a GPU's progress during a capture, from any thread that has not opted out.
bool breaks_capture() {
    if (!capture.active || capture.mode != cudaStreamCaptureModeGlobal || capture_mode != capture.mode) return false;
    return capture.invalidated = true;
}

}  // namespace

struct CUevent_st {
    Done last() {
        std::lock_guard<std::mutex> lock(mutex);
        return done;
    }
    std::mutex mutex;
    Done done = std::make_shared<std::atomic<bool>>(true);
    bool captured = false;
};

void CUstream_st::enqueue(Work work) {
    if (capturing) return capture.graph.push_back(std::move(work));
    std::lock_guard<std::mutex> lock(mutex);
    queue.push_back(std::move(work));
    unfinished++;
    if (!has_thread) std::thread(&CUstream_st::run, this).detach();
    has_thread = true;
    has_work.notify_one();
}

void CUstream_st::run() {
    for (;;) {
        std::unique_lock<std::mutex> lock(mutex);
        has_work.wait(lock, [this] { return !queue.empty(); });
        Work work = std::move(queue.front());
        queue.pop_front();
        lock.unlock();
        work();
        unfinished--;
    }
}

bool CUstream_st::has_room() const { return unfinished < LAUNCH_QUEUE; }

Done CUstream_st::mark() {
    Done done = std::make_shared<std::atomic<bool>>(is_idle() || capturing);
    if (!*done) enqueue([done] { *done = true; });
    return done;
}

void CUstream_st::wait_for(Done done) {
    if (*done) return;
    enqueue([done] {
        while (!*done) usleep(200);
    });
}

CUstream_st* new_stream() {
    std::lock_guard<std::mutex> lock(registry_mutex);
    return registry.emplace_back(new CUstream_st(current_device()));
}

CUstream_st* resolve(cudaStream_t stream) {
    if (stream != nullptr && stream != cudaStreamLegacy && stream != cudaStreamPerThread) return stream;
    auto& own = default_streams[current_device()];
    CUstream_st* none = nullptr;
    if (own == nullptr) own.compare_exchange_strong(none, new_stream());
    return own;
}

std::vector<CUstream_st*> all_streams() {
    std::lock_guard<std::mutex> lock(registry_mutex);
    return registry;
}

// CUDA spins by default, and sleeps under cudaDeviceScheduleBlockingSync.
void pause_host() {
    if (getenv("STANDIN_SLEEPY")) usleep(500);
    else sched_yield();
}

extern "C" {

// For programs: a kernel that takes this long.
void standin_work(cudaStream_t stream, int milliseconds) {
    resolve(stream)->enqueue([milliseconds] { usleep(milliseconds * 1000); });
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
    block_host_until([stream] { return resolve(stream)->has_room(); });
    if (!resolve(stream)->is_idle()) resolve(stream)->enqueue([] {});
    return cudaSuccess;
}

// What `kernel<<<…>>>` comes down to. The stream is kept between the two calls.
static thread_local cudaStream_t launch_stream;

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
    launch_stream = stream;
    return 0;
}

cudaError_t __cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
    return cudaLaunchKernel(nullptr, {}, {}, nullptr, 0, launch_stream);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0, *greatest = -3;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
    create_context();
    *stream = new_stream();
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
    return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return resolve(stream)->is_idle() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    if (resolve(stream)->capturing) capture.invalidated = true;
    if (resolve(stream)->capturing || breaks_capture()) return fail(cudaErrorStreamCaptureUnsupported);
    block_host_until([done = resolve(stream)->mark()] { return done->load(); });
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    if (breaks_capture()) return fail(cudaErrorStreamCaptureUnsupported);
    for (CUstream_st* stream : all_streams())
        if (stream->device == current_device()) block_host_until([stream] { return stream->is_idle(); });
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    if (event->captured && capture.active) resolve(stream)->capturing = true;
    resolve(stream)->wait_for(event->last());
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
    *event = new CUevent_st;
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    std::lock_guard<std::mutex> lock(event->mutex);
    event->done = resolve(stream)->mark();
    event->captured = resolve(stream)->capturing;
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    if (breaks_capture()) return fail(cudaErrorStreamCaptureUnsupported);
    return *event->last() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    if (breaks_capture()) return fail(cudaErrorStreamCaptureUnsupported);
    block_host_until([done = event->last()] { return done->load(); });
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
    *milliseconds = 1;
    return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    std::swap(capture_mode, *mode);
    return cudaSuccess;
}
}
