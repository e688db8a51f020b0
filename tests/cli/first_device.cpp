// Prints the name of the first device. With an argument, it then uses freed memory, for a sanitizer to catch.
#include <infiniband/verbs.h>

#include <cstdio>
#include <memory>

int main(int argc, char** /*argv*/) {
    ibv_device** devices = ibv_get_device_list(nullptr);
    if (devices == nullptr || devices[0] == nullptr) return 1;
    std::puts(ibv_get_device_name(devices[0]));
    ibv_free_device_list(devices);
    if (argc == 1) return 0;

    auto owner = std::make_unique<int>(0);
    const int* volatile dangling = owner.get();
    owner.reset();
    return *dangling;
}
