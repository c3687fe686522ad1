// The inner loops for AVX2: weights are widened as they are read, and all arithmetic is float32,
// but for the products with integer weights and caches.
#include <immintrin.h>

#include "isa/blocks.h"
#include "isa/exponential.h"

namespace kvmesh {
namespace {

struct V {
    using F = __m256;
    static constexpr int lanes = 8;
    // Six rows of one panel fit the registers too, but run a third slower on Zen 3.
    static constexpr int most_rows[kWidestTile] = {5, 2, 1, 1};
    static constexpr int most_block_rows[kWidestTile] = {5, 2, 1, 1};
    // Bytes asked for at a time, to hide the latency of memory. More is slower on Zen 3.
    static constexpr Index in_flight = 1536;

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
    static F load_float16(const char* p) { return _mm256_cvtph_ps(half_bits(p)); }
    static F low_bits_to_exponent(F x) { return (F)_mm256_slli_epi32((__m256i)x, 23); }

    static __m128i half_bits(const char* p) { return _mm_loadu_si128((const __m128i*)p); }
    using Halves = short __attribute__((vector_size(16)));
    static Halves load_halves(const char* p) { return (Halves)half_bits(p); }
    static F from_float16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
    static F load_bfloat16(const char* p) {
        return (F)_mm256_slli_epi32(_mm256_cvtepu16_epi32(half_bits(p)), 16);
    }
    static F load_int8(const char* p) { return (F)_mm256_cvtepi8_epi16(half_bits(p)); }
    static F repeat_word(const char* p) { return (F)_mm256_set1_epi32(*(const int*)p); }
    static F add_int16_pairs(F a, F b, F sum) {
        const __m256i products = _mm256_madd_epi16((__m256i)a, (__m256i)b);
        asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(products));
        return sum;
    }
    static F from_int32(F x) { return _mm256_cvtepi32_ps((__m256i)x); }
    static void store_int16(char* p, F x) {
        const __m256i whole = _mm256_cvtps_epi32(x);
        const __m128i high = _mm256_extracti128_si256(whole, 1);
        _mm_storeu_si128((__m128i*)p, _mm_packs_epi32(_mm256_castsi256_si128(whole), high));
    }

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

struct Bytes {
    static constexpr int longest_block = 32;
    static constexpr Narrow narrow = Narrow::pairs;
    static constexpr Index bytes = 128;

    static KVMESH_INLINE V::F weights(const char* w, int column, int part) {
        return (V::F)V::bits(w + part * 64 + 4 * column);
    }
    static V::F add_dots(V::F a, V::F w, V::F sum) {
        const __m256i pairs = _mm256_maddubs_epi16((__m256i)w, (__m256i)a);
        return V::add_int16_pairs((V::F)pairs, (V::F)_mm256_set1_epi16(1), sum);
    }
    static V::F total(V::F sum) { return V::from_int32(sum); }
};

// Adds in 16 bits, which hold a block of 32 with int4, or of 16 with fp4.
template <Code code>
struct Nibbles {
    static constexpr int longest_block = code == Code::int4 ? 32 : 16;
    static constexpr Narrow narrow = Narrow::sums;
    static constexpr Index bytes = 64;

    static KVMESH_INLINE V::F weights(const char* w, int column, int part) {
        const __m256i x = V::bits(w + 4 * column);
        const __m256i own = (part ? _mm256_srli_epi16(x, 4) : x) & _mm256_set1_epi8(15);
        if constexpr (code == Code::int4) return (V::F)own;
        return (V::F)_mm256_shuffle_epi8(V::bits((const char*)kE2M1), own);
    }
    static V::F add_dots(V::F a, V::F w, V::F sum) {
        const __m256i products = _mm256_maddubs_epi16((__m256i)w, (__m256i)a);
        asm volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(products));
        return sum;
    }
    static V::F total(V::F sum) {
        return _mm256_cvtepi32_ps(_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)));
    }
};

}  // namespace

const Isa kAvx2 = {
    V::most_rows[0],
    kTaskRows,
    kOperandBytes,
    {
        multiply<V, Widened<V, DType::bfloat16>>,
        multiply<V, Widened<V, DType::float16>>,
        multiply<V, Widened<V, DType::float32>>,
        multiply<V, Integers<V>>,
        multiply<V, Float8<V>>,
    },
    {DType::float32, DType::float32, DType::float32, DType::int16, DType::float32},
    {
        block_kernel<V, Bytes>(),
        block_kernel<V, Nibbles<Code::int4>>(),
        block_kernel<V, Nibbles<Code::fp4>>(),
    },
    softmax<V>,
    scaled_softmax<V>,
    to_int16<V>,
    gate<V>,
    nullptr,
};

}  // namespace kvmesh
