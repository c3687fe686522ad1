#include "attention/plan.h"

#include <algorithm>

namespace kvmesh {
namespace {

constexpr Index kRows = 48;  // query heads in a piece: their scores stay in L1
constexpr Index kLeastKeys = 128;

}  // namespace

// Reading a key costs about as much as two queries' arithmetic on it.
Index Piece::cost() const { return (queries + 2) * (last_key - first_key); }

Plan::Plan(const AttentionLayer& op, const Batch& batch, int threads)
    : most_queries(std::max<Index>(1, kRows / op.group())) {
    std::vector<int32_t> decodes;
    for (Index sequence = 0; sequence < batch.sequences; ++sequence) {
        const Index count = batch.tokens(sequence), start = batch.context_lens[sequence] - count;
        if (count == 1 && op.first_seen(start) == 0) {
            decodes.push_back(sequence);
            continue;
        }
        for (Index first = 0; first < count; first += most_queries) {
            const Index last = std::min(count, first + most_queries);
            pieces.push_back({Index(queries.size()), last - first,
                              batch.slots(batch.rows[sequence]), op.first_seen(start + first),
                              start + last});
            for (Index i = first; i < last; ++i) {
                queries.push_back({int32_t(batch.query_starts[sequence] + i), int32_t(start + i)});
            }
        }
    }
    if (!decodes.empty()) add_decodes(op, batch, decodes, 0);
    if (threads > 1) split(op.cache.block, ceil_div(4 * threads, op.cache.heads));
    link_partials(batch.query_starts[batch.sequences]);
}

// Plan the keys from block `block` on, for sequences whose tables agree before it.
void Plan::add_decodes(const AttentionLayer& op, const Batch& batch, std::span<int32_t> sequences,
                       Index block) {
    const Index size = op.cache.block;
    // A block can be shared only if it ends before the sequence's new token.
    const auto slot_at = [&](int32_t sequence, Index i) {
        const bool whole = (i + 1) * size < batch.context_lens[sequence];
        return whole ? batch.slots(batch.rows[sequence])[i] : -1 - sequence;
    };
    const auto add = [&](std::span<int32_t> sharers, Index last_key) {
        pieces.push_back({Index(queries.size()), Index(sharers.size()),
                          batch.slots(batch.rows[sharers[0]]), block * size, last_key});
        for (const int32_t sequence : sharers) {
            queries.push_back({batch.query_starts[sequence], batch.context_lens[sequence] - 1});
        }
    };
    if (sequences.size() == 1) return add(sequences, batch.context_lens[sequences[0]]);

    Index end = block;
    const auto slot = [&](int32_t sequence) { return slot_at(sequence, end); };
    const auto differs = [&](int32_t sequence) { return slot(sequence) != slot(sequences[0]); };
    while (std::ranges::none_of(sequences, differs)) ++end;
    const size_t count = sequences.size(), parts = ceil_div(count, most_queries);
    for (size_t part = 0; end > block && part < parts; ++part) {
        const size_t first = count * part / parts, last = count * (part + 1) / parts;
        add(sequences.subspan(first, last - first), end * size);
    }

    std::ranges::sort(sequences, {}, slot);
    while (!sequences.empty()) {
        const size_t alike = std::ranges::find_if(sequences, differs) - sequences.begin();
        add_decodes(op, batch, sequences.first(alike), end);
        sequences = sequences.subspan(alike);
    }
}

// Split the pieces that cost more than one of `parts` equal shares, at the ends of blocks.
void Plan::split(Index block_size, Index parts) {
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
        // Tokens share a piece as neighbours in a prompt, which are split alike, or as decodes with
        // a common prefix, each of which has a piece of its own too. So the first speaks for all.
        if (appearances[queries[piece.first_query].token] == 1) continue;
        piece.first_partial = next_partial.size();
        for (const Query& query : queries_of(piece)) {
            next_partial.push_back(first_partial[query.token]);
            first_partial[query.token] = next_partial.size() - 1;
        }
    }
}

}  // namespace kvmesh
