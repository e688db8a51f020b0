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

struct PinnedRange {
    bool shared = false;  // All of it is in shared mappings.
    std::optional<FileRange> file;
};

// Takes the page faults that pinning would, and refuses a range that the kernel could not pin.
PinnedRange examine_range(std::uint64_t address, std::uint64_t length, bool writing);

// Makes the pages present, as a page fault of the NIC would. False if they cannot be.
bool fault_in(std::uint64_t address, std::uint64_t length, bool writing) noexcept;

// Of the System V segment that is attached there, or zero.
std::uint64_t length_of_segment(std::uint64_t address) noexcept;

// The file that another process has mapped there, if the mapping is shared and /proc tells.
std::optional<FileRange> file_mapped_by(pid_t process, std::uint64_t address);

}  // namespace anyverbs::nic
