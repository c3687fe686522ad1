// Routed experts: the choice, and one grouped product over the experts that a step uses.
#pragma once

#include "ops/linear.h"

namespace kvmesh {

// See `RouteOp` in worker/kernels/interface.py.
struct Route {
    bool softmax, normalize;
    float scale;
    const float* bias;
    Index groups, kept_groups, group_top;
};

// `chosen` is contiguous, and has the shape of `shares`.
void route(Context&, Rows logits, const Route&, int32_t* chosen, Rows shares);

// The stacks hold `count` of the `total` experts, from `first_held` on. The others add nothing.
void experts(Context&, Rows x, const Matrix& gate_up, const Matrix& down, Index first_held,
             Index count, Index total, const int32_t* chosen, Rows shares, Activation, Rows out);

// Adds to the count of each of the `choices`.
void count_choices(Context&, const int32_t* chosen, Index choices, int64_t* counts, Index total);

}  // namespace kvmesh
