// Making and ending communicators. The comments name what each rule follows in NCCL 2.30's source.
#include "communicator.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <random>
#include <sstream>

namespace {

thread_local std::string last_error;

std::string in_folder(const std::string& name) { return getenv("STANDIN_DIR") + ("/" + name); }
bool exists(const std::string& file) { return access(file.c_str(), F_OK) == 0; }

// init.cc, initTransportsRank: the host blocks until every member has come, and two on one GPU are refused.
ncclResult_t join(ncclComm_t* result, const std::string& id, int size, int rank) {
    auto* communicator = *result = new ncclComm;
    communicator->id = id, communicator->rank = rank, communicator->size = size;
    char host[256];
    gethostname(host, sizeof host);
    auto gpus = communicator->exchange("init", host + (" " + std::to_string(physical_device())));
    if (std::set<std::string>(gpus.begin(), gpus.end()).size() == gpus.size()) return ncclSuccess;
    last_error = "Multiple Ranks are using the same GPU/Partition.";
    return ncclInvalidUsage;
}

}  // namespace

std::string ncclComm::next_file(const std::string& topic, int peer, bool outgoing) {
    auto [sender, receiver] = outgoing ? std::pair(rank, peer) : std::pair(peer, rank);
    std::string series = id + "-" + topic + "-" + std::to_string(sender) + "-" + std::to_string(receiver);
    std::lock_guard<std::mutex> lock(mutex);
    return in_folder(series + "-" + std::to_string(counts[series + (outgoing ? ">" : "<")]++));
}

void ncclComm::post(const std::string& topic, int peer, const std::string& message) {
    std::string file = next_file(topic, peer, true);
    if (exists(in_folder("network-down"))) return;  // a test makes this file to lose every message
    std::ofstream(file + ".draft", std::ios::binary) << message;
    rename((file + ".draft").c_str(), file.c_str());
}

std::string ncclComm::take(const std::string& topic, int peer) {
    std::string file = next_file(topic, peer, false);
    while (!exists(file) && !aborted) usleep(200);
    std::stringstream message;
    message << std::ifstream(file, std::ios::binary).rdbuf();
    unlink(file.c_str());
    return message.str();
}

std::vector<std::string> ncclComm::exchange(const std::string& topic, const std::string& message) {
    std::vector<std::string> messages;
    for (int peer = 0; peer < size; peer++)
        if (peer != rank) post(topic, peer, message);
    for (int peer = 0; peer < size; peer++) messages.push_back(peer == rank ? message : take(topic, peer));
    return messages;
}

void ncclComm::hang() {
    while (!aborted) usleep(1000);
}

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t) { return "invalid usage"; }
const char* ncclGetLastError(ncclComm_t) { return last_error.c_str(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    std::random_device random;
    *id = {};
    snprintf(id->internal, sizeof id->internal, "%x%x", random(), random());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* result, int size, ncclUniqueId id, int rank) {
    return join(result, id.internal, size, rank);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* result, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
    return join(result, id.internal, size, rank);
}

// init.cc, commGetSplitInfo: an all-gather on the host over the whole parent, ranks with no colour included.
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* result, ncclConfig_t*) {
    std::string id = parent->id + "." + std::to_string(parent->splits++) + "." + std::to_string(color);
    auto choices = parent->exchange("split", std::to_string(color) + " " + std::to_string(key));
    *result = nullptr;
    if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
    int size = 0, rank = 0;
    for (int peer = 0; peer < parent->size; peer++) {
        int their_color = NCCL_SPLIT_NOCOLOR, their_key = 0;
        std::stringstream(choices[peer]) >> their_color >> their_key;
        size += their_color == color;
        rank += their_color == color && std::pair(their_key, peer) < std::pair(key, parent->rank);
    }
    return join(result, id, size, rank);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }

ncclResult_t ncclCommCount(const ncclComm_t communicator, int* size) {
    *size = communicator->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t communicator, int* rank) {
    *rank = communicator->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
    if (communicator) communicator->aborted = true;
    return ncclSuccess;
}

// init.cc, commDestroySync: the host waits for the communicator's own kernels, and for no peer.
ncclResult_t ncclCommFinalize(ncclComm_t communicator) {
    if (communicator) block_host_until([=] { return *communicator->last_launch || communicator->aborted; });
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) { return ncclCommFinalize(communicator); }
}
