// Chooses between the system's rdma-core and the software NIC.
#include "anyverbs/backend.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <climits>
#include <cstdlib>
#include <mutex>

#include "api/failure.hpp"
#include "api/node.hpp"
#include "api/table.hpp"
#include "settings/spelling.hpp"

namespace anyverbs {
namespace detail {
namespace {

constexpr const char* variable = "ANYVERBS_BACKEND";
constexpr std::array names{"automatic", "hardware", "software", "generic", "mlx5", "efa"};

Mutex choosing;
std::atomic<const Table*> current{nullptr};
std::atomic<Backend> in_use{Backend::automatic};

Backend parse_backend(const char* source, std::string_view text) {
    const std::string word = settings::folded(text);
    if (word == "auto") return Backend::automatic;
    for (std::size_t i = 0; i < names.size(); ++i) {
        if (word == names[i]) return static_cast<Backend>(i);
    }
    fail(source, EINVAL, "'{}' is not a backend. Use automatic, hardware, software, generic, mlx5 or efa.{}", text,
         settings::suggestion(text, {names.begin(), names.end()}));
}

const char* prefix_of(Backend backend) {
    switch (backend) {
        case Backend::generic: return "any_";
        case Backend::mlx5: return "mlx5_";
        case Backend::efa: return "efa_";
        default: return "";
    }
}

bool lists_device(const Table& table, std::string_view prefix) {
    int count = 0;
    ibv_device** list = table.ibv_get_device_list(&count);
    if (list == nullptr) {
        if (table.is_software()) throw Error("ibv_get_device_list", errno, table.anyverbs_last_cause());
        return false;
    }
    bool found = false;
    for (int i = 0; i < count; ++i) found |= std::string_view(table.ibv_get_device_name(list[i])).starts_with(prefix);
    table.ibv_free_device_list(list);
    return found;
}

// The folder of the library or module that holds this code. It is found at load time, since the name that it was
// loaded by may be relative to a working directory that later changes.
const std::array<char, PATH_MAX> own_file = []() noexcept {
    std::array<char, PATH_MAX> path{};
    Dl_info info{};
    if (dladdr(&choosing, &info) == 0 || realpath(info.dli_fname, path.data()) == nullptr) path[0] = '\0';
    return path;
}();

std::string software_folder() {
    const std::string file = own_file.data();
    const std::string home = file.substr(0, file.rfind('/'));
    for (const char* below : {"/anyverbs/", "/" ANYVERBS_LIBRARY_SUBDIR "/", "/"}) {
        if (access((home + below + "libanyverbs-nic.so").c_str(), F_OK) == 0) return home + below;
    }
    fail("use", ENODEV, "the software NIC is in neither {0}/anyverbs nor {0}/{1}. Install all of anyverbs", home,
         ANYVERBS_LIBRARY_SUBDIR);
}

// Under `anyverbs run` this is the software NIC. The tables are never freed: objects may be closed during exit.
// The callers of both hold `choosing`. A static's own guard would stay taken in a child that is forked meanwhile.
const Table& system_table() {
    static const Table* table = nullptr;
    if (table == nullptr) table = new Table("");
    return *table;
}

const Table& software_table() {
    // The system's libraries are loaded first even so. Ours have the same sonames, and would otherwise be given to
    // whatever else in this process asks for rdma-core later.
    static const Table* table = nullptr;
    if (table == nullptr) table = system_table().is_software() ? &system_table() : new Table(software_folder());
    if (!table->has(Library::ibverbs)) fail("use", ENODEV, "{}", table->fault(Library::ibverbs));
    table->anyverbs_offer_all_profiles();
    return *table;
}

// Why there is no hardware, or "".
std::string want_of_hardware() {
    const Table& table = system_table();
    if (table.is_software()) return "this process runs on the software NIC, as under `anyverbs run`";
    if (!table.has(Library::ibverbs)) return "rdma-core cannot be loaded: " + table.fault(Library::ibverbs);
    return lists_device(table, "") ? "" : "the system's rdma-core lists no device";
}

// The caller holds `choosing`.
void choose(const char* source, Backend backend) {
    if (backend == Backend::automatic || backend == Backend::hardware) {
        const std::string want = want_of_hardware();
        if (backend == Backend::hardware && !want.empty()) fail(source, ENODEV, "hardware was demanded, but {}", want);
        backend = want.empty() ? Backend::hardware : Backend::software;
    }
    const Table& table = backend == Backend::hardware ? system_table() : software_table();
    if (current != nullptr && current != &table && Node::count != 0) {
        fail(source, EBUSY, "objects of the {} backend are open. Choose before opening anything, or close them all",
             to_string(in_use));
    }
    if (table.is_software() && !lists_device(table, prefix_of(backend))) {
        fail(source, ENODEV, "the software NIC has no {0} device. Add {0} to --nic or ANYVERBS_NIC",
             to_string(backend));
    }
    in_use = backend;
    current = &table;
}

}  // namespace

const Table* chosen_table() noexcept { return current; }

const Table& verbs() {
    if (current == nullptr) {
        const std::lock_guard guard(choosing);
        const char* text = std::getenv(variable);
        const bool is_set = text != nullptr && *text != '\0';
        if (current == nullptr) choose(variable, is_set ? parse_backend(variable, text) : Backend::automatic);
    }
    return *current;
}

const Table& verbs(Library needed) {
    const Table& table = verbs();
    if (!table.has(needed)) fail("dlopen", EOPNOTSUPP, "{}. Install all of rdma-core", table.fault(needed));
    return table;
}

const char* demanded_prefix() { return prefix_of(backend()); }

void* find_function(const char* name) {
    for (void* handle : verbs().handles) {
        if (void* function = handle != nullptr ? dlsym(handle, name) : nullptr) return function;
    }
    fail("verbs_function", EOPNOTSUPP, "the verbs libraries export no {}. If it is inline, call it directly", name);
}

}  // namespace detail

std::string to_string(Backend backend) { return detail::names.at(static_cast<std::size_t>(backend)); }

void use(Backend backend) {
    const std::lock_guard guard(detail::choosing);
    detail::choose("use", backend);
}

void use(std::string_view backend) { use(detail::parse_backend("use", backend)); }

Backend backend() {
    detail::verbs();
    return detail::in_use;
}

void join_fabric(std::string_view name) {
    const detail::Table& table = detail::verbs();
    if (!table.is_software()) detail::fail("join_fabric", EOPNOTSUPP, "only the software NIC has fabrics");
    if (name.find('\0') != std::string_view::npos) detail::fail("join_fabric", EINVAL, "the name holds a zero byte");
    detail::check("join_fabric", table.anyverbs_join_fabric(std::string(name).c_str()));
}

const char* version() noexcept { return ANYVERBS_VERSION; }

}  // namespace anyverbs
