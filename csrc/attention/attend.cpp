// The second half of attention: a running softmax over each piece of the plan, then the merge.
//
// A token's bits do not depend on the other queries of its piece. Rounds begin at fixed positions,
// and keys that it cannot see add exact zeros.
#include <algorithm>
#include <cmath>

#include "attention/plan.h"
#include "ops/panels.h"
#include "ops/quantize.h"

namespace kvmesh {
namespace {

constexpr Index kRound = 128;  // keys that are scored before their values are added
constexpr Index kScoreStride = kRound + kPanel;

// Keys of one block. `offset` is a multiple of 16.
struct Keys {
    const char* block;
    Index offset, count;
    Index column;  // of its first score in the round
};

// What one query head has gathered from one piece: a `Softmax`, then its weighted values.
struct Partials {
    Rows rows;  // [partial * heads + head]
    static constexpr Index kHeader = sizeof(Softmax) / sizeof(float);

    Softmax& softmax(Index row) const { return *reinterpret_cast<Softmax*>(rows[row]); }
    float* values(Index row) const { return rows[row] + kHeader; }
};

// Divide by the softmax's total, to which a sink adds. Capped scores are `soft_cap` too high.
// There is one copy of this code, so that a merge of one part changes no bit.
__attribute__((noinline)) void conclude(const AttentionLayer& op, Index head, Softmax softmax,
                                        const float* sums, float* out) {
    if (op.sinks) {
        softmax.total += std::exp2((op.sinks[head] + op.soft_cap) * float(M_LOG2E) - softmax.peak);
    }
    const float factor = 1 / softmax.total;
    for (Index i = 0; i < op.cache.value_dim; ++i) out[i] = sums[i] * factor;
}

// One KV head of one piece. Its rows are each query's G heads.
//
// Products read 8-bit keys and values as they are, and the softmax applies their scales. An 8-bit
// latent is widened first, a round at a time, since its many heads share that cost.
class PieceTask {
public:
    static Index scratch_bytes(const Context& context, const AttentionLayer& op, Index queries) {
        const Cache& cache = op.cache;
        const Index row =
            round_up(cache.key_dim, 16) + round_up(cache.value_dim, 16) + kScoreStride + 2;
        return queries * op.group() * (row * sizeof(float) + sizeof(Softmax)) +
               (packed_size(cache) + widened_size(cache)) * size_of(context.dtype);
    }

    PieceTask(const Context& context, const AttentionLayer& op, const Piece& piece,
              std::span<const Query> queries, Index head, char* scratch)
        : isa_(context.isa),
          op_(op),
          cache_(op.cache),
          piece_(piece),
          queries_(queries),
          type_(cache_.latent ? context.dtype : cache_.type),
          operand_(isa_.operand[int(type_)]),
          head_(head),
          group_(op.group()),
          rows_(queries.size() * group_),
          size_(size_of(type_)),
          head_offset_(head * cache_.head_bytes()),
          scales_offset_(cache_.data_bytes()) {
        const Index width = round_up(cache_.value_dim, 16), depth = round_up(cache_.key_dim, 16);
        sums_ = {reinterpret_cast<float*>(scratch), rows_, width, width};
        scores_ = {sums_[rows_], rows_, kRound, kScoreStride};
        operands_ = {scores_[rows_], rows_, depth, depth};
        packed_ = reinterpret_cast<char*>(operands_[rows_]);
        widened_ = packed_ + packed_size(cache_) * size_;
        softmax_ = reinterpret_cast<Softmax*>(widened_ + widened_size(cache_) * size_);
        query_units_ = reinterpret_cast<float*>(softmax_ + rows_);
        weight_units_ = query_units_ + rows_;
    }

    void run(Rows queries, const Partials& partials, Rows out) {
        for (Index row = 0; row < rows_; ++row) {
            const float* query = queries[queries_[row / group_].token];
            float* staged = operands_[row];
            std::copy_n(query + query_head(row) * cache_.key_dim, cache_.key_dim, staged);
            std::fill(staged + cache_.key_dim, staged + operands_.cols, 0.0f);
            query_units_[row] = to_operand(staged, operands_.cols);
            softmax_[row] = {-INFINITY, 0};
        }
        std::fill_n(sums_.data, rows_ * sums_.stride, 0.0f);
        const Index first = piece_.first_key;
        for (Index key = first - first % cache_.block % kDepthStep; key < piece_.last_key;) {
            key = run_round(key);
        }
        write(partials, out);
    }

private:
    // These count values.
    static Index packed_size(const Cache& cache) {
        return cache.latent ? std::max(cache.keys_size(), cache.values_size()) : 0;
    }
    static Index widened_size(const Cache& cache) {
        return cache.latent && is_8bit(cache.type) ? kRound * cache.key_dim : 0;
    }

    Index query_head(Index row) const { return head_ * group_ + row % group_; }

    // Round a row in place to what products take. Returns what 1 stands for.
    float to_operand(float* row, Index count) const {
        if (operand_ == DType::int16) {
            // No sum of `count` products with int8 values may leave an int32.
            const Index largest = std::min<Index>(INT16_MAX, INT32_MAX / 128 / count);
            return isa_.to_int16(row, row, count, largest);
        }
        if (operand_ == DType::bfloat16) isa_.to_bfloat16(row, row, count);
        return 1;
    }

    // Take in the keys of one round, and return the position after them.
    Index run_round(Index first_key) {
        Keys parts[kRound / kPanel];
        Index count = 0, width = 0;
        const Index most = kRound - (cache_.block % kPanel ? 0 : first_key % kRound);
        // Only the last part of a round may end inside a panel.
        while (width < most && width % kPanel == 0 && first_key + width < piece_.last_key) {
            const Index key = first_key + width, offset = key % cache_.block;
            const Index keys =
                std::min({cache_.block - offset, most - width, piece_.last_key - key});
            parts[count++] = {block_of(key), offset, keys, width};
            width += keys;
        }
        for (Index i = 0; i < count; ++i) {
            if (cache_.latent && is_8bit(cache_.type)) parts[i] = widen(parts[i]);
            score(parts[i], first_key + parts[i].column + width);
        }
        weigh({parts, size_t(count)}, first_key, width);
        for (Index i = 0; i < count; ++i) add_values(parts[i], first_key + parts[i].column + width);
        return first_key + width;
    }

    const char* block_of(Index key) const {
        return cache_.at(piece_.slots[key / cache_.block], 0) + head_offset_;
    }

    // What the first or the second product with a block fetches of the block at `later`: a half of
    // each of its quarters. There is none unless a round reads whole blocks, in sets of four
    // panels.
    Streams half_of_block(Index later, Index half) const {
        constexpr Index set = kStreams * kPanel;
        const bool even = cache_.block % set == 0 && cache_.key_dim % set == 0;
        if (cache_.latent || !even || cache_.block > kRound || later >= piece_.known_keys)
            return {};
        const Index quarter = 2 * cache_.keys_size() * size_ / kStreams;
        return {block_of(later) + half * quarter / 2, quarter};
    }

    const float* scales_of(const char* block) const {
        return reinterpret_cast<const float*>(block + scales_offset_);
    }

    Keys widen(const Keys& part) const {
        const Index dim = cache_.key_dim, latent = cache_.value_dim;
        for (Index i = 0; i < part.count; ++i) {
            const char* from = part.block + (part.offset + i) * dim;
            const float* scales = scales_of(part.block) + part.offset + i;
            char* to = widened_ + (part.column + i) * dim * size_;
            dequantize(cache_.type, from, scales[0], type_, to, latent);
            dequantize(cache_.type, from + latent, scales[cache_.block], type_, to + latent * size_,
                       dim - latent);
        }
        return {widened_, part.column, part.count, part.column};
    }

    void score(const Keys& part, Index later) {
        const Index stride = cache_.key_panel() * size_, panels = ceil_div(part.count, kPanel);
        const char* keys = part.block + part.offset / kPanel * stride;
        if (cache_.latent) {
            const Index row_bytes = cache_.key_dim * size_;
            for (Index panel = 0; panel < panels; ++panel) {
                const Index first = panel * kPanel;
                pack_columns(type_, part.block + (part.offset + first) * row_bytes, row_bytes,
                             std::min(kPanel, part.count - first), cache_.key_dim,
                             packed_ + panel * stride);
            }
            keys = packed_;
        }
        isa_.multiply[int(type_)]({
            .a = reinterpret_cast<char*>(operands_.data),
            .a_stride = operands_.stride * Index(sizeof(float)),
            .rows = rows_,
            .w = keys,
            .panel_stride = stride,
            .panels = panels,
            .depth = round_up(cache_.key_dim, 2),
            .c = scores_.data + part.column,
            .c_stride = scores_.stride,
            .accumulate = false,
            .ahead = cache_.latent ? 0 : cache_.keys_size() * size_,  // this block's values
            .streams = half_of_block(later, 0),
            .units = query_units_,
        });
    }

    void weigh(std::span<const Keys> parts, Index first_key, Index width) {
        const float scale = (op_.soft_cap ? 2 * op_.soft_cap : op_.scale) * float(M_LOG2E);
        const Index padded = round_up(width, kPanel);
        alignas(64) float scales[2][kRound];
        for (Index which = 0; is_8bit(type_) && which < 2; ++which) {
            for (const Keys& part : parts) {
                const float* from = scales_of(part.block) + which * cache_.block + part.offset;
                std::copy_n(from, part.count, scales[which] + part.column);
            }
            std::fill(scales[which] + width, scales[which] + padded, 1.0f);
        }
        if (op_.soft_cap) cap(padded, scales[0]);
        Index row = 0;
        for (const Query& query : queries_) {
            const Index first = std::max(op_.first_seen(query.position), first_key) - first_key;
            const Index last = std::min(query.position + 1 - first_key, width);
            for (Index g = 0; g < group_; ++g, ++row) {
                float *scores = scores_[row], *sums = sums_[row];
                const float shrink =
                    is_8bit(type_)
                        ? isa_.scaled_softmax(scores, padded, first, last, scale, softmax_[row],
                                              scales[0], scales[1])
                        : isa_.softmax(scores, padded, first, last, scale, softmax_[row]);
                if (shrink != 1) {
                    for (Index i = 0; i < sums_.cols; ++i) sums[i] *= shrink;
                }
                weight_units_[row] = to_operand(scores, padded);
            }
        }
    }

    // c * tanh(s / c) is 2c * sigmoid(2s / c) - c, and a softmax does not see the last term. This
    // leaves the sigmoids, and uses up the keys' scales.
    void cap(Index width, float* key_scales) {
        const float gain = 2 * op_.scale / op_.soft_cap;
        if (!is_8bit(type_)) std::fill_n(key_scales, width, 1.0f);
        for (Index row = 0; row < rows_; ++row) {
            float* scores = scores_[row];
            for (Index i = 0; i < width; ++i) scores[i] *= gain * key_scales[i];
        }
        const Rows round = scores_.columns(0, width);
        isa_.gate(round, nullptr, round, Activation::sigmoid);
        std::fill_n(key_scales, width, 1.0f);
    }

    // Meanwhile the keys at `later` are fetched, since the next block can lie anywhere.
    void add_values(const Keys& part, Index later) {
        const Index stride = cache_.value_panel() * size_;
        const char* values = part.block + (cache_.keys_size() + part.offset * kPanel) * size_;
        if (cache_.latent) {
            const Index row_bytes = cache_.key_dim * size_;
            pack_depth(type_, part.block + part.offset * row_bytes, row_bytes, part.count,
                       cache_.value_dim, packed_, stride);
            values = packed_;
        }
        const char* next = values;
        if (later < piece_.known_keys) {
            const char* block = block_of(later);
            const Index offset = later % cache_.block;
            next = block + offset * cache_.key_dim * size_of(cache_.type);
            for (Index i = 0; is_8bit(type_) && i < part.count; i += 16) {
                __builtin_prefetch(scales_of(block) + offset + i, 0, 2);
                __builtin_prefetch(scales_of(block) + cache_.block + offset + i, 0, 2);
            }
        }
        isa_.multiply[int(type_)]({
            .a = reinterpret_cast<char*>(scores_.data) + part.column * size_of(operand_),
            .a_stride = scores_.stride * Index(sizeof(float)),
            .rows = rows_,
            .w = values,
            .panel_stride = stride,
            .panels = sums_.cols / kPanel,
            .depth = round_up(part.count, 2),
            .c = sums_.data,
            .c_stride = sums_.stride,
            .accumulate = true,
            .ahead = next - values,
            .streams = half_of_block(later, 1),
            .units = weight_units_,
        });
    }

    void write(const Partials& partials, Rows out) const {
        const Index dim = cache_.value_dim;
        for (Index row = 0; row < rows_; ++row) {
            const float* sums = sums_[row];
            if (piece_.first_partial < 0) {
                float* to = out[queries_[row / group_].token] + query_head(row) * dim;
                conclude(op_, query_head(row), softmax_[row], sums, to);
            } else {
                const Index at =
                    (piece_.first_partial + row / group_) * op_.heads + query_head(row);
                partials.softmax(at) = softmax_[row];
                std::copy_n(sums, dim, partials.values(at));
            }
        }
    }

    const Isa& isa_;
    const AttentionLayer& op_;
    const Cache& cache_;
    const Piece& piece_;
    const std::span<const Query> queries_;
    const DType type_, operand_;  // of what products read, and of what they multiply it with
    const Index head_, group_, rows_, size_, head_offset_, scales_offset_;
    Rows sums_, scores_;
    Rows operands_;  // the queries, each rounded in place
    char* packed_;   // a latent's `Keys` as panels: first of keys, then of values
    char* widened_;  // an 8-bit latent's round
    Softmax* softmax_;
    float *query_units_, *weight_units_;
};

void merge(const AttentionLayer& op, const Plan& plan, const Partials& partials, Index token,
           float* out) {
    const Index dim = op.cache.value_dim, first = plan.first_partial[token];
    for (Index head = 0; first >= 0 && head < op.heads; ++head, out += dim) {
        float peak = -INFINITY;
        for (Index part = first; part >= 0; part = plan.next_partial[part]) {
            peak = std::max(peak, partials.softmax(part * op.heads + head).peak);
        }
        float total = 0;
        std::fill_n(out, dim, 0.0f);
        for (Index part = first; part >= 0; part = plan.next_partial[part]) {
            const Softmax& softmax = partials.softmax(part * op.heads + head);
            const float* values = partials.values(part * op.heads + head);
            const float weight = std::exp2(softmax.peak - peak);
            total += weight * softmax.total;
            for (Index i = 0; i < dim; ++i) out[i] += weight * values[i];
        }
        conclude(op, head, {peak, total}, out, out);
    }
}

}  // namespace

void attend(Context& context, Rows queries, const AttentionLayer& op, const Batch& batch,
            Rows out) {
    const Plan plan(op, batch, context.pool.size());
    const Index pieces = plan.pieces.size();
    context.attention_work = {pieces, 0};
    for (const Piece& piece : plan.pieces) {
        context.attention_work.keys_read += piece.last_key - piece.first_key;
    }
    const Partials partials{context.first.rows(plan.next_partial.size() * op.heads,
                                               Partials::kHeader + op.cache.value_dim)};
    context.reserve_local(PieceTask::scratch_bytes(context, op, plan.most_queries));
    context.pool.run(op.cache.heads * pieces, [&](Index task, int thread) {
        const Piece& piece = plan.pieces[task % pieces];
        char* scratch = context.local[thread].data();
        PieceTask(context, op, piece, plan.queries_of(piece), task / pieces, scratch)
            .run(queries, partials, out);
    });
    if (plan.next_partial.empty()) return;
    context.pool.for_rows(out.rows, 2 * out.cols,
                          [&](Index token, int) { merge(op, plan, partials, token, out[token]); });
}

}  // namespace kvmesh
