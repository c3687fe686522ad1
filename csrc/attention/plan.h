// Cuts a step's attention into pieces: some tokens' queries against a range of keys.
//
// Decoding sequences whose tables begin alike get one piece for what they share, so it is read
// once. A range too long for one thread is split. A token in several pieces is merged afterwards.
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
    Index first_key, last_key;  // positions, half open
    Index first_partial = -1;   // where its queries' results wait for the merge; -1 if final

    Index cost() const;
};

struct Plan {
    Plan(const AttentionLayer&, const Batch&, int threads);

    std::span<const Query> queries_of(const Piece& piece) const {
        return {queries.data() + piece.first_query, size_t(piece.queries)};
    }

    std::vector<Query> queries;
    std::vector<Piece> pieces;
    Index most_queries;  // in one piece

    // Each token's partial results as a list: its first, and each one's next. -1 ends a list.
    std::vector<int32_t> first_partial, next_partial;

private:
    void add_decodes(const AttentionLayer&, const Batch&, std::span<int32_t> sequences,
                     Index block);
    void split(Index block_size, Index parts);
    void link_partials(Index tokens);
};

}  // namespace kvmesh
