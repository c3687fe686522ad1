#include "ops/experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

namespace kvmesh {
namespace {

// Marks an entry as taken. Merits are kept above it, so that NaN logits still give distinct
// experts.
constexpr float kTaken = -INFINITY, kWorst = -3e38f;

Index take_best(float* merits, Index count, float* merit = nullptr) {
    const Index best = std::max_element(merits, merits + count) - merits;
    if (merit) *merit = merits[best];
    merits[best] = kTaken;
    return best;
}

void score(const float* logits, Index count, bool softmax, float* scores) {
    if (!softmax) {
        for (Index i = 0; i < count; ++i) scores[i] = 1 / (1 + std::exp(-logits[i]));
        return;
    }
    const float peak = *std::max_element(logits, logits + count);
    float total = 0;
    for (Index i = 0; i < count; ++i) total += scores[i] = std::exp(logits[i] - peak);
    for (Index i = 0; i < count; ++i) scores[i] /= total;
}

// `spare` has room for 2 * count values.
void drop_groups(const Route& op, float* merits, Index count, float* spare) {
    const Index size = count / op.groups;
    float* group_merits = spare + count;
    std::copy_n(merits, count, spare);
    for (Index group = 0; group < op.groups; ++group) {
        float total = 0, merit;
        for (Index i = 0; i < op.group_top; ++i) {
            take_best(spare + group * size, size, &merit);
            total += merit;
        }
        group_merits[group] = std::fmax(total, kWorst);
    }
    for (Index i = 0; i < op.kept_groups; ++i) take_best(group_merits, op.groups);
    for (Index group = 0; group < op.groups; ++group) {
        if (group_merits[group] != kTaken) std::fill_n(merits + group * size, size, kWorst);
    }
}

}  // namespace

void route(Context& context, Rows logits, const Route& op, int32_t* chosen, Rows shares) {
    const Index count = logits.cols, top = shares.cols;
    context.reserve_local(4 * count * sizeof(float));
    context.pool.for_rows(logits.rows, count * top, [&](Index token, int thread) {
        float* scores = reinterpret_cast<float*>(context.local[thread].data());
        float* merits = scores + count;
        score(logits[token], count, op.softmax, scores);
        for (Index i = 0; i < count; ++i) {
            const float merit = scores[i] + (op.bias ? op.bias[i] : 0);
            merits[i] = merit > kWorst ? merit : kWorst;
        }
        if (op.kept_groups < op.groups) drop_groups(op, merits, count, merits + count);
        float total = 0;
        for (Index i = 0; i < top; ++i) {
            const Index expert = chosen[token * top + i] = take_best(merits, count);
            total += shares[token][i] = scores[expert];
        }
        const float factor = op.normalize ? op.scale / (total + 1e-20f) : op.scale;
        for (Index i = 0; i < top; ++i) shares[token][i] *= factor;
    });
}

void experts(Context& context, Rows x, const Matrix& gate_up, const Matrix& down, Index first_held,
             Index count, Index total, const int32_t* chosen, Rows shares, Activation activation,
             Rows out) {
    // Sort the choices by expert: choice i gets row places[i], and row r is token tokens[r]'s.
    const Index top = shares.cols, choices = x.rows * top;
    std::vector<int32_t> starts(count + 1), places(choices, -1), tokens(choices);
    for (Index i = 0; i < choices; ++i) {
        if (chosen[i] < 0 || chosen[i] >= total) throw std::out_of_range("no such expert");
        const Index expert = chosen[i] - first_held;
        if (expert >= 0 && expert < count) places[i] = starts[expert + 1]++;
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (Index i = 0; i < choices; ++i) {
        if (places[i] >= 0) tokens[places[i] += starts[chosen[i] - first_held]] = i / top;
    }

    const Rows inner = context.first.rows(starts[count], gate_up.out);
    const Rows results = context.second.rows(starts[count], down.out);
    std::vector<Job> rising, falling;
    for (Index expert = 0; expert < count; ++expert) {
        const Index first = starts[expert], rows = starts[expert + 1] - first;
        if (rows == 0) continue;
        rising.push_back({x, gate_up.at(expert), inner.slice(first, rows), &tokens[first]});
        falling.push_back({inner.slice(first, rows), down.at(expert), results.slice(first, rows)});
    }
    run_products(context, rising, activation);
    run_products(context, falling, Activation::none);

    context.pool.for_rows(out.rows, top * out.cols, [&](Index token, int) {
        float* sums = out[token];
        std::fill_n(sums, out.cols, 0.0f);
        for (Index i = 0; i < top; ++i) {
            if (places[token * top + i] < 0) continue;
            const float *result = results[places[token * top + i]], share = shares[token][i];
            for (Index column = 0; column < out.cols; ++column)
                sums[column] += share * result[column];
        }
    });
}

void count_choices(Context&, const int32_t* chosen, Index choices, int64_t* counts, Index total) {
    for (Index i = 0; i < choices; ++i) {
        if (chosen[i] < 0 || chosen[i] >= total) throw std::out_of_range("no such expert");
        ++counts[chosen[i]];
    }
}

}  // namespace kvmesh
