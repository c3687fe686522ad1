// Paged attention, for keys and values and for an MLA latent.
#pragma once

#include "runtime/context.h"

namespace kvmesh {

// One layer's blocks. A block of keys and values is two runs of panels, which products read in
// place:
//   keys:    tokens are the columns, and the head's dimensions the depth
//   values:  dimensions are the columns, and the tokens the depth
// A block of a latent, which serves as both, is [block, key_dim] and is packed as it is read.
struct Cache {
    char* data;
    Index slots, slot_stride, head_stride;  // strides count bytes
    Index block, heads, key_dim, value_dim;
    bool latent;

    char* at(Index slot, Index head) const {
        return data + slot * slot_stride + head * head_stride;
    }

    // These count values.
    Index key_panel() const { return round_up(key_dim, 2) * kPanel; }
    Index value_panel() const { return round_up(block, 2) * kPanel; }
    Index keys_size() const { return ceil_div(block, kPanel) * key_panel(); }
    Index values_size() const { return ceil_div(value_dim, kPanel) * value_panel(); }
};

// See `AttentionOp` and `LatentOp` in worker/kernels/interface.py.
struct AttentionLayer {
    Cache cache;
    Index heads;
    float scale;
    Rows rope;
    Index window;
    const float *q_norm, *k_norm;
    float eps;

    Index group() const { return heads / cache.heads; }
    Index first_seen(Index position) const {
        return window && position >= window ? position - window + 1 : 0;
    }
};

// Norm and rotate `queries` and `fresh` in place, and write `fresh` (all keys and then all values,
// or the latent) to the cache. Throws if the batch points outside the tables or the cache.
void store_tokens(Context&, Rows queries, Rows fresh, const AttentionLayer&, const Batch&);

void attend(Context&, Rows queries, const AttentionLayer&, const Batch&, Rows out);

}  // namespace kvmesh
