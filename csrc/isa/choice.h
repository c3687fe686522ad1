// Which instruction sets this build has, and this CPU and process may run.
#pragma once

#include <string>
#include <vector>

#include "isa/isa.h"

namespace kvmesh {

std::vector<std::string> runnable_isas();  // the fastest first
const Isa& isa_named(const std::string& name);

// The errno with which Linux keeps this CPU's AMX from the process, or 0.
int amx_refusal();

}  // namespace kvmesh
