#include "ops/delta.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "ops/pointwise.h"

namespace kvmesh {
namespace {

constexpr Index kChunk = 64;  // tokens that are convolved before the state moves over them

// The columns of a state are independent. A strip of them stays in L1 for a whole chunk.
constexpr Index kStrip = 32;
typedef float Eight __attribute__((vector_size(32), aligned(4)));
struct StripRow {
    Eight parts[kStrip / 8];
};

// Copy `count` floats between strips and plain rows; a whole strip takes no call.
void copy_strip_row(void* to, const void* from, Index count) {
    if (count < kStrip) return void(std::memcpy(to, from, count * sizeof(float)));
    for (int n = 0; n < kStrip / 8; ++n) {
        static_cast<Eight*>(to)[n] = static_cast<const Eight*>(from)[n];
    }
}

// One token: S <- decay * S;  u = beta * (v - k S);  S <- S + outer(k, u);  returns q S.
StripRow advance(StripRow* __restrict state, Index key_dim, const float* q, const float* k,
                 const StripRow& v, float decay, float beta) {
    constexpr int parts = kStrip / 8;
    // q S follows from the old state too, so one pass that only reads gives both products.
    StripRow recalled = {}, out = {}, update;
    float overlap = 0;
    for (Index i = 0; i < key_dim; ++i) {
        for (int n = 0; n < parts; ++n) {
            recalled.parts[n] += k[i] * state[i].parts[n];
            out.parts[n] += q[i] * state[i].parts[n];
        }
    }
#pragma omp simd reduction(+ : overlap)
    for (Index i = 0; i < key_dim; ++i) overlap += q[i] * k[i];
    for (int n = 0; n < parts; ++n) {
        update.parts[n] = beta * (v.parts[n] - decay * recalled.parts[n]);
        out.parts[n] = decay * out.parts[n] + overlap * update.parts[n];
    }
    for (Index i = 0; i < key_dim; ++i) {
        for (int n = 0; n < parts; ++n) {
            state[i].parts[n] = decay * state[i].parts[n] + k[i] * update.parts[n];
        }
    }
    return out;
}

// The slots of a sequence's state before its first token and after its last.
struct Move {
    Index from, to;
    bool fresh;  // it starts from zeros

    Move(const Batch& batch, Index sequence) {
        const int32_t* ring = batch.slots(batch.rows[sequence]);
        const size_t first = batch.positions[batch.query_starts[sequence]];
        fresh = first == 0;
        to = ring[(first + batch.tokens(sequence) - 1) % batch.table_width];
        from = fresh ? to : ring[(first - 1) % batch.table_width];
    }
};

// One key head. Its channels are its query, its key, then its G values.
class HeadTask {
public:
    static Index scratch_bytes(const DeltaLayer& op) {
        const Index rows = 2 * op.taps.cols + 2 * kChunk;
        const Index strips = (op.key_dim + 1) * round_up(op.value_dim, kStrip);
        return (rows * padded_channels(op) + strips) * sizeof(float);
    }

    HeadTask(const Isa& isa, const DeltaLayer& op, Index head, char* scratch)
        : isa_(isa),
          op_(op),
          head_(head),
          group_(op.value_heads / op.key_heads),
          channels_(2 * op.key_dim + group_ * op.value_dim),
          past_(op.taps.cols - 1) {
        const Index width = padded_channels(op);
        taps_ = {reinterpret_cast<float*>(scratch), past_ + 1, width, width};
        line_ = {taps_[taps_.rows], past_ + kChunk, width, width};
        mixed_ = {line_[line_.rows], kChunk, width, width};
        strips_ = reinterpret_cast<StripRow*>(mixed_[kChunk]);
        each_run([&](Index source, Index first, Index count) {
            for (Index lag = 0; lag <= past_; ++lag) {
                for (Index i = 0; i < count; ++i) taps_[lag][first + i] = op_.taps[source + i][lag];
            }
        });
    }

    void run(Rows qkv, Rows a, Rows b, Move move, Rows out) {
        const int64_t* places = op_.places + head_ * op_.slots;
        const Index from = places[move.from], to = places[move.to];
        if (move.fresh) {
            std::fill_n(op_.history[from], op_.history.cols, 0.0f);
            std::fill_n(op_.states[from], op_.states.cols, 0.0f);
        }
        const float* before = op_.history[from];
        for (Index lag = 0; lag < past_; ++lag) {
            for (Index i = 0; i < channels_; ++i) line_[lag][i] = before[i * past_ + lag];
        }
        for (Index first = 0; first < qkv.rows; first += kChunk) {
            const Index count = std::min(kChunk, qkv.rows - first);
            convolve(qkv.slice(first, count));
            for (Index g = 0; g < group_; ++g) {
                recur(g, op_.states[first ? to : from], op_.states[to], a.slice(first, count),
                      b.slice(first, count), out.slice(first, count));
            }
        }
        float* after = op_.history[to];
        for (Index lag = 0; lag < past_; ++lag) {
            for (Index i = 0; i < channels_; ++i) after[i * past_ + lag] = line_[lag][i];
        }
    }

private:
    static Index padded_channels(const DeltaLayer& op) {
        return round_up(2 * op.key_dim + op.value_heads / op.key_heads * op.value_dim, 16);
    }

    // Calls `visit(first channel in the layer, first channel here, count)` for q, k and v.
    template <class Visit>
    void each_run(Visit visit) const {
        const Index dim = op_.key_dim, keys = op_.key_heads * dim, values = group_ * op_.value_dim;
        visit(head_ * dim, 0, dim);
        visit(keys + head_ * dim, dim, dim);
        visit(2 * keys + head_ * values, 2 * dim, values);
    }

    // Fills `mixed_`, and leaves the last inputs at the start of `line_`.
    void convolve(Rows qkv) {
        const Index dim = op_.key_dim;
        for (Index token = 0; token < qkv.rows; ++token) {
            each_run([&](Index source, Index first, Index count) {
                std::copy_n(qkv[token] + source, count, line_[past_ + token] + first);
            });
            float* mixed = mixed_[token];
            std::fill_n(mixed, mixed_.cols, 0.0f);
            for (Index lag = 0; lag <= past_; ++lag) {
                const float *tap = taps_[lag], *input = line_[token + lag];
                for (Index i = 0; i < channels_; ++i) mixed[i] += tap[i] * input[i];
            }
            isa_.gate(mixed_.slice(token, 1), nullptr, mixed_.slice(token, 1), Activation::silu);
            const float q = 1 / std::sqrt((sum_of_squares(mixed, dim) + 1e-6f) * dim);
            const float k = 1 / std::sqrt(sum_of_squares(mixed + dim, dim) + 1e-6f);
            for (Index i = 0; i < dim; ++i) mixed[i] *= q, mixed[dim + i] *= k;
        }
        std::memmove(line_.data, line_[qkv.rows], past_ * line_.stride * sizeof(float));
    }

    void recur(Index g, const float* before, float* after, Rows a, Rows b, Rows out) {
        const Index head = head_ * group_ + g, key_dim = op_.key_dim, value_dim = op_.value_dim;
        float decays[kChunk], betas[kChunk];
        for (Index token = 0; token < a.rows; ++token) {
            const float x = a[token][head] + op_.dt_bias[head];
            const float softplus = x > 20 ? x : std::log1p(std::exp(x));
            decays[token] = std::exp(-std::exp(op_.a_log[head]) * softplus);
            betas[token] = 1 / (1 + std::exp(-b[token][head]));
        }
        before += g * key_dim * value_dim, after += g * key_dim * value_dim;
        const auto each_strip = [&](auto visit) {
            for (Index first = 0; first < value_dim; first += kStrip) {
                visit(strips_ + first / kStrip * (key_dim + 1), first,
                      std::min(kStrip, value_dim - first));
            }
        };
        // The state itself is read and written in order, as it comes from memory.
        for (Index i = 0; i < key_dim; ++i) {
            each_strip([&](StripRow* strip, Index first, Index count) {
                if (count < kStrip) strip[i] = {};
                copy_strip_row(strip + i, before + i * value_dim + first, count);
            });
        }
        each_strip([&](StripRow* strip, Index first, Index count) {
            for (Index token = 0; token < a.rows; ++token) {
                const float *q = mixed_[token], *k = q + key_dim;
                StripRow v = {};
                copy_strip_row(&v, k + key_dim + g * value_dim + first, count);
                const StripRow result =
                    advance(strip, key_dim, q, k, v, decays[token], betas[token]);
                copy_strip_row(out[token] + head * value_dim + first, &result, count);
            }
        });
        for (Index i = 0; i < key_dim; ++i) {
            each_strip([&](StripRow* strip, Index first, Index count) {
                copy_strip_row(after + i * value_dim + first, strip + i, count);
            });
        }
    }

    const Isa& isa_;
    const DeltaLayer& op_;
    const Index head_, group_, channels_, past_;
    Rows taps_;         // [width, channels]
    Rows line_;         // the convolution's inputs: `past_` earlier ones, then the chunk's
    Rows mixed_;        // its outputs
    StripRow* strips_;  // one value head's state; a spare row after each keeps cache sets apart
};

}  // namespace

void gated_delta(Context& context, Rows qkv, Rows a, Rows b, const DeltaLayer& op,
                 const Batch& batch, Rows out) {
    std::vector<Index> runs;  // the first sequence of each
    for (Index sequence = 0; sequence < batch.sequences; ++sequence) {
        bool inside = size_t(batch.rows[sequence]) < size_t(batch.table_rows) && batch.table_width;
        if (inside) {
            const Move move(batch, sequence);
            inside = std::max<size_t>(move.from, move.to) < size_t(op.slots);
        }
        if (!inside) throw std::out_of_range("a sequence's state lies outside its table or store");
        if (!batch.continues(sequence)) runs.push_back(sequence);
    }
    context.reserve_local(HeadTask::scratch_bytes(op));
    context.pool.run(op.key_heads * runs.size(), [&](Index task, int thread) {
        HeadTask head(context.isa, op, task / runs.size(), context.local[thread].data());
        Index sequence = runs[task % runs.size()];
        do {
            const Index first = batch.query_starts[sequence], count = batch.tokens(sequence);
            head.run(qkv.slice(first, count), a.slice(first, count), b.slice(first, count),
                     Move(batch, sequence), out.slice(first, count));
        } while (batch.continues(++sequence));
    });
}

}  // namespace kvmesh
