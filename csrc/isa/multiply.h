// The matrix product, as a template over a vector type `V` and a reader `W` of weights.
//
// Nothing in this folder may call the standard library's templates: the linker keeps one copy of
// each, and it could be the one with instructions that this CPU lacks.
#pragma once

#include "isa/isa.h"

#define KVMESH_INLINE inline __attribute__((always_inline))
#define KVMESH_UNROLL _Pragma("GCC unroll 16")

namespace kvmesh {
namespace {

// A reader covers two steps of depth, which take `bytes` of a panel, in `parts` multiply-adds.
template <class V, DType dtype>
struct Widened {
    using Weights = typename V::F;
    static constexpr int parts = 2;
    static constexpr Index bytes = 2 * kPanel * size_of(dtype), operand_bytes = 8;

    static KVMESH_INLINE Weights weights(const char* w, int column, int part) {
        if constexpr (dtype == DType::bfloat16) {
            return part ? V::high_bfloat16(w + 4 * column) : V::low_bfloat16(w + 4 * column);
        } else if constexpr (dtype == DType::float16) {
            return V::load_float16(w + 2 * (part * kPanel + column));
        } else {
            return V::load(reinterpret_cast<const float*>(w) + part * kPanel + column);
        }
    }
    static KVMESH_INLINE Weights operand(const char* a, int part) {
        return V::set(reinterpret_cast<const float*>(a)[part]);
    }
    static KVMESH_INLINE typename V::F add_product(Weights a, Weights w, typename V::F sum) {
        return V::fma(a, w, sum);
    }
};

// R rows by P panels, with every sum in a register.
template <class V, class W, int R, int P>
void tile(const Product& p, const char* a, const char* w, float* c, const char* fetch, Index pace) {
    constexpr int per_panel = kPanel / V::lanes, N = P * per_panel;
    const Index a_stride = p.a_stride, panel_stride = p.panel_stride, c_stride = p.c_stride;
    typename V::F sums[R][N];
    KVMESH_UNROLL for (int r = 0; r < R; ++r) {
        KVMESH_UNROLL for (int n = 0; n < N; ++n) {
            sums[r][n] = p.accumulate ? V::load(c + r * c_stride + n * V::lanes) : V::set(0);
        }
    }
    for (const char* end = w + p.depth / 2 * W::bytes; w != end;) {
        KVMESH_UNROLL for (int panel = 0; panel < P; ++panel) {
            KVMESH_UNROLL for (int line = 0; line < W::bytes; line += 64) {
                __builtin_prefetch(fetch + panel * panel_stride + line, 0, 2);
            }
        }
        KVMESH_UNROLL for (int part = 0; part < W::parts; ++part) {
            // Hides that both parts load the same lines: keeping them would spill the sums.
            asm volatile("" : "+r"(w));
            typename W::Weights weights[N];
            KVMESH_UNROLL for (int n = 0; n < N; ++n) {
                weights[n] =
                    W::weights(w + n / per_panel * panel_stride, n % per_panel * V::lanes, part);
            }
            KVMESH_UNROLL for (int r = 0; r < R; ++r) {
                const auto value = W::operand(a + r * a_stride, part);
                KVMESH_UNROLL for (int n = 0; n < N; ++n) {
                    sums[r][n] = W::add_product(value, weights[n], sums[r][n]);
                }
            }
        }
        w += W::bytes, a += W::operand_bytes, fetch += pace;
    }
    KVMESH_UNROLL for (int r = 0; r < R; ++r) {
        KVMESH_UNROLL for (int n = 0; n < N; ++n) {
            V::store(c + r * c_stride + n * V::lanes, sums[r][n]);
        }
    }
}

// Calls the tile of exactly `rows` rows, which is at most R.
template <class V, class W, int R, int P, class... Args>
KVMESH_INLINE void tile_of(Index rows, const Product& p, Args... args) {
    if constexpr (R > 1) {
        if (rows < R) return tile_of<V, W, R - 1, P>(rows, p, args...);
    }
    tile<V, W, R, P>(p, args...);
}

template <class V, class W>
void multiply(const Product& p) {
    // Rows are shared out evenly, since a last tile of one or two would leave the multipliers idle.
    const Index tiles = ceil_div(p.rows, V::tile_rows), least = p.rows / tiles;
    const Index taller = p.rows - least * tiles;
    const bool paired = least + (taller > 0) <= V::paired_rows;
    // Each tile fetches its share of the next panels, so that memory is read at an even pace.
    const Index pace = ceil_div(W::bytes, tiles), share = p.depth / 2 * W::bytes / tiles;
    for (Index panel = 0; panel < p.panels;) {
        const bool two = paired && panel + 1 < p.panels;
        const char* w = p.w + panel * p.panel_stride;
        for (Index t = 0, row = 0; t < tiles; ++t) {
            const Index rows = least + (t < taller);
            const char *a = p.a + row * p.a_stride, *fetch = w + p.ahead + t * share;
            float* c = p.c + row * p.c_stride + panel * kPanel;
            if (two) {
                tile_of<V, W, V::paired_rows, 2>(rows, p, a, w, c, fetch, pace);
            } else {
                tile_of<V, W, V::tile_rows, 1>(rows, p, a, w, c, fetch, pace);
            }
            row += rows;
        }
        panel += two ? 2 : 1;
    }
}

}  // namespace
}  // namespace kvmesh
