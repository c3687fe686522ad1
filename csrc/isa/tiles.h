// AMX's eight tile registers. The compilers' intrinsics do not say what memory they touch.
#pragma once

#include <immintrin.h>

#include "isa/multiply.h"

// Begins a lambda for `each_tile`.
#define KVMESH_EACH(i) [&]<int i>() __attribute__((always_inline))

namespace kvmesh {
namespace {

constexpr Index kTileRows = 16, kLine = 64, kTileBytes = kTileRows * kLine;

struct alignas(64) TileShapes {
    uint8_t palette = 1, unused[15] = {};
    uint16_t bytes[16] = {};  // of a row
    uint8_t rows[16] = {};

    // Loading shapes is slow, and clears the tiles. Torch may have loaded its own on this thread.
    KVMESH_INLINE void apply() const {
        __m512i current;
        asm volatile("sttilecfg %0" : "=m"(current));
        if (_mm512_cmpneq_epi64_mask(current, _mm512_load_si512(this))) {
            asm volatile("ldtilecfg %0" : : "m"(*this));
        }
    }
};

template <int tile>
KVMESH_INLINE void load_tile(const void* from, Index stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(tile) : "memory");
}

// For data that is read once, and should not push the rest out of L1.
template <int tile>
KVMESH_INLINE void stream_tile(const void* from, Index stride) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2"
                 :
                 : "r"(from), "r"(stride), "i"(tile)
                 : "memory");
}

template <int tile>
KVMESH_INLINE void store_tile(void* to, Index stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(tile) : "memory");
}

template <int tile>
KVMESH_INLINE void clear_tile() {
    asm volatile("tilezero %%tmm%c0" : : "i"(tile));
}

template <int sums, int a, int w>
KVMESH_INLINE void add_bfloat16_products() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sums), "i"(a), "i"(w));
}

// Calls `visit.operator()<i>()` for each i below `count`: a tile's number must be a constant.
template <int count, class Visit>
KVMESH_INLINE void each_tile(Visit visit) {
    if constexpr (count > 0) {
        each_tile<count - 1>(visit);
        visit.template operator()<count - 1>();
    }
}

}  // namespace
}  // namespace kvmesh
