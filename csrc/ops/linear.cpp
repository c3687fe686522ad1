#include "ops/linear.h"

#include <immintrin.h>

#include <algorithm>

#include "ops/coded.h"
#include "ops/panels.h"

namespace kvmesh {
namespace {

constexpr Index kMostPanels = 16;

Index task_sums(const Context& context) { return context.isa.task_rows * kMostPanels * kPanel; }

// How a job is cut into tasks: `rows` high, `tasks_across` side by side, going `depth` at a time.
struct Cut {
    const char* a;
    Index a_stride;
    Index rows, depth;
    Index first_task, tasks_across;
};

Cut cut_job(const Context& context, const Multiplier& multiplier, const Job& job, Index jobs) {
    const Index rows = job.out.rows, depth = job.weight.depth(), panels = job.weight.panels();
    const Index unit = job.weight.coding ? job.weight.coding->group : kDepthStep;
    const Index blocks = ceil_div(rows, context.isa.task_rows);
    Cut cut{};
    cut.rows = std::min(rows, round_up(ceil_div(rows, blocks), context.isa.tile_rows));
    const Index bytes = cut.rows * multiplier.operand_bytes(depth);
    const Index passes = ceil_div(bytes, context.isa.operand_bytes);
    cut.depth = round_up(ceil_div(depth, passes), unit);
    const Index threads = context.pool.size();
    Index width = kWidestTile;
    if (cut.depth < depth) {
        // Such a task loads its operand anew, so it should be as wide as balance allows.
        const Index wanted = threads == 1 ? 1 : 8 * threads;
        width = std::clamp<Index>(jobs * blocks * panels / wanted & ~1, width, kMostPanels);
    }
    const Index across = round_up(ceil_div(panels, width), jobs == 1 ? threads : 1);
    cut.tasks_across = std::min(across, ceil_div(panels, 2));
    return cut;
}

// Point each cut at its operand, copying those that the product cannot read where they are.
void stage_operands(Context& context, const Multiplier& multiplier, std::span<const Job> jobs,
                    std::span<Cut> cuts) {
    const Matrix& weight = jobs[0].weight;
    const Index width = weight.width;
    if (multiplier.takes_floats() && width == weight.depth() && !weight.columns && !jobs[0].picks) {
        for (size_t i = 0; i < jobs.size(); ++i) {
            cuts[i].a = reinterpret_cast<const char*>(jobs[i].x.data);
            cuts[i].a_stride = jobs[i].x.stride * sizeof(float);
        }
        return;
    }
    // An odd number of cache lines, so that a tile's rows fall into different cache sets.
    const Index stride = round_up(multiplier.operand_bytes(round_up(width, 32)), 64) | 64;
    std::vector<std::pair<const float*, const int32_t*>> sources;
    for (const Job& job : jobs) {
        for (Index row = 0; row < job.out.rows; ++row) {
            sources.emplace_back(job.x[job.picks ? job.picks[row] : row], job.weight.columns);
        }
    }
    char* staged = context.staged.reserve(sources.size() * stride);
    if (weight.columns) context.reserve_local(width * sizeof(float));
    context.pool.for_rows(sources.size(), weight.coding ? width : width / 4, [&](Index row, int thread) {
        auto [source, columns] = sources[row];
        if (columns) {
            float* sorted = reinterpret_cast<float*>(context.local[thread].data());
            for (Index i = 0; i < width; ++i) sorted[i] = columns[i] < 0 ? 0 : source[columns[i]];
            source = sorted;
        }
        multiplier.stage(source, staged + row * stride, width);
    });
    for (size_t i = 0, row = 0; i < jobs.size(); row += jobs[i++].out.rows) {
        cuts[i].a = staged + row * stride, cuts[i].a_stride = stride;
    }
}

// Apply the factors and the bias to `sums`, which start at panel `panel`.
void adjust(const Matrix& weight, Rows sums, Index panel) {
    if (!weight.factors && !weight.bias) return;
    for (Index i = 0, column = panel * kPanel; i < sums.cols; i += 8, column += 8) {
        const __m256 factors = weight.factors ? _mm256_loadu_ps(weight.factors + column) : _mm256_set1_ps(1);
        const __m256 bias = weight.bias ? _mm256_loadu_ps(weight.bias + column) : __m256{};
        for (Index row = 0; row < sums.rows; ++row) {
            _mm256_storeu_ps(sums[row] + i, _mm256_fmadd_ps(_mm256_loadu_ps(sums[row] + i), factors, bias));
        }
    }
}

// Apply the activation to `sums`, which start at panel `panel`, and write them to `out`.
void finish(const Context& context, const Matrix& weight, Activation activation, Rows sums,
            Index panel, Rows out) {
    const Index step = weight.gated ? 2 : 1;
    for (Index i = 0; i * kPanel < sums.cols; i += step) {
        const Rows part = sums.columns(i * kPanel, kPanel);
        const Index column = (panel + i) / step * kPanel;
        const Rows target = out.columns(column, std::min(kPanel, weight.out - column));
        const bool whole = target.cols == kPanel;
        if (activation != Activation::none) {
            const float* up = weight.gated ? part.data + kPanel : nullptr;
            context.isa.gate(part, up, whole ? target : part, activation);
            if (whole) continue;
        }
        for (Index row = 0; row < sums.rows; ++row)
            std::copy_n(part[row], target.cols, target[row]);
    }
}

void run_task(const Context& context, const Multiplier& multiplier, const Job& job, const Cut& cut,
              Index task, Activation activation, float* scratch) {
    const Matrix& weight = job.weight;
    const Index row = task / cut.tasks_across * cut.rows;
    const Index rows = std::min(cut.rows, job.out.rows - row);
    // A gate's panel stays with the one that it gates, and tall tiles take panels in pairs.
    const Index unit = weight.gated || cut.rows > 1 ? 2 : 1,
                units = ceil_div(weight.panels(), unit);
    const auto edge = [&](Index i) {
        return std::min(units * i / cut.tasks_across * unit, weight.panels());
    };
    const Index across = task % cut.tasks_across, panel = edge(across);
    const Index panels = edge(across + 1) - panel;
    const Index depth = weight.depth(), stride = weight.panel_bytes();
    const Rows out = job.out.slice(row, rows);
    const bool direct = activation == Activation::none && (panel + panels) * kPanel <= weight.out;
    const Rows sums = direct ? out.columns(panel * kPanel, panels * kPanel)
                             : Rows{scratch, rows, panels * kPanel, panels * kPanel};
    for (Index k = 0; k < depth; k += cut.depth) {
        const Product product{
            .a = cut.a + row * cut.a_stride + multiplier.operand_bytes(k),
            .a_stride = cut.a_stride,
            .rows = rows,
            .w = weight.data + panel * stride + weight.depth_bytes(k),
            .panel_stride = stride,
            .panels = panels,
            .depth = std::min(cut.depth, depth - k),
            .c = sums.data,
            .c_stride = sums.stride,
            .accumulate = k > 0,
            .ahead = kNextPanels,
        };
        multiplier.multiply(product, scratch + task_sums(context));
    }
    adjust(weight, sums, panel);
    if (!direct) finish(context, weight, activation, sums, panel, out);
}

}  // namespace

void run_products(Context& context, std::span<const Job> jobs, Activation activation) {
    if (jobs.empty() || jobs[0].out.rows == 0 || jobs[0].weight.out == 0) return;
    if (jobs[0].weight.width == 0) {  // a rank's share of a small dimension can be empty
        for (const Job& job : jobs) {
            for (Index row = 0; row < job.out.rows; ++row) {
                const Rows sums = context.local[0].rows(1, job.weight.panels() * kPanel);
                std::fill_n(sums.data, sums.cols, 0.0f);
                adjust(job.weight, sums, 0);
                finish(context, job.weight, activation, sums, 0, job.out.slice(row, 1));
            }
        }
        return;
    }
    const auto& coding = jobs[0].weight.coding;
    const Multiplier multiplier(context, coding ? &*coding : nullptr);
    std::vector<Cut> cuts;
    Index tasks = 0;
    for (const Job& job : jobs) {
        Cut& cut = cuts.emplace_back(cut_job(context, multiplier, job, jobs.size()));
        cut.first_task = tasks;
        tasks += ceil_div(job.out.rows, cut.rows) * cut.tasks_across;
    }
    stage_operands(context, multiplier, jobs, cuts);
    context.reserve_local(task_sums(context) * sizeof(float) +
                          multiplier.scratch_bytes(context.isa.task_rows, kMostPanels));
    context.pool.run(tasks, [&](Index task, int thread) {
        const auto cut = std::ranges::upper_bound(cuts, task, {}, &Cut::first_task) - 1;
        run_task(context, multiplier, jobs[cut - cuts.begin()], *cut, task - cut->first_task,
                 activation, reinterpret_cast<float*>(context.local[thread].data()));
    });
}

void pack(Context& context, const char* rows, Index stride, const Matrix& weight, Index part) {
    context.pool.for_rows(ceil_div(weight.out, kPanel), weight.in, [&](Index panel, int) {
        const Index first = panel * kPanel, place = weight.gated ? 2 * panel + part : panel;
        pack_columns(weight.dtype, rows + first * stride, stride,
                     std::min(kPanel, weight.out - first), weight.in,
                     weight.data + place * weight.panel_bytes());
    });
}

void embed(Context& context, const int32_t* ids, const Matrix& weight, Index first, Rows out) {
    if (weight.coding) context.reserve_local(weight.depth() * kPanel * sizeof(float));
    context.pool.for_rows(out.rows, 4 * out.cols, [&](Index token, int thread) {
        const Index row = ids[token] - first;
        if (row < 0 || row >= weight.out) return void(std::fill_n(out[token], out.cols, 0.0f));
        const char* panel = weight.data + row / kPanel * weight.panel_bytes();
        if (!weight.coding) return read_column(weight.dtype, panel, row % kPanel, weight.in, out[token]);
        float* wide = reinterpret_cast<float*>(context.local[thread].data());
        widen(*weight.coding, panel, weight.depth(), wide);
        const float factor = weight.factors ? weight.factors[row] : 1;
        for (Index k = 0; k < weight.width; ++k) {
            const Index column = weight.columns ? weight.columns[k] : k;
            if (column >= 0) out[token][column] = wide[k * kPanel + row % kPanel] * factor;
        }
    });
}

void head_linear(Context& context, Rows x, const Matrix& weights, Rows out) {
    std::vector<Job> jobs;
    for (Index head = 0; head * weights.out < out.cols; ++head) {
        jobs.push_back({x.columns(head * weights.in, weights.in), weights.at(head),
                        out.columns(head * weights.out, weights.out)});
    }
    run_products(context, jobs, Activation::none);
}

}  // namespace kvmesh
