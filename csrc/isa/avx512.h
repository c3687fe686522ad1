// AVX-512's vector type, and its readers of weights.
#pragma once

#ifdef KVMESH_EMULATED
#include "isa/avx512_emulation.h"
#else
#include <immintrin.h>
#endif

#include "isa/blocks.h"

namespace kvmesh {
namespace {

struct V {
    using F = __m512;
    static constexpr int lanes = 16;
    // 16 sums cover the 6 cycles that VDPBF16PS takes on each of Zen's two pipes.
    static constexpr int most_rows[kWidestTile] = {8, 8, 4, 4};
    // These tiles hold two registers for each sum: that of the block, and that of the row.
    static constexpr int most_block_rows[kWidestTile] = {6, 6, 4, 4};
    static constexpr Index in_flight = 6 << 10;  // as in avx2.cpp, but for Zen 4

    static F set(float x) { return _mm512_set1_ps(x); }
    static F load(const float* p) { return _mm512_loadu_ps(p); }
    static void store(float* p, F x) { _mm512_storeu_ps(p, x); }
    static F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
    static F add_product(F a, F b, F sum) { return fma(a, b, sum); }
    static F max(F a, F b) { return _mm512_max_ps(a, b); }
    static F min(F a, F b) { return _mm512_min_ps(a, b); }
    static F load_float16(const char* p) {
        return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p));
    }
    static F low_bits_to_exponent(F x) { return (F)_mm512_slli_epi32((__m512i)x, 23); }

    static __m512i bits(const char* p) { return (__m512i)load((const float*)p); }
    static F low_bfloat16(const char* p) { return (F)_mm512_slli_epi32(bits(p), 16); }
    static F high_bfloat16(const char* p) { return (F)(bits(p) & _mm512_set1_epi32(0xffff0000)); }
    using Halves = short __attribute__((vector_size(32)));
    static Halves load_halves(const char* p) { return (Halves)_mm256_loadu_si256((const __m256i*)p); }
    static F from_float16(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
    static F load_bfloat16(const char* p) {
        return (F)_mm512_slli_epi32(_mm512_cvtepu16_epi32((__m256i)load_halves(p)), 16);
    }

    static __m512i int8_words(const char* p) {
        return _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)p));
    }
    static F load_int8(const char* p) { return (F)int8_words(p); }
    static F repeat_word(const char* p) { return (F)_mm512_set1_epi32(*(const int*)p); }
    static F add_int16_pairs(F a, F b, F sum) {
#ifdef KVMESH_EMULATED
        return (F)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#else
        // Given the intrinsic, GCC copies each sum to another register and back.
        asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
#endif
    }
    static F from_int32(F x) { return _mm512_cvtepi32_ps((__m512i)x); }
    static void store_int16(char* p, F x) {
        _mm256_storeu_si256((__m256i*)p, _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(x)));
    }

    static float sum(F x) { return _mm512_reduce_add_ps(x); }
    static float largest(F x) { return _mm512_reduce_max_ps(x); }
};

// Reads bfloat16 weights as they are: one instruction covers two steps of depth.
struct Paired {
    using Weights = __m512bh;
    static constexpr int parts = 1;
    static constexpr bool finishes = false;
    static constexpr Index bytes = 64, operand_bytes = 4;

    static Weights weights(const char* w, int, int) { return (Weights)V::load((const float*)w); }
    static Weights operand(const char* a, int) { return (Weights)V::repeat_word(a); }
    static V::F add_product(Weights a, Weights w, V::F sum) { return _mm512_dpbf16_ps(sum, a, w); }
};

// Reads E4M3 numbers as bfloat16, exactly. The eight with a zero exponent are looked up.
struct PairedFloat8 : Paired {
    static constexpr Index bytes = 32;
    static constexpr uint16_t kSmall[32] = {0,      0x3b00, 0x3b80, 0x3bc0,
                                            0x3c00, 0x3c20, 0x3c40, 0x3c60};

    static KVMESH_INLINE Weights weights(const char* w, int, int) {
        const auto twice = [](uint32_t word) { return _mm512_set1_epi32(word << 16 | word); };
        const __m512i x = V::int8_words(w), small = (__m512i)V::load((const float*)kSmall);
        const __m512i normal =
            _mm512_add_epi16(_mm512_slli_epi16(x, 4) & twice(0x07f0), twice((127 - 7) << 7));
        const auto tiny = _mm512_testn_epi16_mask(x, twice(0x78));
        const __m512i magnitude = _mm512_mask_permutexvar_epi16(normal, tiny, x, small);
        return (Weights)(magnitude | (x & twice(0x8000)));
    }
};

// Multiplies four weights by four 8-bit activations in each lane.
template <Code code>
struct Quads {
    static constexpr int longest_block = 32;
    static constexpr Narrow narrow = Narrow::nothing;
    static constexpr Index bytes = kPanel * bits_of(code);

    static KVMESH_INLINE V::F weights(const char* w, int, int part) {
        if constexpr (code == Code::int8) return (V::F)V::bits(w + 64 * part);
        const __m512i x = V::bits(w);
        const __m512i own = (part ? _mm512_srli_epi32(x, 4) : x) & _mm512_set1_epi32(0x0f0f0f0f);
        if constexpr (code == Code::int4) return (V::F)own;
        return (V::F)_mm512_shuffle_epi8(V::bits((const char*)kE2M1), own);
    }
    static V::F add_dots(V::F a, V::F w, V::F sum) {
#ifdef KVMESH_EMULATED
        return (V::F)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)a);
#else
        asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(a));
        return sum;
#endif
    }
    static V::F total(V::F sum) { return V::from_int32(sum); }
};

}  // namespace
}  // namespace kvmesh
