// An NCCL communicator. Its messages are files in STANDIN_DIR.
#pragma once

#include <nccl.h>

#include <map>
#include <set>
#include <string>

#include "stream.h"

struct ncclComm {
    // The messages of one topic from one rank to another arrive in order.
    void post(const std::string& topic, int peer, const std::string& message);
    std::string take(const std::string& topic, int peer);  // waits for it, or until the communicator is aborted
    std::vector<std::string> exchange(const std::string& topic, const std::string& message);
    void hang();  // until it is aborted

    std::string id;
    int rank = 0, size = 0, splits = 0;
    std::atomic<bool> aborted{false};
    std::set<std::string> connections;
    Done last_launch = std::make_shared<std::atomic<bool>>(true);
    std::map<int, int> unacknowledged;  // sends, by peer
    std::map<int, int> passed_over;     // messages of collectives that ended without them, by peer

private:
    std::string next_file(const std::string& topic, int peer, bool outgoing);

    std::mutex mutex;
    std::map<std::string, long> counts;
};
