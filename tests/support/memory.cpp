#include "support/memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "support/deadline.hpp"

namespace anyverbs::test {
namespace {

// Volatile, so that loops do not become calls to memset or memcpy, which the sanitizer intercepts.
[[gnu::no_sanitize("thread")]] std::uint8_t peek(const volatile std::uint8_t* byte) { return *byte; }
[[gnu::no_sanitize("thread")]] void poke(volatile std::uint8_t* byte, std::uint8_t value) { *byte = value; }

std::uint8_t pattern(std::uint64_t seed, std::uint64_t position) {
    const std::uint64_t mixed = (position + 1 + (seed << 34U)) * 0x9e3779b97f4a7c15U;
    const auto byte = static_cast<std::uint8_t>(((mixed ^ (mixed >> 29U)) * 0xbf58476d1ce4e5b9U) >> 56U);
    return byte == 0 ? 1 : byte;
}

template <class Expected>
testing::AssertionResult compare(Bytes bytes, Expected expected) {
    for (std::size_t i = 0; i < bytes.size(); ++i) {
        const int found = peek(&bytes[i]);
        const int wanted = expected(i);
        if (found != wanted) {
            return testing::AssertionFailure()
                   << "byte " << i << " of " << bytes.size() << " is " << found << ", not " << wanted;
        }
    }
    return testing::AssertionSuccess();
}

}  // namespace

std::string name_of(Memory kind) {
    switch (kind) {
        case Memory::ordinary: return "Ordinary";
        case Memory::shared_anonymous: return "SharedAnonymous";
        case Memory::memfd: return "Memfd";
        case Memory::dev_shm: return "DevShm";
        case Memory::shared_file: return "SharedFile";
        case Memory::private_file: return "PrivateFile";
    }
    return {};
}

std::size_t page_size() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

Mapping::Mapping(std::size_t size, Memory kind) {
    int flags = kind == Memory::ordinary || kind == Memory::private_file ? MAP_PRIVATE : MAP_SHARED;
    if (kind == Memory::ordinary || kind == Memory::shared_anonymous) {
        flags |= MAP_ANONYMOUS;
    } else {
        if (kind == Memory::memfd) {
            file_ = memfd_create("test", MFD_CLOEXEC);
        } else {
            path_ = (kind == Memory::dev_shm ? "/dev/shm/" : testing::TempDir()) + "verbs-test-XXXXXX";
            file_ = mkostemp(path_.data(), O_CLOEXEC);
        }
        must(ftruncate(file_, static_cast<off_t>(size)));
    }
    void* const start = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, file_, 0);
    must(start == MAP_FAILED ? -1 : 0);
    bytes_ = {static_cast<std::uint8_t*>(start), size};
}

Mapping::~Mapping() {
    munmap(data(), size());
    if (file_ >= 0) {
        close(file_);
    }
    if (!path_.empty()) {
        unlink(path_.c_str());
    }
}

void fill(Bytes bytes, std::uint64_t seed, std::size_t from) {
    for (std::size_t i = 0; i < bytes.size(); ++i) {
        poke(&bytes[i], pattern(seed, from + i));
    }
}

testing::AssertionResult holds(Bytes bytes, std::uint64_t seed, std::size_t from) {
    return compare(bytes, [=](std::size_t i) { return pattern(seed, from + i); });
}

void clear(Bytes bytes) {
    for (std::uint8_t& byte : bytes) {
        poke(&byte, 0);
    }
}

testing::AssertionResult untouched(Bytes bytes) {
    return compare(bytes, [](std::size_t) { return 0; });
}

testing::AssertionResult same(Bytes bytes, Bytes expected) {
    if (bytes.size() != expected.size()) {
        return testing::AssertionFailure() << bytes.size() << " bytes, not " << expected.size();
    }
    return compare(bytes, [=](std::size_t i) { return peek(&expected[i]); });
}

void copy(Bytes from, Bytes to) {
    for (std::size_t i = 0; i < from.size(); ++i) {
        poke(&to[i], peek(&from[i]));
    }
}

[[gnu::no_sanitize("thread")]] std::uint64_t load_word(Bytes bytes) {
    // Acquire pairs with the NIC's placing of a write's last byte.
    return __atomic_load_n(reinterpret_cast<std::uint64_t*>(bytes.data()), __ATOMIC_ACQUIRE);
}

[[gnu::no_sanitize("thread")]] void store_word(Bytes bytes, std::uint64_t value) {
    *reinterpret_cast<volatile std::uint64_t*>(bytes.data()) = value;
}

}  // namespace anyverbs::test
