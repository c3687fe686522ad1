// Memory that is reused from call to call, because fresh pages cost more than a small kernel does.
#pragma once

#include <array>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <vector>

#include "types.h"

namespace kvmesh {

struct Free {
    void operator()(void* data) const { std::free(data); }
};
using Bytes = std::unique_ptr<char, Free>;

// A kernel's working space. It only grows, and growing loses what it held.
class Scratch {
public:
    char* reserve(Index bytes);
    char* data() const { return data_.get(); }
    Rows rows(Index rows, Index cols) {
        return {reinterpret_cast<float*>(reserve(rows * cols * sizeof(float))), rows, cols, cols};
    }

private:
    Bytes data_;
    Index size_ = 0;
};

// Buffers for results. The one returned last is lent next, while it is still in the cache.
class Arena : public std::enable_shared_from_this<Arena> {
public:
    struct Loan {
        std::shared_ptr<Arena> arena;
        int size_class;
        Bytes data;
        ~Loan();
    };

    // Returned buffers of more than `keep_bytes` go back to the system.
    explicit Arena(Index keep_bytes) : keep_bytes_(keep_bytes) {}

    std::unique_ptr<Loan> lend(Index bytes);

private:
    const Index keep_bytes_;
    std::mutex mutex_;
    std::array<std::vector<Bytes>, 64> spare_;  // by the power of two of their size
};

}  // namespace kvmesh
