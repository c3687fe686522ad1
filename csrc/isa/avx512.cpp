// The inner loops for AVX-512-BF16. Against bfloat16 weights the other operand is rounded to
// bfloat16 too, as torch does; sums stay float32.
#ifdef KVMESH_EMULATED
#include "isa/avx512_emulation.h"
#define KVMESH_TABLE kAvx512Emulated
#else
#include <immintrin.h>
#define KVMESH_TABLE kAvx512
#endif

#include "isa/exponential.h"

namespace kvmesh {
namespace {

struct V {
    using F = __m512;
    static constexpr int lanes = 16;
    // 16 sums cover the 6 cycles that VDPBF16PS takes on each of Zen's two pipes.
    static constexpr int most_rows[kWidestTile] = {8, 8, 4, 4};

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
    static float sum(F x) { return _mm512_reduce_add_ps(x); }
    static float largest(F x) { return _mm512_reduce_max_ps(x); }
};

// Reads bfloat16 weights as they are: one instruction covers two steps of depth.
struct Paired {
    using Weights = __m512bh;
    static constexpr int parts = 1;
    static constexpr Index bytes = 64, operand_bytes = 4;

    static Weights weights(const char* w, int, int) { return (Weights)V::load((const float*)w); }
    static Weights operand(const char* a, int) {
        return (Weights)_mm512_set1_epi32(*(const int*)a);
    }
    static V::F add_product(Weights a, Weights w, V::F sum) { return _mm512_dpbf16_ps(sum, a, w); }
};

void to_bfloat16(const float* from, void* to, Index count) {
    for (Index i = 0; i < count; i += V::lanes) {
        const auto rounded = (__m256i)_mm512_cvtneps_pbh(V::load(from + i));
        _mm256_storeu_si256((__m256i*)((uint16_t*)to + i), rounded);
    }
}

}  // namespace

const Isa KVMESH_TABLE = {
    V::most_rows[0],
    {
        multiply<V, Paired>,
        multiply<V, Widened<V, DType::float16>>,
        multiply<V, Widened<V, DType::float32>>,
    },
    {DType::bfloat16, DType::float32, DType::float32},
    softmax<V>,
    gate<V>,
    to_bfloat16,
};

}  // namespace kvmesh
