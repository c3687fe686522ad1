// Waiting without starving anyone: spin briefly, then offer the core to others, then sleep.
#pragma once

#include <immintrin.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>

namespace kvmesh {

// A number whose changes threads can wait for, also from other processes. All zeros is a valid one.
class alignas(64) Signal {
public:
    uint32_t value() const { return value_.load(); }

    void set(uint32_t value) {
        value_.store(value);
        wake();
    }

    uint32_t add(uint32_t amount) {
        const uint32_t before = value_.fetch_add(amount);
        wake();
        return before;
    }

    bool replace(uint32_t& expected, uint32_t value) {
        return value_.compare_exchange_weak(expected, value);
    }

    // Wait until `done(value)`, asleep once `awake` has passed. With `nap`, sleep once for at most
    // that long, and return false if that was not enough.
    template <class Done>
    bool wait(Done done, std::chrono::microseconds awake, const timespec* nap = nullptr) {
        const auto until = std::chrono::steady_clock::now() + awake;
        do {
            for (int spin = 0; spin < kSpins; ++spin) {
                if (done(value())) return true;
                _mm_pause();
            }
            sched_yield();
        } while (std::chrono::steady_clock::now() < until);
        do {
            ++sleepers_;
            const uint32_t seen = value();
            if (!done(seen)) syscall(SYS_futex, &value_, FUTEX_WAIT, seen, nap);
            --sleepers_;
            if (done(value())) return true;
        } while (!nap);
        return false;
    }

private:
    static constexpr int kSpins = 512;  // some 10 microseconds

    void wake() {
        if (sleepers_.load()) syscall(SYS_futex, &value_, FUTEX_WAKE, INT_MAX);
    }

    std::atomic<uint32_t> value_{0}, sleepers_{0};
};

}  // namespace kvmesh
