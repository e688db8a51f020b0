// The libFuzzer program. FUZZ_TARGET chooses packet, management or responder, and FUZZ_SEEDS a folder to put seeds in.
#include <cstdlib>
#include <fstream>
#include <string>

#include "simulation.hpp"

namespace {

using namespace anyverbs::simulation;

void (*target)(std::span<const std::byte>) = fuzz_packet;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
    const char* chosen = std::getenv("FUZZ_TARGET");
    const std::string name = chosen != nullptr ? chosen : "packet";
    if (name != "packet") target = name == "management" ? fuzz_management : fuzz_responder;
    const char* folder = std::getenv("FUZZ_SEEDS");
    int number = 0;
    for (const Bytes& seed : folder != nullptr ? seeds_for(target) : std::vector<Bytes>()) {
        std::ofstream(std::string(folder) + "/seed-" + std::to_string(number++))
            .write(reinterpret_cast<const char*>(seed.data()), static_cast<std::streamsize>(seed.size()));
    }
    return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
    target({reinterpret_cast<const std::byte*>(data), size});
    return 0;
}
// NOLINTEND(readability-identifier-naming)
