// What lies behind a range of this process's addresses.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace anyverbs::nic {

// The range is all one shared mapping of this file.
struct FileRange {
    dev_t device;
    ino_t inode;
    std::uint64_t offset;  // Of the range's first byte.
    bool writable;
    std::string path;  // As the kernel last knew it: the file may have been renamed or removed.
};

// Refuses a range that hardware could not pin: unmapped, protected, or past the end of its file.
std::optional<FileRange> examine_range(std::uint64_t address, std::uint64_t length, bool writing);

// Makes the pages present, as a page fault of the NIC would. False if they cannot be.
bool fault_in(std::uint64_t address, std::uint64_t length, bool writing) noexcept;

}  // namespace anyverbs::nic
