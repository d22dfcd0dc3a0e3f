// Collectives, sends and receives. The comments name what each rule follows in NCCL 2.30's source.
#include <cstdlib>
#include <cstring>
#include <utility>

#include "communicator.h"

namespace {

using Parts = std::vector<std::string>;  // one for each rank

// A sender's kernel ends once its data is in the receiver's buffer: NCCL_STEPS slots of P2P_NVL_CHUNKSIZE bytes.
constexpr size_t SLOT_BYTES = 512 << 10;
constexpr int SLOTS = 8;

// One call. Those of a group run as one kernel: all give, then all take, then all see that their data was taken.
struct Task {
    ncclComm* communicator;
    CUstream_st* stream;
    std::vector<std::pair<std::string, int>> connects;  // the topic and the peer
    Work give, take, settle;
};
thread_local int group_depth = 0;
thread_local std::vector<Task> grouped;

size_t bytes_of(size_t count, ncclDataType_t type) {
    static const int sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return count * sizes[type];
}

std::string bytes_at(const void* address, size_t bytes) { return {static_cast<const char*>(address), bytes}; }

// transport.cc, ncclTransportP2pSetup: a connection's first use blocks the host until the peer's host is there too.
// That holds for each direction of a pair (enqueue.cc, p2pTaskAppend), and for a first collective (runtimeConn).
void connect(const std::vector<Task>& tasks) {
    std::vector<Work> handshakes;
    for (const Task& task : tasks)
        for (const auto& [topic, peer] : task.connects) {
            ncclComm* communicator = task.communicator;
            if (peer == communicator->rank || !communicator->connections.insert(topic + std::to_string(peer)).second)
                continue;
            communicator->post(topic, peer, "");
            std::string answer = topic == "to" ? "from" : topic == "from" ? "to" : topic;
            handshakes.push_back([=, peer = peer] { communicator->take(answer, peer); });
        }
    for (const Work& handshake : handshakes) handshake();
}

// enqueue.cc, ncclLaunchPrepare: a kernel waits for the communicator's last one, on whichever stream that was.
ncclResult_t launch() {
    if (group_depth || grouped.empty()) return ncclSuccess;
    std::vector<Task> tasks = std::exchange(grouped, {});
    connect(tasks);
    ncclComm* communicator = tasks[0].communicator;
    CUstream_st* stream = tasks[0].stream;
    cudaLaunchKernel(nullptr, {}, {}, nullptr, 0, stream);  // which blocks while the stream's queue is full
    if (!stream->capturing) stream->wait_for(communicator->last_launch);
    stream->enqueue([tasks = std::move(tasks)] {
        for (auto phase : {&Task::give, &Task::take, &Task::settle})
            for (const Task& task : tasks)
                if (task.*phase) (task.*phase)();
    });
    if (!stream->capturing) communicator->last_launch = stream->mark();
    return ncclSuccess;
}

// Every member tells every other what it calls. `source` is the one rank whose data this one needs, if it is not all.
// What NCCL does with calls that do not match is undefined. Here they hang.
ncclResult_t collective(ncclComm* communicator, cudaStream_t stream, const std::string& name, const void* input,
                        size_t bytes, std::function<void(const Parts&)> finish, int source = -1) {
    // enqueue.cc, ncclLaunchOneRank: alone, it is at most a copy. So a benchmark there times only torch's own work.
    if (communicator->size == 1 && resolve(stream)->is_idle() && !resolve(stream)->capturing) {
        finish({bytes_at(input, bytes)});
        return ncclSuccess;
    }
    std::string call = name + " " + std::to_string(bytes) + ":";
    Task task{communicator, resolve(stream)};
    for (int step : {1, communicator->size - 1})
        task.connects.emplace_back("ring", (communicator->rank + step) % communicator->size);
    task.give = [=] {
        for (int peer = 0; peer < communicator->size; peer++)
            if (peer != communicator->rank) communicator->post("collective", peer, call + bytes_at(input, bytes));
    };
    task.take = [=] {
        Parts parts(communicator->size);
        for (int peer = 0; peer < communicator->size; peer++) {
            if (peer == communicator->rank) {
                parts[peer] = bytes_at(input, bytes);
            } else if (source >= 0 && peer != source && bytes <= SLOT_BYTES) {
                communicator->passed_over[peer]++;
            } else {
                for (int& old = communicator->passed_over[peer]; old; old--) communicator->take("collective", peer);
                parts[peer] = communicator->take("collective", peer);
                if (parts[peer].compare(0, call.size(), call)) return communicator->hang();
                parts[peer].erase(0, call.size());
            }
        }
        finish(parts);
    };
    grouped.push_back(std::move(task));
    return launch();
}

template <class Number>
void combine(std::string& total, const std::string& part, ncclRedOp_t reduction) {
    auto* totals = reinterpret_cast<Number*>(total.data());
    auto* values = reinterpret_cast<const Number*>(part.data());
    for (size_t at = 0; at < total.size() / sizeof(Number); at++)
        totals[at] = reduction == ncclMax   ? std::max(totals[at], values[at])
                     : reduction == ncclMin ? std::min(totals[at], values[at])
                                            : totals[at] + values[at];
}

// Right for the sum, the minimum and the maximum of the usual types. Otherwise it is at least the same on every rank.
std::string reduced(const Parts& parts, ncclDataType_t type, ncclRedOp_t reduction) {
    std::string total = parts[0];
    for (size_t rank = 1; rank < parts.size(); rank++) {
        if (type == ncclFloat32) combine<float>(total, parts[rank], reduction);
        if (type == ncclInt32) combine<int32_t>(total, parts[rank], reduction);
        if (type == ncclInt64) combine<int64_t>(total, parts[rank], reduction);
    }
    return total;
}

}  // namespace

extern "C" {

ncclResult_t ncclGroupStart() {
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    group_depth--;
    return launch();
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                           ncclComm_t communicator, cudaStream_t stream) {
    size_t bytes = bytes_of(count, type);
    auto finish = [=](const Parts& parts) { memcpy(output, reduced(parts, type, reduction).data(), bytes); };
    return collective(communicator, stream, "all_reduce", input, bytes, finish);
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                        int root, ncclComm_t communicator, cudaStream_t stream) {
    size_t bytes = bytes_of(count, type);
    bool is_root = communicator->rank == root;
    auto finish = [=](const Parts& parts) {
        if (is_root) memcpy(output, reduced(parts, type, reduction).data(), bytes);
    };
    int source = is_root ? -1 : communicator->rank;
    return collective(communicator, stream, "reduce to " + std::to_string(root), input, bytes, finish, source);
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
    size_t bytes = bytes_of(count, type);
    auto finish = [=](const Parts& parts) { memcpy(output, parts[root].data(), bytes); };
    return collective(communicator, stream, "broadcast from " + std::to_string(root), input, bytes, finish, root);
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t communicator,
                       cudaStream_t stream) {
    return ncclBroadcast(data, data, count, type, root, communicator, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t communicator,
                           cudaStream_t stream) {
    size_t bytes = bytes_of(count, type);
    auto finish = [=](const Parts& parts) {
        for (size_t rank = 0; rank < parts.size(); rank++)
            memcpy(static_cast<char*>(output) + rank * bytes, parts[rank].data(), bytes);
    };
    return collective(communicator, stream, "all_gather", input, bytes, finish);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t communicator, cudaStream_t stream) {
    size_t bytes = bytes_of(count, type), offset = bytes * communicator->rank;
    auto finish = [=](const Parts& parts) { memcpy(output, reduced(parts, type, reduction).data() + offset, bytes); };
    return collective(communicator, stream, "reduce_scatter", input, bytes * communicator->size, finish);
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
    size_t bytes = bytes_of(count, type);
    int room = bytes > SLOT_BYTES || getenv("STANDIN_RENDEZVOUS") ? 0 : SLOTS;
    auto give = [=] { communicator->post("message", peer, bytes_at(input, bytes)); };
    auto settle = [=] {
        for (int& ahead = ++communicator->unacknowledged[peer]; ahead > room; ahead--)
            communicator->take("taken", peer);
    };
    grouped.push_back({communicator, resolve(stream), {{"to", peer}}, give, nullptr, settle});
    return launch();
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
    size_t bytes = bytes_of(count, type);
    auto take = [=] {
        std::string message = communicator->take("message", peer);
        if (message.size() != bytes) return communicator->hang();
        memcpy(output, message.data(), bytes);
        communicator->post("taken", peer, "");
    };
    grouped.push_back({communicator, resolve(stream), {{"from", peer}}, nullptr, take, nullptr});
    return launch();
}

// enqueue.cc, taskAppend: these two are sends and receives.
ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t communicator,
                          cudaStream_t stream) {
    size_t bytes = bytes_of(count, type);
    ncclGroupStart();
    for (int peer = 0; peer < communicator->size; peer++) {
        ncclSend(static_cast<const char*>(input) + peer * bytes, count, type, peer, communicator, stream);
        ncclRecv(static_cast<char*>(output) + peer * bytes, count, type, peer, communicator, stream);
    }
    return ncclGroupEnd();
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                        ncclComm_t communicator, cudaStream_t stream) {
    ncclGroupStart();
    ncclSend(input, count, type, root, communicator, stream);
    for (int peer = 0; communicator->rank == root && peer < communicator->size; peer++)
        ncclRecv(static_cast<char*>(output) + peer * bytes_of(count, type), count, type, peer, communicator, stream);
    return ncclGroupEnd();
}
}
