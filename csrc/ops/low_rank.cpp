#include "ops/low_rank.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace kvmesh {
namespace {

// A task's share. Inputs are cut at the same places in every batch, so that no row's result
// depends on the others.
constexpr Index kRows = 40, kInputs = 1024, kOutputs = 512;
constexpr Index kAhead = 4096;  // bytes; the factors come from memory, and are used only once

struct Place {
    int64_t first_input, first_output, outputs, down, up;
};

// One part of one adapter, for some of its tokens.
struct Piece {
    const int32_t* tokens;
    Index count, rank;
    const Place* place;
    const char* slot;
    float scale;
    Index middle;      // where its sums begin: [slices of the inputs, count, padded rank]
    Index first_task;  // of those that expand it

    Index width() const { return round_up(rank, kPanel); }
};

void shrink(const Context& context, const LowRank& op, const Piece& piece, Index slice, Rows x,
            float* middles, float* scratch) {
    const Index first = slice * kInputs, count = std::min(kInputs, op.inputs - first);
    const Index line = kPanel * size_of(op.dtype), stride = kInputs + kPanel;
    for (Index row = 0; row < piece.count; ++row) {
        const float* from = x[piece.tokens[row]] + piece.place->first_input + first;
        *std::copy_n(from, count, scratch + row * stride) = 0;
    }
    context.isa.multiply[int(op.dtype)]({
        .a = reinterpret_cast<const char*>(scratch),
        .a_stride = stride * Index(sizeof(float)),
        .rows = piece.count,
        .w = piece.slot + piece.place->down + first * line,
        .panel_stride = round_up(op.inputs, 2) * line,
        .panels = piece.width() / kPanel,
        .depth = round_up(count, 2),
        .c = middles + piece.middle + slice * piece.count * piece.width(),
        .c_stride = piece.width(),
        .accumulate = false,
        .ahead = kAhead,
    });
}

void expand(const Context& context, const LowRank& op, const Piece& piece, Index task,
            const float* middles, Rows out, float* scratch) {
    const Index size = piece.count * piece.width(), first = task * kOutputs;
    const Index count = std::min<Index>(kOutputs, piece.place->outputs - first);
    float *middle = scratch, *sums = scratch + size;
    std::fill_n(middle, size, 0.0f);
    for (Index slice = 0; slice * kInputs < op.inputs; ++slice) {
        const float* part = middles + piece.middle + slice * size;
        for (Index i = 0; i < size; ++i) middle[i] += part[i] * piece.scale;
    }
    const Index panel_stride = piece.rank * kPanel * size_of(op.dtype);
    context.isa.multiply[int(op.dtype)]({
        .a = reinterpret_cast<const char*>(middle),
        .a_stride = piece.width() * Index(sizeof(float)),
        .rows = piece.count,
        .w = piece.slot + piece.place->up + first / kPanel * panel_stride,
        .panel_stride = panel_stride,
        .panels = ceil_div(count, kPanel),
        .depth = piece.rank,
        .c = sums,
        .c_stride = kOutputs + kPanel,
        .accumulate = false,
        .ahead = std::max(kAhead, kWidestTile * panel_stride),
    });
    for (Index row = 0; row < piece.count; ++row) {
        float* to = out[piece.tokens[row]] + piece.place->first_output + first;
        const float* from = sums + row * (kOutputs + kPanel);
#pragma omp simd
        for (Index i = 0; i < count; ++i) to[i] += from[i];
    }
}

}  // namespace

void add_low_rank(Context& context, Rows out, Rows x, const LowRank& op, const int32_t* rows,
                  const int32_t* row_slots) {
    // Sort the tokens by slot, so that each adapter is read once.
    std::vector<int32_t> starts(op.slots + 2), tokens(x.rows);
    for (Index token = 0; token < x.rows; ++token) {
        const Index slot = row_slots[rows[token]];
        if (slot >= op.slots) throw std::out_of_range("no such slot");
        if (slot >= 0) ++starts[slot + 2];
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (Index token = 0; token < x.rows; ++token) {
        if (const Index slot = row_slots[rows[token]]; slot >= 0) tokens[starts[slot + 1]++] = token;
    }

    const auto* places = reinterpret_cast<const Place*>(op.places);
    const Index slices = ceil_div(op.inputs, kInputs);
    std::vector<Piece> pieces;
    Index middle = 0, tasks = 0;
    for (Index slot = 0; slot < op.slots; ++slot) {
        for (Index first = starts[slot]; first < starts[slot + 1]; first += kRows) {
            const Index count = std::min<Index>(kRows, starts[slot + 1] - first);
            for (Index part = 0, at = slot * op.parts; part < op.parts; ++part, ++at) {
                if (!op.ranks[at] || !places[part].outputs) continue;
                pieces.push_back({&tokens[first], count, op.ranks[at], places + part,
                                  op.data + slot * op.slot_bytes, op.scales[at], middle, tasks});
                middle += slices * count * pieces.back().width();
                tasks += ceil_div(places[part].outputs, kOutputs);
            }
        }
    }
    if (!middle) return;

    float* middles = context.first.rows(1, middle).data;
    const Index widest = std::max(kInputs, kOutputs + round_up(op.most_rank, kPanel)) + kPanel;
    context.reserve_local(kRows * widest * sizeof(float));
    const auto local = [&](int thread) {
        return reinterpret_cast<float*>(context.local[thread].data());
    };
    context.pool.run(pieces.size() * slices, [&](Index task, int thread) {
        shrink(context, op, pieces[task / slices], task % slices, x, middles, local(thread));
    });
    context.pool.run(tasks, [&](Index task, int thread) {
        const Piece& piece = std::ranges::upper_bound(pieces, task, {}, &Piece::first_task)[-1];
        expand(context, op, piece, task - piece.first_task, middles, out, local(thread));
    });
}

}  // namespace kvmesh
