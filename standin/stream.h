// A CUDA stream: a thread that runs queued work in order.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

using Work = std::function<void()>;
using Done = std::shared_ptr<std::atomic<bool>>;

struct CUstream_st {
    explicit CUstream_st(int device) : device(device) {}

    void enqueue(Work work);  // or add it to the graph that is being captured
    bool has_room() const;
    Done mark();  // set once all that is queued now has run
    void wait_for(Done done);
    bool is_idle() const { return unfinished == 0; }

    const int device;
    std::atomic<bool> capturing{false};

private:
    void run();

    std::mutex mutex;
    std::condition_variable has_work;
    std::deque<Work> queue;
    std::atomic<long> unfinished{0};
    bool has_thread = false;
};

// The one graph capture that may be under way. Its work is replayed in the order in which it was issued.
struct Capture {
    std::vector<Work> graph;
    std::atomic<bool> active{false}, invalidated{false};
    cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
};
extern Capture& capture;

CUstream_st* new_stream();
CUstream_st* resolve(cudaStream_t stream);  // null is the current GPU's default stream
std::vector<CUstream_st*> all_streams();

void pause_host();  // one turn of a blocked host thread
inline void block_host_until(const std::function<bool()>& is_over) {
    while (!is_over()) pause_host();
}

// devices.cpp
int current_device();
int physical_device();
void create_context();
cudaError_t fail(cudaError_t error);
