#include "abi/paths/locate.hpp"

#include <dlfcn.h>

#include <cstdio>
#include <exception>
#include <string_view>

#include "settings/settings.hpp"

static_assert(anyverbs::settings::max_nics == 8, "views.cmake writes a view for each count up to this one");

bool anyverbs_locate_view(char* folder, std::size_t capacity) noexcept try {
    using namespace anyverbs::settings;
    Dl_info core{};
    if (dladdr(reinterpret_cast<void*>(&anyverbs_locate_view), &core) == 0) return false;
    const int libraries_length = static_cast<int>(std::string_view(core.dli_fname).rfind('/'));
    const Settings settings = from_environment();
    const char* link = settings.link == LinkLayer::ethernet ? "ethernet" : "infiniband";
    const int length = std::snprintf(folder, capacity, "%.*s/views/%s/%zu", libraries_length, core.dli_fname, link,
                                     settings.nics.size());
    return static_cast<std::size_t>(length) < capacity;
} catch (const std::exception&) {
    return false;
}
