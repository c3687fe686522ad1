#include "isa/choice.h"

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <stdexcept>

namespace kvmesh {
namespace {

bool has_amx() {
#ifdef KVMESH_AMX
    constexpr unsigned wanted = 1 << 22 | 1 << 24;  // AMX-BF16 and AMX-TILE
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & wanted) == wanted;
#else
    return false;
#endif
}

}  // namespace

// Linux before 5.16 refuses, and so does any if a thread's signal stack is too small for the tiles.
int amx_refusal() {
    constexpr int request_permission = 0x1023, tile_data = 18;
    return has_amx() && syscall(SYS_arch_prctl, request_permission, tile_data) ? errno : 0;
}

const Isa& isa_named(const std::string& name) {
    if (name == "avx2") return kAvx2;
#ifdef KVMESH_AMX
    if (name == "amx-bf16") return amx_isa();
#endif
#ifdef KVMESH_AVX512
    if (name == "avx512-bf16") return kAvx512;
    if (name == "avx512-vnni") return kAvx512Vnni;
#endif
#ifdef KVMESH_EMULATE_AVX512
    if (name == "avx512-bf16-emulated") return kAvx512Emulated;
#endif
    throw std::invalid_argument("this build has no kernels for " + name);
}

std::vector<std::string> runnable_isas() {
    std::vector<std::string> names;
#ifdef KVMESH_AVX512
    // These also ask whether the operating system saves the wide registers.
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vnni")) {
        if (__builtin_cpu_supports("avx512bf16")) {
            if (has_amx() && !amx_refusal()) names.push_back("amx-bf16");
            names.push_back("avx512-bf16");
        }
        names.push_back("avx512-vnni");
    }
#endif
    names.push_back("avx2");
#ifdef KVMESH_EMULATE_AVX512
    names.push_back("avx512-bf16-emulated");
#endif
    return names;
}

}  // namespace kvmesh
