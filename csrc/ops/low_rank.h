// Adds LoRA adapters' products to a layer's result. Each token has an adapter of its own, or none.
#pragma once

#include "runtime/context.h"

namespace kvmesh {

// Every slot's factors for one product; see worker/kernels/cpu/low_rank.py.
struct LowRank {
    const char* data;
    DType dtype;  // float16 or float32, which every instruction set multiplies by float32
    Index slots, slot_bytes, parts, inputs, most_rank;
    const int64_t* places;  // [parts, 5]: first input, first output, outputs, and the bytes at which
                            // A's panels and B's panels begin in a slot
    const int32_t* ranks;   // [slots, parts], rounded up to even; 0 where nothing is adapted
    const float* scales;    // [slots, parts]
};

// Token t uses slot `row_slots[rows[t]]`; -1 is none.
void add_low_rank(Context&, Rows out, Rows x, const LowRank&, const int32_t* rows,
                  const int32_t* row_slots);

}  // namespace kvmesh
