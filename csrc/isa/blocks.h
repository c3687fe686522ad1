// The product with integer or fp4 weights, in integer dot products over blocks of the depth.
#pragma once

#include "isa/multiply.h"

namespace kvmesh {
namespace {

template <class V>
KVMESH_INLINE typename V::F load_scales(const char* header, DType type, int column) {
    if (type == DType::bfloat16) return V::load_bfloat16(header + 2 * column);
    if (type == DType::float16) return V::load_float16(header + 2 * column);
    return V::load(reinterpret_cast<const float*>(header) + column);
}

// A reader `W` covers eight steps of depth, which take `bytes` of a panel, in two dot products.
// Its sums have the bits of integers, and `total` turns them into floats.
template <class V, class W, int block>
struct BlockTiles {
    using F = typename V::F;
    static constexpr const int* most_rows = V::most_block_rows;
    static constexpr Index bytes = W::bytes, in_flight = V::in_flight;

    static Index depth_bytes(const Product& p) {
        return p.depth / 8 * bytes + ceil_div(p.depth, p.coding->group) * p.coding->header;
    }

    template <int R, int P>
    __attribute__((noinline)) static void tile(const Product& p, Index row, const char* w, float* c,
                                               Fetch fetch) {
        constexpr int per_panel = kPanel / V::lanes, N = P * per_panel;
        constexpr int held = R == 1 ? 1 : N;  // weights in registers at a time
        const Coding& coding = *p.coding;
        const Index a_stride = p.a_stride, panel_stride = p.panel_stride, c_stride = p.c_stride;
        const Index header_pace = coding.header * fetch.pace / bytes;
        const char* a = p.a + row * a_stride;
        F sums[R][N], scales[N], zeros[N];
        KVMESH_UNROLL for (int n = 0; n < N; ++n) {
            scales[n] = V::set(1), zeros[n] = V::set(0);
            KVMESH_UNROLL for (int r = 0; r < R; ++r) {
                sums[r][n] = p.accumulate ? V::load(c + r * c_stride + n * V::lanes) : V::set(0);
            }
        }
        // The dot products need the registers, so what is used once in a block stays in memory.
        const auto set_aside = [&] {
            if constexpr (V::lanes == 8 || R * N > 12) asm volatile("" : "+m"(sums), "+m"(scales));
            asm volatile("" : "+m"(zeros));
        };
        const auto read_header = [&](F* to, const char* from, DType type) __attribute__((always_inline)) {
            KVMESH_UNROLL for (int n = 0; n < N; ++n) {
                to[n] = load_scales<V>(from + n / per_panel * panel_stride, type, n % per_panel * V::lanes);
            }
        };
        for (Index left = p.depth, in_group = 0; left > 0; left -= block, in_group -= block) {
            if (in_group == 0 && coding.header) {
                if (coding.scale_type == DType::bfloat16) read_header(scales, w, DType::bfloat16);
                else if (coding.scale_type == DType::float16) read_header(scales, w, DType::float16);
                else read_header(scales, w, DType::float32);
                if (coding.zeros) read_header(zeros, w + coding.zeros, DType::bfloat16);
                w += coding.header, in_group = coding.group;
                fetch.lines<R, P, 64>(panel_stride, header_pace);
            }
            set_aside();
            asm volatile("" : "+r"(a));  // or GCC keeps a pointer for each row, on the stack
            const auto head = [&](int r) { return (const BlockHead*)(a + r * a_stride); };
            F dots[R][N];
            KVMESH_UNROLL for (int r = 0; r < R; ++r) {
                KVMESH_UNROLL for (int n = 0; n < N; ++n) dots[r][n] = V::repeat_word((const char*)&head(r)->start);
            }
            KVMESH_UNROLL for (int step = 0; step < block; step += 8) {
                fetch.lines<R, P, bytes>(panel_stride, fetch.pace);
                KVMESH_UNROLL for (int part = 0; part < 2; ++part) {
                    asm volatile("" : "+r"(w));  // as in `DenseTiles`
                    KVMESH_UNROLL for (int first = 0; first < N; first += held) {
                        F weights[held];
                        KVMESH_UNROLL for (int i = 0, n = first; i < held; ++i, ++n) {
                            const char* panel = w + n / per_panel * panel_stride;
                            weights[i] = W::weights(panel, n % per_panel * V::lanes, part);
                        }
                        KVMESH_UNROLL for (int r = 0; r < R; ++r) {
                            const F value = V::repeat_word((const char*)(head(r) + 1) + step + 4 * part);
                            KVMESH_UNROLL for (int i = 0, n = first; i < held; ++i, ++n) {
                                dots[r][n] = W::add_dots(value, weights[i], dots[r][n]);
                            }
                        }
                    }
                }
                w += bytes;
            }

            set_aside();
            KVMESH_UNROLL for (int r = 0; r < R; ++r) {
                KVMESH_UNROLL for (int n = 0; n < N; ++n) dots[r][n] = W::total(dots[r][n]);
            }
            if (coding.zeros) {
                KVMESH_UNROLL for (int r = 0; r < R; ++r) {
                    const F minus_sum = V::set(head(r)->minus_sum);
                    KVMESH_UNROLL for (int n = 0; n < N; ++n) dots[r][n] = V::fma(zeros[n], minus_sum, dots[r][n]);
                }
            }
            KVMESH_UNROLL for (int r = 0; r < R; ++r) {
                const F unit = V::set(head(r)->unit);
                KVMESH_UNROLL for (int n = 0; n < N; ++n) {
                    sums[r][n] = V::fma(dots[r][n], scales[n] * unit, sums[r][n]);
                }
            }
            a += sizeof(BlockHead) + block;
        }
        KVMESH_UNROLL for (int r = 0; r < R; ++r) {
            KVMESH_UNROLL for (int n = 0; n < N; ++n) V::store(c + r * c_stride + n * V::lanes, sums[r][n]);
        }
    }
};

template <class V, class W>
void multiply_blocks(const Product& p) {
    if constexpr (W::longest_block == 32) {
        if (p.block == 32) return cover<BlockTiles<V, W, 32>>(p);
    }
    cover<BlockTiles<V, W, 16>>(p);
}

template <class V, class W>
constexpr BlockKernel block_kernel() {
    return {multiply_blocks<V, W>, W::longest_block, W::narrow};
}

// Twice each E2M1 number, plus `middle_of(Code::fp4)`, in every 16 bytes of a vector.
#define KVMESH_E2M1 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0
constexpr uint8_t kE2M1[64] = {KVMESH_E2M1, KVMESH_E2M1, KVMESH_E2M1, KVMESH_E2M1};

}  // namespace
}  // namespace kvmesh
