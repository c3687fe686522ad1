// The bfloat16 product on AMX. 32 steps of a bfloat16 panel are a tile as they lie.
//
// AMX rounds its sums otherwise than AVX-512 does, so even a single row is multiplied here.
// Integer weights stay with AVX-512: their sums would have to leave the tiles after every block.
#include "isa/avx512.h"
#include "isa/tiles.h"

namespace kvmesh {
namespace {

constexpr Index kTall = 2 * kTileRows;  // the most rows of one pass over the weights

struct Pass {
    Index row, rows;
    Index height;  // of its first tile
    Index number;
};

KVMESH_INLINE Index smaller(Index a, Index b) { return a < b ? a : b; }

// The weights that a tile of P panels brings into the cache while it works, in P streams.
template <int P, Index step_bytes>
struct Ahead {
    static constexpr Index in_flight = 4 << 10;  // more is slower on Sapphire Rapids
    static constexpr Index lines = step_bytes / kLine;
    const char *next, *turn = kNever;  // as in `Fetch`
    Index stride, pace;

    // Each pass over the weights fetches its share.
    Ahead(const Product& p, Index panel, Index pass)
        : stride(p.panel_stride), pace(ceil_div(step_bytes, ceil_div(p.rows, kTall))) {
        const char* w = p.w + panel * stride;
        if (p.streams.first) {
            next =
                p.streams.first + panel % kStreams * p.streams.stride + panel / kStreams * stride;
            stride = p.streams.stride;
        } else if (p.ahead != kNextPanels) {
            next = w + p.ahead;
        } else if (p.rows <= kTall && P * stride > in_flight) {
            // Narrower weights are read a step early, to be widened.
            next = w + in_flight / P + step_bytes % kTileBytes, turn = w + stride;
        } else {
            next = w + p.panels * stride;
        }
        next += pass * ceil_div(p.depth, kDepthStep) * pace;
    }

    // One of a step's P parts. Memory is fastest when the streams take turns line by line.
    KVMESH_INLINE void fetch(int part) const {
        KVMESH_UNROLL for (Index line = part * lines / P; line < (part + 1) * lines / P; ++line) {
            if (line * kLine >= pace) break;
            KVMESH_UNROLL for (int n = 0; n < P; ++n) {
                __builtin_prefetch(next + n * stride + line * kLine, 0, 2);
            }
        }
    }

    KVMESH_INLINE void advance() {
        next += pace;
        if (next >= turn) next += (P - 1) * stride, turn = kNever;
    }
};

template <class W>
struct PairTiles {
    static constexpr int kOperand = 4, kWeights = 6;  // two tiles each, after the four of sums
    static constexpr Index step_bytes = kTileRows * W::bytes;
    static constexpr bool in_place = W::bytes == kLine;

    static void shape(Index upper, Index lower) {
        TileShapes shapes;
        for (int tile = 0; tile < 8; ++tile) shapes.bytes[tile] = kLine;
        shapes.rows[0] = shapes.rows[1] = shapes.rows[kOperand] = upper;
        shapes.rows[2] = shapes.rows[3] = shapes.rows[kOperand + 1] = lower;
        shapes.rows[kWeights] = shapes.rows[kWeights + 1] = kTileRows;
        shapes.apply();
    }

    // Write `lines` pairs of steps of P panels as tiles that end in zeros.
    template <int P>
    static KVMESH_INLINE void widen(const char* w, Index panel_stride, Index lines, char* tiles) {
        for (int n = 0; n < P; ++n, w += panel_stride, tiles += kTileBytes) {
            KVMESH_UNROLL for (Index line = 0; line < kTileRows; ++line) {
                const auto pairs = line < lines ? (V::F)W::weights(w + line * W::bytes, 0, 0) : V::set(0);
                V::store(reinterpret_cast<float*>(tiles + line * kLine), pairs);
            }
        }
    }

    // R tiles of rows by P panels.
    template <int R, int P>
    static void tile(const Product& p, const Pass& pass, Index panel) {
        const Index row = pass.row, rows = pass.rows, height = pass.height;
        const Index a_stride = p.a_stride, panel_stride = p.panel_stride;
        const Index c_stride = p.c_stride * sizeof(float);
        const char *a = p.a + row * a_stride, *w = p.w + panel * panel_stride;
        char* c = reinterpret_cast<char*>(p.c + panel * kPanel) + row * c_stride;
        Ahead<P, step_bytes> ahead(p, panel, pass.number);
        const auto sums_at = [&](int i) { return c + i / P * height * c_stride + i % P * kLine; };
        const auto step = [&](const char* left, Index left_stride, const char* right,
                              Index right_stride) __attribute__((always_inline)) {
            each_tile<P>(KVMESH_EACH(n) {
                ahead.fetch(n);
                stream_tile<kWeights + n % 2>(right + n * right_stride, kLine);
                each_tile<R>(KVMESH_EACH(r) {
                    if (n == 0) load_tile<kOperand + r>(left + r * height * left_stride, left_stride);
                    add_bfloat16_products<r * 2 + n, kOperand + r, kWeights + n % 2>();
                });
            });
            ahead.advance();
        };

        // A last, short step is padded with zeros: what follows it may be NaN, or unmapped.
        const Index steps = p.depth / kDepthStep, rest = p.depth % kDepthStep;
        alignas(64) char last_a[R * kTileBytes], last_w[P * kTileBytes], wide[2][P * kTileBytes];
        if (rest) {
            for (Index r = 0; r < rows; ++r) {
                const char* from = a + r * a_stride + steps * kLine;
                _mm512_store_si512(last_a + r * kLine, _mm512_maskz_loadu_epi16((1u << rest) - 1, from));
            }
            widen<P>(w + steps * step_bytes, panel_stride, rest / 2, last_w);
        }
        each_tile<R * P>(KVMESH_EACH(i) {
            constexpr int sums = i / P * 2 + i % P;
            p.accumulate ? load_tile<sums>(sums_at(i), c_stride) : clear_tile<sums>();
        });
        // Nothing is fetched while the sums are stored, so their lines should be at hand.
        for (Index i = 0; p.ahead == kNextPanels && i < rows * P; ++i) {
            __builtin_prefetch(c + i / P * c_stride + i % P * kLine);
        }
        if constexpr (in_place) {
            for (Index i = 0; i < steps; ++i) step(a + i * kLine, a_stride, w + i * step_bytes, panel_stride);
        } else {  // a step early, since a tile cannot load what is still on its way to the cache
            for (Index i = -1; i < steps; ++i, w += step_bytes) {
                if (i + 1 < steps) widen<P>(w, panel_stride, kTileRows, wide[~i & 1]);
                if (i >= 0) step(a + i * kLine, a_stride, wide[i & 1], kTileBytes);
            }
        }
        if (rest) step(last_a, kLine, last_w, kTileBytes);
        each_tile<R * P>(KVMESH_EACH(i) { store_tile<i / P * 2 + i % P>(sums_at(i), c_stride); });
    }

    static void multiply(const Product& p) {
        constexpr decltype(&tile<1, 1>) tiles[2][4] = {
            {tile<1, 1>, tile<1, 2>, tile<1, 3>, tile<1, 4>}, {tile<2, 1>, tile<2, 2>}};
        // Rows are the outer loop, and are shared out evenly, since a new height means new shapes.
        const Index height = ceil_div(p.rows, ceil_div(p.rows, kTileRows));
        for (Index row = 0, pass = 0; row < p.rows; row += 2 * height, ++pass) {
            const Index rows = smaller(p.rows - row, 2 * height);
            const bool two = rows > height;
            shape(smaller(rows, height), two ? rows - height : rows);
            const Index widest = two ? 2 : 4;
            for (Index panel = 0; panel < p.panels; panel += widest) {
                tiles[two][smaller(p.panels - panel, widest) - 1](p, {row, rows, height, pass}, panel);
            }
        }
    }
};

}  // namespace

// Not a constant, whose constructor would run on any CPU as the module loads.
const Isa& amx_isa() {
    static const Isa isa = [] {
        Isa isa = kAvx512;
        isa.tile_rows = kTall;
        isa.task_rows = 256, isa.operand_bytes = 1 << 20;  // these CPUs have 2 MB of L2
        isa.multiply[int(DType::bfloat16)] = PairTiles<Paired>::multiply;
        isa.multiply[int(DType::float8)] = PairTiles<PairedFloat8>::multiply;
        return isa;
    }();
    return isa;
}

}  // namespace kvmesh
