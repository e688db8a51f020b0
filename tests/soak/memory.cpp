#include "soak/memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <string>
#include <thread>
#include <vector>

#include "soak/model.hpp"
#include "support/deadline.hpp"

namespace anyverbs::soak {
namespace {

using test::must;

// Empty if the place is taken.
test::Bytes map(void* place, std::size_t size, int how, int file = -1) {
    void* start =
        mmap(place, size, PROT_READ | PROT_WRITE, how | (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED), file, 0);
    must(start == MAP_FAILED && how != MAP_FIXED_NOREPLACE ? -1 : 0);
    return start == MAP_FAILED ? test::Bytes() : test::Bytes(static_cast<std::uint8_t*>(start), size);
}

}  // namespace

Memory::Memory(std::size_t size, std::size_t window, bool shareable) : window_(window) {
    if (shareable) {
        file_ = memfd_create("soak", MFD_CLOEXEC);
        must(ftruncate(file_, static_cast<off_t>(size)));
    }
    bytes_ = map(nullptr, size, 0, file_);
    static std::atomic<std::size_t> made{0};
    recent_windows.at(made++ % recent_windows.size()) = reinterpret_cast<std::uintptr_t>(bytes_.data());
}

Memory::~Memory() {
    munmap(bytes_.data(), bytes_.size());
    if (!decoy_.empty()) munmap(decoy_.data(), decoy_.size());
    if (file_ >= 0) close(file_);
}

// What comes before `from` is unmapped instead.
void Memory::move(std::size_t from) {
    const test::Bytes old = std::exchange(bytes_, map(nullptr, bytes_.size(), 0));
    const std::size_t length = old.size() - from;
    must(mremap(&old[from], length, length, MREMAP_MAYMOVE | MREMAP_FIXED, &bytes_[from]) == MAP_FAILED ? -1 : 0);
    if (from != 0) must(munmap(old.data(), from));
    decoy_ = map(old.data(), old.size(), MAP_FIXED_NOREPLACE);
}

void Memory::undergo(Remap remap) {
    switch (remap) {
        case Remap::none: return;
        case Remap::move: return move(0);
        case Remap::protect: return must(mprotect(bytes_.data(), window_, PROT_READ));
        case Remap::unmap: move(window_); break;
        case Remap::replace: map(bytes_.data(), window_, MAP_FIXED); break;
        case Remap::empty: must(madvise(bytes_.data(), window_, MADV_DONTNEED)); break;
    }
    has_lost_window_ = remap != Remap::empty || file_ < 0;
}

void exec_successor() {
    std::vector<std::string> words{"soak", successor_option};
    for (const std::uint64_t address : recent_windows) words.push_back(std::to_string(address));
    std::vector<char*> arguments(words.size() + 1);
    for (std::size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
    std::array<char*, 1> no_variables{};
    execve("/proc/self/exe", arguments.data(), no_variables.data());
    violation("a worker cannot exec");
}

int live_as_successor(std::span<char*> addresses) {
    constexpr std::size_t watched = 64UL * test::kib;
    std::vector<test::Bytes> decoys;
    for (const char* address : addresses) {
        if (const std::uint64_t place = std::stoull(address); place != 0)
            decoys.push_back(map(reinterpret_cast<void*>(place), watched, MAP_FIXED_NOREPLACE));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
    if (std::ranges::all_of(decoys, [](test::Bytes decoy) { return is_clear(decoy); })) return 0;
    std::fputs("soak: a write has reached the program that followed an exec\n", stderr);
    return 1;
}

}  // namespace anyverbs::soak
