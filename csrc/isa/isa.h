// The few inner loops that exist once for each instruction set. All else is compiled for AVX2.
#pragma once

#include "types.h"

namespace kvmesh {

constexpr Index kWidestTile = 4;          // in panels
constexpr Index kDepthStep = 32;          // AMX adds up this many products at once
constexpr Index kNextPanels = INT64_MIN;  // for `ahead`: the panels after these are read next

// Memory is read fastest in a few streams, each in a page of its own.
constexpr Index kStreams = 4;
struct Streams {
    const char* first = nullptr;
    Index stride = 0;
};

// c[rows, 16 * panels] (+)= a[rows, depth] * w. Strides of `a` and `w` count bytes.
// Each sum runs in the order of the depth, so a row's result does not depend on the other rows.
// Nor does it change if the depth is cut at multiples of `kDepthStep`, or padded with zeros.
struct Product {
    const char* a;  // in `Isa::operand`'s type
    Index a_stride, rows;
    const char* w;
    Index panel_stride, panels;
    Index depth;  // even
    float* c;
    Index c_stride;
    bool accumulate;
    Index ahead;                     // while reading w[i], fetch w[i + ahead] into the cache
    Streams streams = {};            // if given, AMX fetches as many bytes from these instead
    const float* units = nullptr;    // if `a` is int16: what 1 stands for, in each row
    const Coding* coding = nullptr;  // for a `BlockKernel`; `w` is then at the start of a group
    Index block = 0;
};

// Each row of a `BlockKernel`'s operand is a run of blocks: this, and then `block` int8 values.
struct BlockHead {
    float unit;       // what 1 stands for
    int32_t start;    // `minus_sum` times `middle_of` the weights' code
    float minus_sum;  // of the integers
};

// What a `BlockKernel` holds in 16 bits, which its operand must allow for.
enum class Narrow {
    nothing,
    pairs,  // the products of two neighbours, added up
    sums,   // half a block's, so each half of `BlockHead::start` is half of the value
};

struct BlockKernel {
    void (*multiply)(const Product&);
    Index longest_block;
    Narrow narrow;
};

// One row's running softmax, over the keys seen so far.
struct Softmax {
    float peak;   // the largest score, scaled to an exponent of 2
    float total;  // the sum of 2 ** (exponent - peak)
};

// Half of the smallest L2 in use, and a multiple of each vector tile's height.
constexpr Index kOperandBytes = 256 << 10, kTaskRows = 80;

struct Isa {
    Index tile_rows;  // products are fastest on a multiple of this many rows
    // A task's operand stays in L2 while the weights pass by. These bound its height and its size.
    Index task_rows, operand_bytes;

    // By the DType of `w`: the product, and the type in which it takes `a`.
    void (*multiply[5])(const Product&);
    DType operand[5];

    BlockKernel blocks[3];  // by `Code`

    // Turn `width` scores (a multiple of 16) into weights in place, zero outside [first, last).
    // Returns the factor by which sums over earlier keys shrink.
    float (*softmax)(float* scores, Index width, Index first, Index last, float scale, Softmax&);

    // The same for an 8-bit cache, whose scores and weights take each key's two scales.
    // These must be finite and above zero.
    float (*scaled_softmax)(float* scores, Index width, Index first, Index last, float scale,
                            Softmax&, const float* key_scales, const float* value_scales);

    // Round `count` values (a multiple of 16), in place or not, so that the largest magnitude
    // becomes `largest`. Returns what 1 stands for.
    float (*to_int16)(const float* from, void* to, Index count, float largest);

    // out = activation(gates) * up, whose width is a multiple of 16. `up` has the stride of
    // `gates`, or is null.
    void (*gate)(Rows gates, const float* up, Rows out, Activation);

    // Round `count` values (a multiple of 16), in place or not. Null if no operand is bfloat16.
    void (*to_bfloat16)(const float* from, void* to, Index count);
};

extern const Isa kAvx2;
extern const Isa kAvx512;
extern const Isa kAvx512Vnni;      // for CPUs without the bfloat16 instructions
extern const Isa kAvx512Emulated;  // only in builds with KVMESH_EMULATE_AVX512
const Isa& amx_isa();              // the process must have asked Linux for the tile registers

}  // namespace kvmesh
