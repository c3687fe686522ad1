// Cuts a step's attention into pieces: some tokens' queries against a range of keys.
//
// A run's tokens stay together, and decoding sequences whose tables begin alike get one piece for
// what they share, so keys are read once. A range too long for one thread is split. A token in
// several pieces is merged afterwards.
#pragma once

#include <span>

#include "attention/attention.h"

namespace kvmesh {

struct Query {
    int32_t token, position;
};

struct Piece {
    Index first_query, queries;  // in `Plan::queries`
    const int32_t* slots;
    Index first_key, last_key;    // positions, half open
    Index known_keys = last_key;  // it outlasts a split, so that a piece can fetch for the next
    Index first_partial = -1;     // where its queries' results wait for the merge; -1 if final

    Index cost() const;
};

struct Plan {
    Plan(const AttentionLayer&, const Batch&, int threads);

    std::span<const Query> queries_of(const Piece& piece) const {
        return {queries.data() + piece.first_query, size_t(piece.queries)};
    }

    std::vector<Query> queries;
    std::vector<Piece> pieces;
    Index most_queries = 0;  // in one piece

    // Each token's partial results as a list: its first, and each one's next. -1 ends a list.
    std::vector<int32_t> first_partial, next_partial;

private:
    // Tokens of one sequence at successive positions: a chunk, a run, or a single token.
    struct Stretch {
        int32_t token, position, count;
        const int32_t* slots;
    };

    void add_queries(const Stretch&);
    void add_own(const AttentionLayer&, const Stretch&, Index first_key, Index rows);
    void add_decodes(const AttentionLayer&, std::span<Stretch>, Index block);
    void split_by_cost(Index block_size, Index parts);
    void split_by_position(const AttentionLayer&, Index parts);
    void link_partials(Index tokens);
};

}  // namespace kvmesh
