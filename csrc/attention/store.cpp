// The first half of attention: each new token's norms and rotations, and its place in the cache.
#include <algorithm>
#include <cmath>
#include <span>
#include <stdexcept>

#include "attention/attention.h"
#include "ops/panels.h"
#include "ops/pointwise.h"
#include "ops/quantize.h"

namespace kvmesh {
namespace {

void check_bounds(const AttentionLayer& op, const Batch& batch) {
    const Index block = op.cache.block;
    for (Index sequence = 0; sequence < batch.sequences; ++sequence) {
        const Index length = batch.context_lens[sequence], start = length - batch.tokens(sequence);
        const Index row = batch.rows[sequence], blocks = ceil_div(length, block);
        if (start < 0 || (op.chunked ? std::min(length, op.window) : length) > op.rope.rows) {
            throw std::out_of_range("a sequence's positions lie outside the rope table");
        }
        bool inside = row >= 0 && row < batch.table_rows && blocks <= batch.table_width;
        for (Index i = op.first_seen(start) / block; inside && i < blocks; ++i) {
            inside = size_t(batch.slots(row)[i]) < size_t(op.cache.slots);
        }
        if (!inside) throw std::out_of_range("a sequence's blocks lie outside its table or store");
    }
}

// `last` says that no later token of this block is known yet.
template <class T, DType dtype>
void scatter(const Cache& cache, const char* rounded, char* block, Index offset, bool last) {
    const Index dim = cache.key_dim;
    const T *key = reinterpret_cast<const T*>(rounded), *value = key + dim;
    T* keys = reinterpret_cast<T*>(block) + offset / kPanel * cache.key_panel();
    for (Index k = 0; k < dim; ++k) keys[panel_offset(dtype, k, offset % kPanel)] = key[k];
    if (dim % 2) keys[panel_offset(dtype, dim, offset % kPanel)] = 0;

    T* values = reinterpret_cast<T*>(block) + cache.keys_size();
    for (Index first = 0; first < dim; first += kPanel, values += cache.value_panel()) {
        const Index count = std::min(kPanel, dim - first);
        for (Index i = 0; i < count; ++i) values[panel_offset(dtype, offset, i)] = value[first + i];
        // Products take tokens in pairs. The missing one gets no weight, but 0 * NaN is NaN.
        if (last && offset % 2 == 0) {
            for (Index i = 0; i < count; ++i) values[panel_offset(dtype, offset + 1, i)] = 0;
        }
    }
}

void prepare_heads(const AttentionLayer& op, float* x, Index heads, const float* norm,
                   Index position) {
    const Index dim = op.cache.key_dim, rotary_start = op.cache.latent ? op.cache.value_dim : 0;
    for (Index head = 0; head < heads; ++head, x += dim) {
        if (norm) normalize(x, norm, op.eps, dim, x);
        rotate(x + rotary_start, op.rope[op.rope_row(position)], op.rope.cols);
    }
}

void heat(const Temperature& rule, float* queries, Index count, Index position) {
    const Index periods = rule.strength ? (position + rule.shift) / rule.period : 0;
    if (!periods) return;
    const float factor = 1 + rule.strength * std::log1p(float(periods));
    for (Index i = 0; i < count; ++i) queries[i] *= factor;
}

// One token's two vectors of one head, as the cache keeps them, side by side at `to`.
void round_head(const AttentionLayer& op, Index head, std::span<const float> first,
                std::span<const float> second, char* to, float* scales) {
    const Cache& cache = op.cache;
    for (Index which = 0; which < 2; ++which) {
        const auto from = which ? second : first;
        if (is_8bit(cache.type)) {
            const float fixed = op.fixed_scales ? op.fixed_scales[2 * head + which] : 0;
            scales[which * cache.block] = quantize(cache.type, from.data(), to, from.size(), fixed);
        } else {
            narrow(cache.type, from.data(), to, from.size());
        }
        to += from.size() * size_of(cache.type);
    }
}

}  // namespace

void store_tokens(Context& context, Rows queries, Rows fresh, const AttentionLayer& op,
                  const Batch& batch) {
    check_bounds(op, batch);
    const Cache& cache = op.cache;
    const size_t dim = cache.key_dim, row_bytes = dim * size_of(cache.type);
    const auto write = is_8bit(cache.type)             ? scatter<uint8_t, DType::int8>
                       : cache.type == DType::bfloat16 ? scatter<uint16_t, DType::bfloat16>
                       : cache.type == DType::float16  ? scatter<uint16_t, DType::float16>
                                                       : scatter<uint32_t, DType::float32>;
    const int32_t *starts = batch.query_starts, *starts_end = starts + batch.sequences;
    context.reserve_local(2 * row_bytes);
    context.pool.for_rows(fresh.rows, 4 * fresh.cols, [&](Index token, int thread) {
        const Index sequence = std::upper_bound(starts, starts_end, token) - starts - 1;
        const Index to_come = starts[sequence + 1] - 1 - token;
        const Index position = batch.context_lens[sequence] - 1 - to_come;
        const Index slot = batch.slots(batch.rows[sequence])[position / cache.block];
        const Index offset = position % cache.block;
        prepare_heads(op, queries[token], op.heads, op.q_norm, position);
        heat(op.temperature, queries[token], queries.cols, position);
        prepare_heads(op, fresh[token], cache.heads, op.k_norm, position);
        const bool last = !(to_come || batch.continues(sequence + 1)) || offset + 1 == cache.block;
        char* rounded = context.local[thread].data();
        for (Index head = 0; head < cache.heads; ++head) {
            const std::span<const float> key(fresh[token] + head * dim, dim);
            char* block = cache.at(slot, head);
            float* scales = cache.scales(block) + offset;
            if (cache.latent) {
                round_head(op, head, key.first(cache.value_dim), key.subspan(cache.value_dim),
                           block + offset * row_bytes, scales);
            } else {
                round_head(op, head, key, {key.data() + cache.heads * dim, dim}, rounded, scales);
                write(cache, rounded, block, offset, last);
            }
        }
    });
}

}  // namespace kvmesh
