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

void experts(Context&, Rows x, const Matrix& gate_up, const Matrix& down, Index count,
             const int32_t* chosen, Rows shares, Activation, Rows out);

}  // namespace kvmesh
