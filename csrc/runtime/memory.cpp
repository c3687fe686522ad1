#include "runtime/memory.h"

#include <bit>

namespace kvmesh {
namespace {

Bytes allocate(Index bytes) {
    Bytes data(static_cast<char*>(std::aligned_alloc(64, round_up(bytes, 64))));
    if (!data) throw std::bad_alloc();
    return data;
}

}  // namespace

char* Scratch::reserve(Index bytes) {
    if (bytes > size_) {
        data_ = allocate(bytes + bytes / 2);
        size_ = bytes + bytes / 2;
    }
    return data();
}

std::unique_ptr<Arena::Loan> Arena::lend(Index bytes) {
    const int size_class = std::bit_width(size_t(std::max<Index>(bytes, 64) - 1));
    const std::lock_guard lock(mutex_);
    auto& spare = spare_[size_class];
    if (spare.empty()) spare.push_back(allocate(Index(1) << size_class));
    std::unique_ptr<Loan> loan(new Loan{shared_from_this(), size_class, std::move(spare.back())});
    spare.pop_back();
    return loan;
}

Arena::Loan::~Loan() {
    if (Index(1) << size_class > arena->keep_bytes_) return;
    const std::lock_guard lock(arena->mutex_);
    arena->spare_[size_class].push_back(std::move(data));
}

}  // namespace kvmesh
