// The matrix product, as a template over a vector type `V` and a reader `W` of weights.
//
// Nothing in this folder may call the standard library's templates: the linker keeps one copy of
// each, and it could be the one with instructions that this CPU lacks.
#pragma once

#include "isa/isa.h"

#define KVMESH_INLINE inline __attribute__((always_inline))
#ifdef KVMESH_EMULATED
#define KVMESH_UNROLL
#else
#define KVMESH_UNROLL _Pragma("GCC unroll 16")
#endif

namespace kvmesh {
namespace {

// A reader covers two steps of depth, which take `bytes` of a panel, in `parts` multiply-adds.
template <class V, DType dtype>
struct Widened {
    using Weights = typename V::F;
    static constexpr int parts = 2;
    static constexpr bool finishes = false;  // or `finish` makes real sums of what it adds up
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
        return V::add_product(a, w, sum);
    }
};

// Widens int8 to int16, and multiplies pairs of those. The sums' bits are those of integers.
template <class V>
struct Integers {
    using Weights = typename V::F;
    static constexpr int parts = 1;
    static constexpr bool finishes = true;
    static constexpr Index bytes = 2 * kPanel, operand_bytes = 4;

    static KVMESH_INLINE Weights weights(const char* w, int column, int) {
        return V::load_int8(w + 2 * column);
    }
    static KVMESH_INLINE Weights operand(const char* a, int) { return V::repeat_word(a); }
    static KVMESH_INLINE typename V::F add_product(Weights a, Weights w, typename V::F sum) {
        return V::add_int16_pairs(a, w, sum);
    }
    static KVMESH_INLINE typename V::F finish(typename V::F sum, const Product& p, Index row) {
        return V::from_int32(sum) * V::set(p.units[row]);
    }
};

// With a zero put before its exponent, an E4M3 number is a float16 that is 256 times too small.
template <class V>
struct Float8 : Widened<V, DType::float8> {
    static constexpr bool finishes = true;

    static KVMESH_INLINE typename V::F weights(const char* w, int column, int part) {
        const auto pairs = V::load_halves(w + 2 * column);
        return V::from_float16((part ? pairs : pairs << 8) >> 1 & short(0xbf80));
    }
    static KVMESH_INLINE typename V::F finish(typename V::F sum, const Product&, Index) {
        return sum * V::set(256);
    }
};

template <class V>
float to_int16(const float* from, void* to, Index count, float largest) {
    auto peaks = V::set(1e-30f);  // so that zeros have a unit too
    for (Index i = 0; i < count; i += V::lanes) {
        peaks = V::max(peaks, V::max(V::load(from + i), -V::load(from + i)));
    }
    const float peak = V::largest(peaks);
    const auto factor = V::set(largest / peak);
    for (Index i = 0; i < count; i += V::lanes) {
        V::store_int16(static_cast<char*>(to) + 2 * i, V::load(from + i) * factor);
    }
    return peak / largest;
}

constexpr int kShortTile = 4;  // in rows; such a tile waits for memory, not for arithmetic
constexpr Index kIntelInFlight = 6 << 10;  // `V::in_flight`, but for Sapphire Rapids
const char* const kNever = reinterpret_cast<const char*>(UINTPTR_MAX);

// The weights that a tile brings into the cache while it works, `pace` bytes for each of its steps.
struct Fetch {
    const char* next;
    Index pace;
    const char* turn;  // here a short tile's fetching goes on to the panels after its own

    template <int R, int P, int bytes>
    KVMESH_INLINE void lines(Index panel_stride, Index advance) {
        KVMESH_UNROLL for (int panel = 0; panel < P; ++panel) {
            KVMESH_UNROLL for (int line = 0; line < bytes; line += 64) {
                __builtin_prefetch(next + panel * panel_stride + line, 0, 2);
            }
        }
        next += advance;
        if constexpr (R <= kShortTile && P > 1) {
            if (next >= turn) next += (P - 1) * panel_stride, turn = kNever;
        }
    }
};

template <class V, class W>
struct DenseTiles {
    static constexpr const int* most_rows = V::most_rows;
    static constexpr Index bytes = W::bytes, in_flight = V::in_flight;

    static Index depth_bytes(const Product& p) { return p.depth / 2 * bytes; }

    // R rows by P panels, with every sum in a register. `most_rows[P - 1]` bounds R.
    template <int R, int P>
    static void tile(const Product& p, Index row, const char* w, float* c, Fetch fetch) {
        constexpr int per_panel = kPanel / V::lanes, N = P * per_panel;
        constexpr int held = R == 1 ? 1 : N;  // weights in registers at a time
        const Index a_stride = p.a_stride, panel_stride = p.panel_stride, c_stride = p.c_stride;
        const char* a = p.a + row * a_stride;
        typename V::F sums[R][N];
        KVMESH_UNROLL for (int r = 0; r < R; ++r) {
            KVMESH_UNROLL for (int n = 0; n < N; ++n) {
                const bool goes_on = p.accumulate && !W::finishes;
                sums[r][n] = goes_on ? V::load(c + r * c_stride + n * V::lanes) : V::set(0);
            }
        }
        for (const char* end = w + depth_bytes(p); w != end;) {
            fetch.lines<R, P, bytes>(panel_stride, fetch.pace);
            KVMESH_UNROLL for (int part = 0; part < W::parts; ++part) {
                // Hides that both parts load the same lines: keeping them would spill the sums.
                asm volatile("" : "+r"(w));
                KVMESH_UNROLL for (int first = 0; first < N; first += held) {
                    typename W::Weights weights[held];
                    KVMESH_UNROLL for (int i = 0, n = first; i < held; ++i, ++n) {
                        const char* panel = w + n / per_panel * panel_stride;
                        weights[i] = W::weights(panel, n % per_panel * V::lanes, part);
                    }
                    KVMESH_UNROLL for (int r = 0; r < R; ++r) {
                        const auto value = W::operand(a + r * a_stride, part);
                        KVMESH_UNROLL for (int i = 0, n = first; i < held; ++i, ++n) {
                            sums[r][n] = W::add_product(value, weights[i], sums[r][n]);
                        }
                    }
                }
            }
            w += W::bytes, a += W::operand_bytes;
        }
        KVMESH_UNROLL for (int r = 0; r < R; ++r) {
            KVMESH_UNROLL for (int n = 0; n < N; ++n) {
                float* to = c + r * c_stride + n * V::lanes;
                if constexpr (W::finishes) {
                    sums[r][n] = W::finish(sums[r][n], p, row + r);
                    if (p.accumulate) sums[r][n] += V::load(to);
                }
                V::store(to, sums[r][n]);
            }
        }
    }
};

// Calls the tile of exactly `rows` by `panels`, which are at most R and P.
template <class Tiles, int P, int R = Tiles::most_rows[P - 1], class... Args>
KVMESH_INLINE void tile_of(Index rows, Index panels, const Product& p, Args... args) {
    if constexpr (P > 1 && R == Tiles::most_rows[P - 1]) {
        if (panels < P) return tile_of<Tiles, P - 1>(rows, panels, p, args...);
    }
    if constexpr (R > 1) {
        if (rows < R) return tile_of<Tiles, P, R - 1>(rows, panels, p, args...);
    }
    Tiles::template tile<R, P>(p, args...);
}

template <class Tiles>
KVMESH_INLINE void cover(const Product& p) {
    // Two short tiles, which are wide, keep up with memory better than a tall one.
    constexpr Index low = Tiles::most_rows[kWidestTile - 1];
    const Index tallest = low >= kShortTile && p.rows <= 2 * low ? low : Tiles::most_rows[0];
    // Rows are shared out evenly, since a last tile of one or two would leave the multipliers idle.
    const Index tiles = ceil_div(p.rows, tallest), least = p.rows / tiles;
    const Index taller = p.rows - least * tiles;
    // Few rows take several panels at once: memory is fastest when it is read in several streams.
    Index widest = 1;
    while (widest < kWidestTile && least + (taller > 0) <= Tiles::most_rows[widest]) ++widest;
    // Each tile fetches its share of the next panels, so that memory is read at an even pace.
    const Index pace = ceil_div(Tiles::bytes, tiles), share = Tiles::depth_bytes(p) / tiles;
    Index ahead = p.ahead;
    bool turns = false;
    if (ahead == kNextPanels) {
        const Index in_flight = __builtin_cpu_is("intel") ? kIntelInFlight : Tiles::in_flight;
        turns = tiles == 1 && p.rows <= kShortTile && widest * p.panel_stride > 4 * in_flight;
        ahead = turns ? in_flight / widest : (widest < 2 ? 2 : widest) * p.panel_stride;
    }
    for (Index panel = 0; panel < p.panels; panel += widest) {
        const Index panels = p.panels - panel < widest ? p.panels - panel : widest;
        const char* w = p.w + panel * p.panel_stride;
        const char* turn = turns ? w + p.panel_stride : kNever;
        for (Index t = 0, row = 0; t < tiles; ++t) {
            const Index rows = least + (t < taller);
            tile_of<Tiles, kWidestTile>(rows, panels, p, row, w,
                                           p.c + row * p.c_stride + panel * kPanel,
                                           Fetch{w + ahead + t * share, pace, turn});
            row += rows;
        }
    }
}

template <class V, class W>
void multiply(const Product& p) {
    cover<DenseTiles<V, W>>(p);
}

}  // namespace
}  // namespace kvmesh
