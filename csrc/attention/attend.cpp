// The second half of attention: a running softmax over each piece of the plan, then the merge.
#include <algorithm>
#include <cmath>

#include "attention/plan.h"
#include "ops/panels.h"

namespace kvmesh {
namespace {

constexpr Index kRound = 128;  // keys that are scored before their values are added
constexpr Index kScoreStride = kRound + kPanel;

// Keys of one block. `offset` is a multiple of 16.
struct Run {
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

// One KV head of one piece. Its rows are each query's G heads.
class PieceTask {
public:
    static Index scratch_bytes(const Context& context, const AttentionLayer& op, Index queries) {
        const Cache& cache = op.cache;
        const Index row =
            round_up(cache.key_dim, 16) + round_up(cache.value_dim, 16) + kScoreStride;
        const Index packed = cache.latent ? std::max(cache.keys_size(), cache.values_size()) : 0;
        return queries * op.group() * (row * sizeof(float) + sizeof(Softmax)) +
               packed * size_of(context.dtype);
    }

    PieceTask(const Context& context, const AttentionLayer& op, const Piece& piece,
              std::span<const Query> queries, Index head, char* scratch)
        : context_(context),
          op_(op),
          cache_(op.cache),
          piece_(piece),
          queries_(queries),
          head_(head),
          group_(op.group()),
          rows_(queries.size() * group_),
          size_(size_of(context.dtype)) {
        const Index width = round_up(cache_.value_dim, 16), depth = round_up(cache_.key_dim, 16);
        sums_ = {reinterpret_cast<float*>(scratch), rows_, width, width};
        scores_ = {sums_[rows_], rows_, kRound, kScoreStride};
        operands_ = reinterpret_cast<char*>(scores_[rows_]);
        operand_stride_ = depth * size_of(context.operand);
        packed_ = operands_ + rows_ * depth * sizeof(float);
        const Index packed = cache_.latent ? std::max(cache_.keys_size(), cache_.values_size()) : 0;
        softmax_ = reinterpret_cast<Softmax*>(packed_ + packed * size_);
    }

    void run(Rows queries, const Partials& partials, Rows out) {
        for (Index row = 0; row < rows_; ++row) {
            const float* query = queries[queries_[row / group_].token];
            context_.stage(query + query_head(row) * cache_.key_dim,
                           operands_ + row * operand_stride_, cache_.key_dim);
            softmax_[row] = {-INFINITY, 0};
        }
        std::fill_n(sums_.data, rows_ * sums_.stride, 0.0f);
        const Index first = piece_.first_key;
        for (Index key = first - first % cache_.block % kPanel; key < piece_.last_key;) {
            key = run_round(key);
        }
        write(partials, out);
    }

private:
    Index query_head(Index row) const { return head_ * group_ + row % group_; }

    // Take in the keys of one round, and return the position after them.
    Index run_round(Index first_key) {
        Run runs[kRound / kPanel];
        Index count = 0, width = 0;
        // Only the last run of a round may end inside a panel.
        while (width < kRound && width % kPanel == 0 && first_key + width < piece_.last_key) {
            const Index key = first_key + width, offset = key % cache_.block;
            const Index keys =
                std::min({cache_.block - offset, kRound - width, piece_.last_key - key});
            runs[count++] = {block_of(key), offset, keys, width};
            width += keys;
        }
        for (Index i = 0; i < count; ++i) score(runs[i]);
        weigh(first_key, width);
        for (Index i = 0; i < count; ++i) add_values(runs[i], first_key + runs[i].column + width);
        return first_key + width;
    }

    const char* block_of(Index key) const {
        return cache_.at(piece_.slots[key / cache_.block], head_);
    }

    void score(const Run& run) {
        const Index stride = cache_.key_panel() * size_, panels = ceil_div(run.count, kPanel);
        const char* keys = run.block + run.offset / kPanel * stride;
        if (cache_.latent) {
            const Index row_bytes = cache_.key_dim * size_;
            for (Index panel = 0; panel < panels; ++panel) {
                const Index first = panel * kPanel;
                pack_columns(context_.dtype, run.block + (run.offset + first) * row_bytes,
                             row_bytes, std::min(kPanel, run.count - first), cache_.key_dim,
                             packed_ + panel * stride);
            }
            keys = packed_;
        }
        context_.multiply({
            .a = operands_,
            .a_stride = operand_stride_,
            .rows = rows_,
            .w = keys,
            .panel_stride = stride,
            .panels = panels,
            .depth = round_up(cache_.key_dim, 2),
            .c = scores_.data + run.column,
            .c_stride = scores_.stride,
            .accumulate = false,
            .ahead = cache_.latent ? 0 : cache_.keys_size() * size_,  // this block's values
        });
    }

    void weigh(Index first_key, Index width) {
        const float scale = op_.scale * float(M_LOG2E);
        const Index padded = round_up(width, kPanel);
        Index row = 0;
        for (const Query& query : queries_) {
            const Index first = std::max(op_.first_seen(query.position), first_key) - first_key;
            const Index last = std::min(query.position + 1 - first_key, width);
            for (Index g = 0; g < group_; ++g, ++row) {
                float *scores = scores_[row], *sums = sums_[row];
                const float shrink =
                    context_.isa.softmax(scores, padded, first, last, scale, softmax_[row]);
                if (shrink != 1) {
                    for (Index i = 0; i < sums_.cols; ++i) sums[i] *= shrink;
                }
                if (context_.operand == DType::bfloat16) {
                    context_.isa.to_bfloat16(scores, scores, padded);
                }
            }
        }
    }

    // Meanwhile the keys at `later` are fetched, since the next block can lie anywhere.
    void add_values(const Run& run, Index later) {
        const Index stride = cache_.value_panel() * size_;
        const char* values = run.block + (cache_.keys_size() + run.offset * kPanel) * size_;
        if (cache_.latent) {
            const Index row_bytes = cache_.key_dim * size_;
            pack_depth(context_.dtype, run.block + run.offset * row_bytes, row_bytes, run.count,
                       cache_.value_dim, packed_, stride);
            values = packed_;
        }
        const Index later_offset = later % cache_.block * cache_.key_dim * size_;
        context_.multiply({
            .a = reinterpret_cast<char*>(scores_.data) + run.column * size_of(context_.operand),
            .a_stride = scores_.stride * Index(sizeof(float)),
            .rows = rows_,
            .w = values,
            .panel_stride = stride,
            .panels = sums_.cols / kPanel,
            .depth = round_up(run.count, 2),
            .c = sums_.data,
            .c_stride = sums_.stride,
            .accumulate = true,
            .ahead = later < piece_.last_key ? block_of(later) + later_offset - values : 0,
        });
    }

    void write(const Partials& partials, Rows out) const {
        const Index dim = cache_.value_dim;
        for (Index row = 0; row < rows_; ++row) {
            const float* sums = sums_[row];
            if (piece_.first_partial < 0) {
                float* to = out[queries_[row / group_].token] + query_head(row) * dim;
                const float factor = 1 / softmax_[row].total;
                for (Index i = 0; i < dim; ++i) to[i] = sums[i] * factor;
            } else {
                const Index at =
                    (piece_.first_partial + row / group_) * op_.heads + query_head(row);
                partials.softmax(at) = softmax_[row];
                std::copy_n(sums, dim, partials.values(at));
            }
        }
    }

    const Context& context_;
    const AttentionLayer& op_;
    const Cache& cache_;
    const Piece& piece_;
    const std::span<const Query> queries_;
    const Index head_, group_, rows_, size_;
    Rows sums_, scores_;
    char* operands_;  // the queries, as products take them
    Index operand_stride_;
    char* packed_;  // a latent's run as panels: first of keys, then of values
    Softmax* softmax_;
};

void merge(const AttentionLayer& op, const Plan& plan, const Partials& partials, Index token,
           float* out) {
    const Index dim = op.cache.value_dim, first = plan.first_partial[token];
    for (Index head = 0; first >= 0 && head < op.heads; ++head, out += dim) {
        float peak = -INFINITY, total = 0;
        for (Index part = first; part >= 0; part = plan.next_partial[part]) {
            peak = std::max(peak, partials.softmax(part * op.heads + head).peak);
        }
        std::fill_n(out, dim, 0.0f);
        for (Index part = first; part >= 0; part = plan.next_partial[part]) {
            const Softmax& softmax = partials.softmax(part * op.heads + head);
            const float* values = partials.values(part * op.heads + head);
            const float weight = std::exp2(softmax.peak - peak);
            total += weight * softmax.total;
            for (Index i = 0; i < dim; ++i) out[i] += weight * values[i];
        }
        for (Index i = 0; i < dim; ++i) out[i] /= total;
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
