// Moves values into and out of the panel layout of types.h, and between number types.
#pragma once

#include "types.h"

namespace kvmesh {

// Fill one panel whose columns are `count` (at most 16) rows of `depth` values, `stride` bytes
// apart. The other columns, and the padding of the depth, become zeros.
void pack_columns(DType dtype, const char* rows, Index stride, Index count, Index depth,
                  char* panel);

// Fill panels, `panel_stride` bytes apart, whose depth runs over `count` rows of `width` values.
// The padding of the depth becomes zeros; the columns past `width` are left alone.
void pack_depth(DType dtype, const char* rows, Index stride, Index count, Index width, char* panels,
                Index panel_stride);

// Column `column` of a panel, as float32.
void read_column(DType dtype, const char* panel, Index column, Index depth, float* out);

// Round `count` values to `dtype`.
void narrow(DType dtype, const float* from, void* to, Index count);

}  // namespace kvmesh
