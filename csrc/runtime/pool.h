// The threads that share a kernel's tasks.
//
// The caller works too, and waits only for tasks that another thread has begun. So a helper that
// gets no core, on a crowded machine, holds nobody up: the others take its tasks.
#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "runtime/wait.h"
#include "types.h"

namespace kvmesh {

class Pool {
public:
    explicit Pool(int threads);
    ~Pool();

    int size() const { return size_; }

    // Call `work(task, thread)` for each task below `count`. It must not throw. A thread takes
    // neighbouring tasks in order, so that it reads weights as one stream.
    template <class Work>
    void run(Index count, const Work& work) {
        share(count, &work, [](const void* work, Index task, int thread) {
            (*static_cast<const Work*>(work))(task, thread);
        });
    }

    // Call `work(row, thread)` for each row, in tasks large enough to be worth another thread.
    template <class Work>
    void for_rows(Index rows, Index row_values, const Work& work) {
        const Index each = ceil_div(kTaskValues, std::max<Index>(row_values, 1));
        run(ceil_div(rows, each), [&](Index task, int thread) {
            const Index end = std::min(rows, (task + 1) * each);
            for (Index row = task * each; row < end; ++row) work(row, thread);
        });
    }

private:
    using Call = void (*)(const void*, Index, int);
    struct alignas(64) Range {
        std::atomic<Index> next;
        Index end;
    };
    static constexpr Index kTaskValues = 4096;
    static constexpr uint32_t kOpen = 1u << 31;

    void share(Index count, const void* work, Call call);
    void take_tasks(int thread);
    void help(int thread);
    void stop();

    const int size_;
    std::unique_ptr<Range[]> ranges_;
    std::vector<std::thread> helpers_;
    const void* work_ = nullptr;
    Call call_ = nullptr;
    std::atomic<bool> stopping_{false};
    Signal round_;
    Signal present_;  // the helpers at work, plus kOpen while more may join
};

// Treats denormal numbers as zero while it lives: Intel's CPUs are very slow on them.
class FlushDenormals {
public:
    FlushDenormals() { _mm_setcsr(saved_ | 0x8040); }
    ~FlushDenormals() { _mm_setcsr(saved_); }

private:
    const unsigned saved_ = _mm_getcsr();
};

}  // namespace kvmesh
