// The inner loops for AVX2: weights are widened as they are read, and all arithmetic is float32.
#include <immintrin.h>

#include "isa/exponential.h"

namespace kvmesh {
namespace {

struct V {
    using F = __m256;
    static constexpr int lanes = 8;
    // Six rows of one panel fit the registers too, but run a third slower on Zen 3.
    static constexpr int most_rows[kWidestTile] = {5, 2, 1, 1};

    static F set(float x) { return _mm256_set1_ps(x); }
    static F load(const float* p) { return _mm256_loadu_ps(p); }
    static void store(float* p, F x) { _mm256_storeu_ps(p, x); }
    static F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
    static F max(F a, F b) { return _mm256_max_ps(a, b); }
    static F min(F a, F b) { return _mm256_min_ps(a, b); }

    // `fma` for a tile, which needs every register: given the intrinsic, GCC spills the sums.
    static F add_product(F a, F b, F sum) {
        asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
        return sum;
    }

    static __m256i bits(const char* p) { return _mm256_loadu_si256((const __m256i*)p); }
    static F low_bfloat16(const char* p) { return (F)_mm256_slli_epi32(bits(p), 16); }
    static F high_bfloat16(const char* p) { return (F)(bits(p) & _mm256_set1_epi32(0xffff0000)); }
    static F load_float16(const char* p) {
        return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p));
    }
    static F low_bits_to_exponent(F x) { return (F)_mm256_slli_epi32((__m256i)x, 23); }

    static float sum(F x) {
        __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
        half += _mm_movehl_ps(half, half);
        return half[0] + half[1];
    }
    static float largest(F x) {
        __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
        half = _mm_max_ps(half, _mm_movehl_ps(half, half));
        return _mm_max_ss(half, _mm_movehdup_ps(half))[0];
    }
};

}  // namespace

const Isa kAvx2 = {
    V::most_rows[0],
    {
        multiply<V, Widened<V, DType::bfloat16>>,
        multiply<V, Widened<V, DType::float16>>,
        multiply<V, Widened<V, DType::float32>>,
    },
    {DType::float32, DType::float32, DType::float32},
    softmax<V>,
    gate<V>,
    nullptr,
};

}  // namespace kvmesh
