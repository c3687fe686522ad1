#include "ops/coded.h"

#include <immintrin.h>

#include <algorithm>
#include <bit>
#include <cstring>

namespace kvmesh {
namespace {

// From this many rows on, and two tiles of them, widening fp8 once is quicker than in each.
constexpr Index kManyRows = 16;

__m128i load_half(const char* p) { return _mm_loadu_si128((const __m128i*)p); }

__m256 load_floats(const char* header, DType type, Index column) {
    if (type == DType::float32) return _mm256_loadu_ps((const float*)header + column);
    const __m128i bits = load_half(header + 2 * column);
    if (type == DType::float16) return _mm256_cvtph_ps(bits);
    return (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16);
}

__m256 scales_of(const Coding& coding, const char* group, Index column) {
    return coding.header ? load_floats(group, coding.scale_type, column) : _mm256_set1_ps(1);
}

// What the codes of eight columns stand for at step `k`, before zeros and scales.
__m256 numbers(Code code, const char* codes, Index k, Index column) {
    if (code == Code::fp8) {  // see `Float8` in isa/multiply.h
        const __m128i pairs = load_half(codes + k / 2 * 2 * kPanel + 2 * column);
        const __m128i moved = _mm_srai_epi16(k % 2 ? pairs : _mm_slli_epi16(pairs, 8), 1);
        return _mm256_cvtph_ps(moved & _mm_set1_epi16(short(0xbf80))) * 256;
    }
    const Index bits = bits_of(code), bit = k * bits;
    const __m256i words = _mm256_loadu_si256((const __m256i*)(codes + bit / 32 * 64 + 4 * column));
    const __m256i own = _mm256_srli_epi32(words, bit % 32) & _mm256_set1_epi32((1 << bits) - 1);
    if (code != Code::fp4) return _mm256_cvtepi32_ps(own) - float(middle_of(code));
    const __m256 sizes = _mm256_permutevar8x32_ps(__m256{0, 0.5, 1, 1.5, 2, 3, 4, 6}, own);
    return (__m256)((__m256i)sizes | _mm256_slli_epi32(_mm256_srli_epi32(own, 3), 31));
}

template <class Combine>
int32_t reduce(__m256i x, Combine combine) {
    __m128i half = combine(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
    half = combine(half, _mm_shuffle_epi32(half, 0x4e));
    return _mm_cvtsi128_si32(combine(half, _mm_shuffle_epi32(half, 0xb1)));
}

// Round 8 * N values to int8, with the largest that the kernel can take, in the order of the weights.
template <int N>
void round_block(Code code, Narrow narrow, const float* from, char* to) {
    // Weights are from 0 to 255, so 16 bits hold a pair's products if its rounded sum is within 128.
    const float largest = narrow == Narrow::pairs ? 126 : 127;
    // Magnitudes are compared by their bits, so that a NaN wins, and reaches the result.
    __m256i peaks = (__m256i)_mm256_set1_ps(1e-30f), whole[N], sums{};
    const auto see = [&](__m256 x) { peaks = _mm256_max_epi32(peaks, (__m256i)x & _mm256_set1_epi32(0x7fffffff)); };
    for (int i = 0; i < N; ++i) {
        const __m256 x = _mm256_loadu_ps(from + 8 * i);
        see(x);
        if (narrow == Narrow::pairs) see(x + _mm256_permute_ps(x, 0xb1));
    }
    const float peak = std::bit_cast<float>(
        reduce(peaks, [](__m128i a, __m128i b) { return _mm_max_epi32(a, b); }));
    for (int i = 0; i < N; ++i) {
        whole[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(from + 8 * i) * (largest / peak));
        sums = _mm256_add_epi32(sums, whole[i]);
    }
    const int32_t sum = reduce(sums, [](__m128i a, __m128i b) { return _mm_add_epi32(a, b); });
    uint32_t start = 0u - uint32_t(sum) * uint32_t(middle_of(code));
    if (narrow == Narrow::sums) start = (start >> 1 & 0xffff) * 0x10001;
    const BlockHead head{peak * ((code == Code::fp4 ? 0.5f : 1.0f) / largest), int32_t(start), -float(sum)};
    std::memcpy(to, &head, sizeof head);
    to += sizeof head;

    for (int i = 0; i < N; i += 2) {
        const __m256i words = _mm256_permute4x64_epi64(_mm256_packs_epi32(whole[i], whole[i + 1]), 0xd8);
        __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
        if (bits_of(code) == 4) {  // a word of these is read as its even codes, and then its odd ones
            bytes = _mm_shuffle_epi8(
                bytes, _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15));
        }
        _mm_storeu_si128((__m128i*)(to + 8 * i), bytes);
    }
}

template <int N>
void round_blocks(Code code, Narrow narrow, const float* from, char* to, Index count, Index padded) {
    Index k = 0;
    constexpr Index bytes = sizeof(BlockHead) + 8 * N;
    for (; k + 8 * N <= count; k += 8 * N, to += bytes) round_block<N>(code, narrow, from + k, to);
    for (; k < padded; k += 8 * N, to += bytes) {
        float rest[8 * N] = {};
        if (k < count) std::copy(from + k, from + count, rest);
        round_block<N>(code, narrow, rest, to);
    }
}

// Write `depth` steps of an fp8 panel as a bfloat16 one, which holds each number exactly.
void fp8_as_bfloat16(const char* codes, Index depth, char* panel) {
    for (Index k = 0; k < depth; k += 2) {
        for (Index column = 0; column < kPanel; column += 8, panel += 32) {
            const __m256i low = (__m256i)numbers(Code::fp8, codes + k * kPanel, 0, column);
            const __m256i high = (__m256i)numbers(Code::fp8, codes + k * kPanel, 1, column);
            _mm256_storeu_si256((__m256i*)panel, _mm256_srli_epi32(low, 16) | high);
        }
    }
}

}  // namespace

void widen(const Coding& coding, const char* group, Index depth, float* panel) {
    for (Index first = 0; first < depth; first += coding.group) {
        for (Index column = 0; column < kPanel; column += 8) {
            const __m256 scales = scales_of(coding, group, column);
            const __m256 zeros =
                coding.zeros ? load_floats(group + coding.zeros, DType::bfloat16, column) : __m256{};
            for (Index k = 0; k < std::min(coding.group, depth - first); ++k) {
                const __m256 number = numbers(coding.code, group + coding.header, k, column);
                _mm256_storeu_ps(panel + (first + k) * kPanel + column, (number - zeros) * scales);
            }
        }
        group += coded_bytes(coding, coding.group);
    }
}

Multiplier::Multiplier(const Context& context, const Coding* coding)
    : context_(context), coding_(coding), type_(context.operand) {
    if (!coding || context.dtype == DType::float32) return;
    if (coding->code == Code::fp8) {
        type_ = context.isa.operand[int(DType::float8)];
    } else {
        type_ = DType::int8;
        block_ = std::min(context.isa.blocks[int(coding->code)].longest_block, depth_unit(*coding));
    }
}

Index Multiplier::operand_bytes(Index depth) const {
    return depth * size_of(type_) + (block_ ? depth / block_ * sizeof(BlockHead) : 0);
}

Index Multiplier::scratch_bytes(Index rows, Index panels) const {
    if (!coding_ || block_) return 0;
    return (rows + coding_->group) * panels * kPanel * sizeof(float);
}

void Multiplier::stage(const float* from, char* to, Index count) const {
    const Index padded = round_up(count, coding_ ? depth_unit(*coding_) : 16);
    if (block_) {
        const Narrow narrow = context_.isa.blocks[int(coding_->code)].narrow;
        const auto round = block_ == 16 ? round_blocks<2> : round_blocks<4>;
        return round(coding_->code, narrow, from, to, count, padded);
    }
    context_.stage(from, to, count, type_);
    const Index done = operand_bytes(round_up(count, 16));
    std::memset(to + done, 0, operand_bytes(padded) - done);
}

void Multiplier::multiply(Product product, float* scratch) const {
    if (!coding_) return context_.multiply(product);
    if (context_.dtype == DType::float32) return multiply_widened(product, scratch);
    if (!block_) return multiply_fp8(product, scratch);
    product.coding = coding_, product.block = block_;
    context_.isa.blocks[int(coding_->code)].multiply(product);
}

void Multiplier::multiply_widened(const Product& whole, float* scratch) const {
    const Index group = coding_->group;
    Product part = whole;
    part.w = reinterpret_cast<const char*>(scratch), part.ahead = 0;
    part.panel_stride = group * kPanel * sizeof(float);
    for (Index k = 0; k < whole.depth; k += group, part.accumulate = true) {
        part.a = whole.a + operand_bytes(k), part.depth = std::min(group, whole.depth - k);
        for (Index panel = 0; panel < whole.panels; ++panel) {
            const char* codes = whole.w + panel * whole.panel_stride + coded_bytes(*coding_, k);
            widen(*coding_, codes, part.depth, scratch + panel * group * kPanel);
        }
        context_.multiply(part);
    }
}

void Multiplier::multiply_fp8(const Product& whole, float* scratch) const {
    Product part = whole;
    part.c = scratch, part.c_stride = whole.panels * kPanel, part.accumulate = false;
    for (Index k = 0; k < whole.depth; k += coding_->group) {
        const char* group = whole.w + coded_bytes(*coding_, k);
        part.a = whole.a + operand_bytes(k), part.w = group + coding_->header;
        part.depth = std::min(coding_->group, whole.depth - k);
        if (whole.rows < std::max(kManyRows, 2 * context_.isa.tile_rows)) {
            context_.isa.multiply[int(DType::float8)](part);
        } else {  // the sums get the same bits either way
            char* wide = reinterpret_cast<char*>(scratch + whole.rows * part.c_stride);
            part.panel_stride = part.depth * kPanel * size_of(DType::bfloat16);
            for (Index panel = 0; panel < whole.panels; ++panel) {
                fp8_as_bfloat16(part.w + panel * whole.panel_stride, part.depth, wide + panel * part.panel_stride);
            }
            const char* next = whole.w + whole.panels * (whole.panel_stride + coded_bytes(*coding_, k));
            part.w = wide, part.ahead = next - wide;
            context_.isa.multiply[int(DType::bfloat16)](part);
        }
        for (Index i = 0; i < part.c_stride; i += 8) {
            const char* header = group + i / kPanel * whole.panel_stride;
            const __m256 scales = scales_of(*coding_, header, i % kPanel);
            for (Index row = 0; row < whole.rows; ++row) {
                float* sums = whole.c + row * whole.c_stride + i;
                const __m256 before = k > 0 || whole.accumulate ? _mm256_loadu_ps(sums) : __m256{};
                const __m256 own = _mm256_loadu_ps(scratch + row * part.c_stride + i);
                _mm256_storeu_ps(sums, _mm256_fmadd_ps(own, scales, before));
            }
        }
    }
}

}  // namespace kvmesh
