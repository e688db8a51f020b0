// A target under libFuzzer. FUZZ_SEEDS names a folder to put its seeds in.
#include <cstdlib>
#include <fstream>
#include <string>

#include "fuzz/target.hpp"

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
    const char* folder = std::getenv("FUZZ_SEEDS");
    if (folder == nullptr) return 0;
    int number = 0;
    for (const auto& seed : anyverbs::fuzz::seeds()) {
        std::ofstream(std::string(folder) + "/seed-" + std::to_string(number++))
            .write(reinterpret_cast<const char*>(seed.data()), static_cast<std::streamsize>(seed.size()));
    }
    return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
    anyverbs::fuzz::run({data, size});
    return 0;
}
// NOLINTEND(readability-identifier-naming)
