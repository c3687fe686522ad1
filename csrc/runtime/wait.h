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

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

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

    // The three stages of a wait. Each returns whether `done(value)` came true in its time.
    template <class Done>
    bool spin(Done done, Clock::duration time) const {
        for (const auto until = Clock::now() + time; !done(value());) {
            if (Clock::now() >= until) return false;
            _mm_pause();
        }
        return true;
    }

    template <class Done>
    bool yield(Done done, Clock::duration time) const {
        for (const auto until = Clock::now() + time; !spin(done, 5us); sched_yield()) {
            if (Clock::now() >= until) return false;
        }
        return true;
    }

    // It also returns, perhaps false, when the value changes. A null `time` sets no limit.
    template <class Done>
    bool sleep(Done done, const timespec* time = nullptr) {
        ++sleepers_;
        const uint32_t seen = value();
        if (!done(seen)) syscall(SYS_futex, &value_, FUTEX_WAIT, seen, time);
        --sleepers_;
        return done(value());
    }

private:
    void wake() {
        if (sleepers_.load()) syscall(SYS_futex, &value_, FUTEX_WAKE, INT_MAX);
    }

    std::atomic<uint32_t> value_{0}, sleepers_{0};
};

}  // namespace kvmesh
