// The Python module. Tensors arrive as bare addresses, which worker/kernels/cpu has checked.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "attention/attention.h"
#include "attention/portable.h"
#include "isa/choice.h"
#include "ops/delta.h"
#include "ops/experts.h"
#include "ops/low_rank.h"
#include "ops/pointwise.h"
#include "runtime/exchange.h"
#include "runtime/runner.h"

namespace nb = nanobind;
using namespace kvmesh;

namespace {

// How Python passes a T: a pointer as an int, and `Rows` as (address, rows, cols, stride).
template <class T>
struct Passed {
    using Type = T;
    static T take(T value) { return value; }
};

template <class T>
struct Passed<T*> {
    using Type = uintptr_t;
    static T* take(Type address) { return reinterpret_cast<T*>(address); }
};

template <>
struct Passed<Rows> {
    using Type = std::tuple<uintptr_t, Index, Index, Index>;
    static Rows take(Type value) {
        const auto [address, rows, cols, stride] = value;
        return {reinterpret_cast<float*>(address), rows, cols, stride};
    }
};

template <class T>
using From = Passed<std::decay_t<T>>;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// A struct that Python builds from its fields, in order.
template <class T, class... Fields>
nb::class_<T> bind_struct(nb::module_& module, const char* name) {
    return nb::class_<T>(module, name)
        .def("__init__", [](T* self, typename From<Fields>::Type... f) {
            new (self) T{From<Fields>::take(f)...};
        });
}

// A kernel as a method of the runner. The call holds copies of its arguments, for a replay.
template <class... Args>
void bind_kernel(nb::class_<Runner>& runner, const char* name, void (*kernel)(Context&, Args...)) {
    const auto method = [kernel](Runner& self, typename From<Args>::Type... args) {
        self.run([=](Context& context) { kernel(context, From<Args>::take(args)...); });
    };
    runner.def(name, method, WithoutGil());
}

nb::ndarray<nb::numpy, float> empty(Runner& runner, size_t rows, size_t cols) {
    Arena::Loan* loan = runner.lend(rows * cols * sizeof(float)).release();
    const nb::capsule owner(loan,
                            [](void* loan) noexcept { delete static_cast<Arena::Loan*>(loan); });
    return {loan->data.get(), {rows, cols}, owner};
}

void linear(Context& context, Rows x, const Matrix& weight, Activation activation, Rows out) {
    const Job job{x, weight, out};
    run_products(context, {&job, 1}, activation);
}

void attention(Context& context, Rows queries, Rows fresh, const AttentionLayer& op,
               const Batch& batch, Rows out) {
    store_tokens(context, queries, fresh, op, batch);
    attend(context, queries, op, batch, out);
}

void bind_types(nb::module_& module) {
    using Floats = const float*;
    using Ints = const int32_t*;
    nb::enum_<DType>(module, "DType")
        .value("bfloat16", DType::bfloat16)
        .value("float16", DType::float16)
        .value("float32", DType::float32)
        .value("int8", DType::int8)
        .value("float8_e4m3fn", DType::float8);
    nb::enum_<Activation>(module, "Activation")
        .value("none", Activation::none)
        .value("silu", Activation::silu)
        .value("gelu_tanh", Activation::gelu_tanh)
        .value("sigmoid", Activation::sigmoid)
        .value("swiglu_oai", Activation::swiglu_oai);
    nb::enum_<Code>(module, "Code")
        .value("int8", Code::int8)
        .value("int4", Code::int4)
        .value("fp4", Code::fp4)
        .value("fp8", Code::fp8);
    bind_struct<Coding, Code, Index, DType, Index, Index>(module, "Coding");
    bind_struct<Matrix, char*, DType, Index, Index, bool, Floats, std::optional<Coding>, Floats, Ints,
                Index>(module, "Matrix")
        .def("depth", &Matrix::depth)
        .def("bytes", &Matrix::bytes)
        .def("at", &Matrix::at);
    bind_struct<Route, bool, bool, float, Floats, Index, Index, Index>(module, "Route");
    bind_struct<Batch, Ints, Ints, Ints, Ints, Index, Ints, Index, Index, Index>(module, "Batch");
    using Places = const int64_t*;
    bind_struct<Cache, char*, Places, Index, Index, Index, Index, Index, Index, DType, bool>(
        module, "Cache")
        .def("head_bytes", &Cache::head_bytes)
        .def("read", read_slots, WithoutGil())
        .def("write", write_slots, WithoutGil())
        .def("copy", copy_slots, WithoutGil());
    bind_struct<LowRank, const char*, DType, Index, Index, Index, Index, Index, Places, Ints, Floats>(
        module, "LowRank");
    bind_struct<Temperature, float, Index, Index>(module, "Temperature");
    bind_struct<AttentionLayer, Cache, Index, float, Rows, Temperature, Index, bool, float, Floats,
                Floats, Floats, float, Floats>(module, "AttentionLayer");
    bind_struct<SplitNorm, Floats, Index, Index, Index, float>(module, "SplitNorm");
    bind_struct<DeltaLayer, Index, Index, Index, Index, Rows, Floats, Floats, Index, Places, Rows,
                Rows>(module, "DeltaLayer");
    nb::class_<AttentionWork>(module, "AttentionWork")
        .def_ro("pieces", &AttentionWork::pieces)
        .def_ro("keys_read", &AttentionWork::keys_read);
    nb::class_<Recording>(module, "Recording");
}

void bind_exchange(nb::module_& module, nb::class_<Runner>& runner) {
    using Memory = Passed<char*>;
    nb::class_<Exchange>(module, "Exchange")
        .def("__init__",
             [](Exchange* self, uintptr_t memory, int rank, std::vector<int> pids, double timeout) {
                 new (self) Exchange(Memory::take(memory), rank, std::move(pids), timeout);
             })
        .def_static("bytes_needed", &Exchange::bytes_needed)
        .def("leave", &Exchange::leave)
        .def(
            "all_gather",
            [](Exchange& self, uintptr_t part, uintptr_t out, Index bytes) {
                self.all_gather(Memory::take(part), Memory::take(out), bytes);
            },
            WithoutGil());
    runner.def(
        "all_reduce",
        [](Runner& self, Exchange* exchange, uintptr_t values, Index count) {
            self.run([=](Context&) { exchange->all_reduce(Passed<float*>::take(values), count); });
        },
        WithoutGil());
}

}  // namespace

NB_MODULE(_native, module) {
    // A server's kernels live until its process ends, which nanobind would report as a leak.
    nb::set_leak_warnings(false);
    module.def("runnable_isas", runnable_isas);
    module.def("amx_refusal", amx_refusal);
    bind_types(module);

    nb::class_<Runner> runner(module, "Runner");
    runner
        .def("__init__", [](Runner* self, const std::string& isa, DType dtype,
                            int threads) { new (self) Runner(isa_named(isa), dtype, threads); })
        .def("empty", empty)
        .def("calls_done", &Runner::calls_done)
        .def("attention_work", &Runner::attention_work)
        .def("begin_recording", &Runner::begin_recording)
        .def("end_recording", &Runner::end_recording)
        .def("replay", &Runner::replay, WithoutGil());
    bind_kernel(runner, "pack", pack);
    bind_kernel(runner, "embed", embed);
    bind_kernel(runner, "linear", linear);
    bind_kernel(runner, "head_linear", head_linear);
    bind_kernel(runner, "add_low_rank", add_low_rank);
    bind_kernel(runner, "rms_norm", rms_norm);
    bind_kernel(runner, "layer_norm", layer_norm);
    bind_kernel(runner, "mean_squares", mean_squares);
    bind_kernel(runner, "split_norm", split_norm);
    bind_kernel(runner, "scale", scale);
    bind_kernel(runner, "add", add);
    bind_kernel(runner, "gate", gate);
    bind_kernel(runner, "concat", concat);
    bind_kernel(runner, "copy", copy);
    bind_kernel(runner, "attention", attention);
    bind_kernel(runner, "route", route);
    bind_kernel(runner, "experts", experts);
    bind_kernel(runner, "count_choices", count_choices);
    bind_kernel(runner, "gated_delta", gated_delta);
    bind_exchange(module, runner);
}
