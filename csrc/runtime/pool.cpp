#include "runtime/pool.h"

#include <pthread.h>

namespace kvmesh {
namespace {

// Longer than the gap between two kernels of a step, so that helpers sleep only between steps.
constexpr auto kAwake = 300us;

}  // namespace

Pool::Pool(int threads) : size_(std::max(threads, 1)), ranges_(new Range[size_]) {
    try {
        for (int thread = 1; thread < size_; ++thread) {
            helpers_.emplace_back(&Pool::help, this, thread);
        }
    } catch (...) {
        stop();
        throw;
    }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
    stopping_ = true;
    round_.add(1);
    for (auto& helper : helpers_) helper.join();
}

void Pool::share(Index count, const void* work, Call call) {
    if (count <= 1 || size_ == 1) {
        for (Index task = 0; task < count; ++task) call(work, task, 0);
        return;
    }
    work_ = work, call_ = call;
    for (int thread = 0; thread < size_; ++thread) {
        ranges_[thread].next.store(ceil_div(count * thread, size_), std::memory_order_relaxed);
        ranges_[thread].end = ceil_div(count * (thread + 1), size_);
    }
    present_.set(kOpen);
    round_.add(1);
    take_tasks(0);
    present_.add(-kOpen);
    // No yielding here: beside a busy process it would cost a time slice for every kernel.
    const auto all_left = [](uint32_t helpers) { return helpers == 0; };
    for (bool left = present_.spin(all_left, kAwake); !left;) left = present_.sleep(all_left);
}

void Pool::take_tasks(int thread) {
    for (int turn = 0; turn < size_; ++turn) {
        Range& range = ranges_[(thread + turn) % size_];
        while (range.next.load(std::memory_order_relaxed) < range.end) {
            const Index task = range.next.fetch_add(1, std::memory_order_relaxed);
            if (task < range.end) call_(work_, task, thread);
        }
    }
}

void Pool::help(int thread) {
    pthread_setname_np(pthread_self(), "kvmesh-kernels");
    const FlushDenormals flush;
    for (uint32_t seen = 0;;) {
        const auto is_new = [&](uint32_t round) { return round != seen; };
        for (bool begun = round_.yield(is_new, kAwake); !begun;) begun = round_.sleep(is_new);
        seen = round_.value();
        if (stopping_) return;
        for (uint32_t present = present_.value(); present & kOpen;) {
            if (present_.replace(present, present + 1)) {
                take_tasks(thread);
                present_.add(-1);
                break;
            }
        }
    }
}

}  // namespace kvmesh
