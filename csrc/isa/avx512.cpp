// The inner loops for AVX-512 with VNNI. Where the CPU has BF16 too, the operand of bfloat16 weights
// is rounded to bfloat16, as torch does; sums stay float32.
#include "isa/avx512.h"

#include "isa/exponential.h"

#ifdef KVMESH_EMULATED
#define KVMESH_TABLE kAvx512Emulated
#else
#define KVMESH_TABLE kAvx512
#endif

namespace kvmesh {
namespace {

template <Code code>
constexpr BlockKernel kQuads = block_kernel<V, Quads<code>>();

void to_bfloat16(const float* from, void* to, Index count) {
    for (Index i = 0; i < count; i += V::lanes) {
        const auto rounded = (__m256i)_mm512_cvtneps_pbh(V::load(from + i));
        _mm256_storeu_si256((__m256i*)((uint16_t*)to + i), rounded);
    }
}

}  // namespace

const Isa KVMESH_TABLE = {
    V::most_rows[0],
    kTaskRows,
    kOperandBytes,
    {
        multiply<V, Paired>,
        multiply<V, Widened<V, DType::float16>>,
        multiply<V, Widened<V, DType::float32>>,
        multiply<V, Integers<V>>,
        multiply<V, PairedFloat8>,
    },
    {DType::bfloat16, DType::float32, DType::float32, DType::int16, DType::bfloat16},
    {kQuads<Code::int8>, kQuads<Code::int4>, kQuads<Code::fp4>},
    softmax<V>,
    scaled_softmax<V>,
    to_int16<V>,
    gate<V>,
    to_bfloat16,
};

#ifndef KVMESH_EMULATED
const Isa kAvx512Vnni = {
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
    {kQuads<Code::int8>, kQuads<Code::int4>, kQuads<Code::fp4>},
    softmax<V>,
    scaled_softmax<V>,
    to_int16<V>,
    gate<V>,
    nullptr,
};
#endif

}  // namespace kvmesh
