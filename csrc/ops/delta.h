// The gated delta rule with its convolution. One task takes one key head of one sequence or run.
#pragma once

#include "runtime/context.h"

namespace kvmesh {

// `DeltaOp` of worker/kernels/interface.py, and that layer's part of the `RecurrentStore`.
struct DeltaLayer {
    Index key_heads, value_heads, key_dim, value_dim;
    Rows taps;  // [channels, width]
    const float *a_log, *dt_bias;
    Index slots;
    const int64_t* places;  // [key_heads, slots]
    Rows history;           // [places, channels of a key head * (width - 1)]
    Rows states;            // [places, G * key_dim * value_dim]
};

void gated_delta(Context&, Rows qkv, Rows a, Rows b, const DeltaLayer&, const Batch&, Rows out);

}  // namespace kvmesh
