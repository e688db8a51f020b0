#include "api/table.hpp"

#include <dlfcn.h>

namespace anyverbs::detail {

Table::Table(const std::string& folder) {
    constexpr std::array files{"libibverbs.so.1", "librdmacm.so.1", "libmlx5.so.1", "libefa.so.1"};
    for (std::size_t i = 0; i < files.size(); ++i) {
        handles[i] = dlopen((folder + files[i]).c_str(), RTLD_NOW | RTLD_LOCAL);
        if (handles[i] == nullptr) faults[i] = dlerror();
    }

    std::size_t library = 0;
    bool required = true;
    const auto find = [&](const char* name) {
        void* function = handles[library] != nullptr ? dlsym(handles[library], name) : nullptr;
        if (function == nullptr && required && faults[library].empty()) {
            faults[library] = std::string(files[library]) + " has no " + name + "; rdma-core 44 or later is needed";
        }
        return function;
    };
#define ANYVERBS_FIND(name) name = reinterpret_cast<decltype(name)>(find(#name));  // NOLINT(bugprone-macro-parentheses)
    ANYVERBS_IBVERBS(ANYVERBS_FIND)
    ++library;
    ANYVERBS_RDMACM(ANYVERBS_FIND)
    ++library;
    ANYVERBS_MLX5(ANYVERBS_FIND)
    ++library;
    ANYVERBS_EFA(ANYVERBS_FIND)
    library = 0;
    required = false;
    ANYVERBS_SOFTWARE(ANYVERBS_FIND)
#undef ANYVERBS_FIND
}

}  // namespace anyverbs::detail
