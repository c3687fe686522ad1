// What every kernel runs with: the instruction set, the type of weights, threads and scratch.
#pragma once

#include "isa/isa.h"
#include "runtime/memory.h"
#include "runtime/pool.h"

namespace kvmesh {

// What the latest attention did, for each KV head.
struct AttentionWork {
    Index pieces = 0, keys_read = 0;
};

struct Context {
    Context(const Isa& isa, DType dtype, int threads)
        : isa(isa),
          dtype(dtype),
          operand(isa.operand[int(dtype)]),
          pool(threads),
          local(pool.size()) {}

    void multiply(const Product& product) const { isa.multiply[int(dtype)](product); }

    // Copy `count` values as the left operand of a product, with zeros up to a multiple of 16.
    void stage(const float* from, char* to, Index count, DType type) const;

    // Give each thread's scratch this size. Tasks must not allocate, as they cannot throw.
    void reserve_local(Index bytes) {
        for (Scratch& scratch : local) scratch.reserve(bytes);
    }

    const Isa& isa;
    const DType dtype;    // of weights, and of caches that are not 8-bit
    const DType operand;  // of what they are multiplied with
    Pool pool;
    std::vector<Scratch> local;  // by thread
    Scratch staged;              // the operands of one call of `run_products`
    Scratch first, second;       // what a kernel keeps from one of its stages to the next
    AttentionWork attention_work;
};

// A step's tokens; see `Batch` in worker/kernels/interface.py.
struct Batch {
    const int32_t *positions, *query_starts, *context_lens, *rows;
    Index sequences;
    const int32_t* table;  // of the layer's lane
    Index table_rows, table_width, table_stride;

    const int32_t* slots(Index row) const { return table + row * table_stride; }
    Index tokens(Index sequence) const {
        return query_starts[sequence + 1] - query_starts[sequence];
    }

    // Whether it is the next token of the sequence before it, in a run.
    bool continues(Index sequence) const {
        return sequence > 0 && sequence < sequences && rows[sequence] == rows[sequence - 1] &&
               context_lens[sequence] == context_lens[sequence - 1] + 1 && tokens(sequence) == 1 &&
               tokens(sequence - 1) == 1;
    }
};

}  // namespace kvmesh
