#include "attention/plan.h"

#include <algorithm>
#include <bit>

namespace kvmesh {
namespace {

constexpr Index kRows = 48;      // query heads in a piece: their scores stay in L1
constexpr Index kRunRows = 256;  // the same for a run, which would rather read its keys once
constexpr Index kLeastKeys = 128;

}  // namespace

// Reading a key costs about as much as two queries' arithmetic on it.
Index Piece::cost() const { return (queries + 2) * (last_key - first_key); }

Plan::Plan(const AttentionLayer& op, const Batch& batch, int threads) {
    std::vector<Stretch> decodes;
    Index stretches = 0;
    for (Index sequence = 0; sequence < batch.sequences; ++stretches) {
        const int32_t count = batch.tokens(sequence);
        Stretch stretch{batch.query_starts[sequence], batch.context_lens[sequence] - count, count,
                        batch.slots(batch.rows[sequence])};
        while (batch.continues(++sequence)) ++stretch.count;
        if (count == 1 && op.first_seen(stretch.position + stretch.count - 1) == 0) {
            decodes.push_back(stretch);
        } else {
            add_own(op, stretch, 0, count == 1 ? kRunRows : kRows);
        }
    }
    if (!decodes.empty()) add_decodes(op, decodes, 0);
    const Index parts = threads == 1 ? 1 : ceil_div(4 * threads, op.cache.heads);
    if (stretches == 1 && batch.tokens(0) == 1) {
        if (parts > 1) split_by_position(op, parts);
    } else if (threads > 1) {
        split_by_cost(op.cache.block, parts);
    }
    for (const Piece& piece : pieces) most_queries = std::max(most_queries, piece.queries);
    link_partials(batch.query_starts[batch.sequences]);
}

void Plan::add_queries(const Stretch& stretch) {
    for (int32_t i = 0; i < stretch.count; ++i) {
        queries.push_back({stretch.token + i, stretch.position + i});
    }
}

// Plan a stretch's keys from `first_key` on, in pieces of about `rows` query heads.
void Plan::add_own(const AttentionLayer& op, const Stretch& stretch, Index first_key, Index rows) {
    const Index most = std::max<Index>(1, rows / op.group());
    for (Index first = 0; first < stretch.count; first += most) {
        const Index count = std::min(most, stretch.count - first), start = stretch.position + first;
        pieces.push_back({Index(queries.size()) + first, count, stretch.slots,
                          std::max(first_key, op.first_seen(start)), start + count});
    }
    add_queries(stretch);
}

// Plan the keys from block `block` on, for runs whose tables agree before it.
void Plan::add_decodes(const AttentionLayer& op, std::span<Stretch> runs, Index block) {
    const Index size = op.cache.block;
    if (runs.size() == 1) return add_own(op, runs[0], block * size, kRunRows);

    // A block can be shared only if it ends before the run's first token.
    Index end = block;
    const auto slot = [&](const Stretch& run) {
        return (end + 1) * size <= run.position ? run.slots[end] : -1 - run.token;
    };
    const auto differs = [&](const Stretch& run) { return slot(run) != slot(runs[0]); };
    while (std::ranges::none_of(runs, differs)) ++end;
    if (end > block) {
        const Index start = queries.size();
        for (const Stretch& run : runs) add_queries(run);
        const Index count = queries.size() - start;
        const Index parts = ceil_div(count, std::max<Index>(1, kRows / op.group()));
        for (Index part = 0; part < parts; ++part) {
            const Index first = count * part / parts, last = count * (part + 1) / parts;
            pieces.push_back(
                {start + first, last - first, runs[0].slots, block * size, end * size});
        }
    }

    std::ranges::sort(runs, {}, slot);
    while (!runs.empty()) {
        const size_t alike = std::ranges::find_if(runs, differs) - runs.begin();
        add_decodes(op, runs.first(alike), end);
        runs = runs.subspan(alike);
    }
}

// Split at points that depend on nothing but their position, so that a token's sums are grouped in
// the same way in any run. They lie further apart as the context grows: its longest piece is at
// most two of `parts` equal shares.
void Plan::split_by_position(const AttentionLayer& op, Index parts) {
    const Index unit = round_up(parts > 2 ? kLeastKeys : 2 * kLeastKeys, op.cache.block);
    std::vector<Piece> shorter;
    for (Piece piece : pieces) {
        const Index last = piece.last_key;
        for (; piece.first_key < last; piece.first_key = piece.last_key) {
            const Index reach =
                op.window ? std::min(piece.first_key, op.window / 2) : piece.first_key;
            const size_t units = reach / unit / std::bit_ceil<size_t>(ceil_div(parts, 2));
            const Index length = unit * std::bit_floor(units | 1);
            piece.last_key = std::min(last, round_up(piece.first_key + 1, length));
            shorter.push_back(piece);
        }
    }
    pieces = std::move(shorter);
}

// Split the pieces that cost more than one of `parts` equal shares, at the ends of blocks.
void Plan::split_by_cost(Index block_size, Index parts) {
    Index total = 1;
    for (const Piece& piece : pieces) total += piece.cost();
    std::vector<Piece> shorter;
    for (Piece piece : pieces) {
        const Index last = piece.last_key, keys = last - piece.first_key;
        const Index count = std::min(ceil_div(piece.cost() * parts, total), keys / kLeastKeys);
        const Index each = ceil_div(keys, std::max<Index>(count, 1));
        for (; piece.first_key < last; piece.first_key = piece.last_key) {
            piece.last_key = std::min(last, round_up(piece.first_key + each, block_size));
            shorter.push_back(piece);
        }
    }
    pieces = std::move(shorter);
}

void Plan::link_partials(Index tokens) {
    std::vector<int32_t> appearances(tokens);
    for (const Piece& piece : pieces) {
        for (const Query& query : queries_of(piece)) ++appearances[query.token];
    }
    first_partial.assign(tokens, -1);
    for (Piece& piece : pieces) {
        // Tokens share a piece as neighbours in a stretch, which are split alike, or as decodes
        // with a common prefix, each of which has a piece of its own too. So the first speaks for
        // all.
        if (appearances[queries[piece.first_query].token] == 1) continue;
        piece.first_partial = next_partial.size();
        for (const Query& query : queries_of(piece)) {
            next_partial.push_back(first_partial[query.token]);
            first_partial[query.token] = next_partial.size() - 1;
        }
    }
}

}  // namespace kvmesh
