// Memory that peers can map for themselves: finding the file behind a region, and allocating such memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "nic/base/system.hpp"
#include "nic/memory/address_space.hpp"

namespace anyverbs::nic {

// An O_PATH descriptor of the file: by its path or, for a memfd or a removed file, through a descriptor that the
// process still holds. `process` is its name in /proc. Empty if there is none.
Descriptor find_file(const FileRange& range, const std::string& process = "thread-self");

struct Share {
    // O_PATH, since closing any other kind would drop the program's locks. Empty if the file cannot be found any more.
    [[nodiscard]] std::shared_ptr<const Descriptor> open_path() const;

    FileRange range;
    std::shared_ptr<const Descriptor> kept_path;  // May be null.
    std::uint64_t address;
    std::uint64_t length;
};

// The first few files keep a descriptor each, so the program may close and remove them. Others are looked for again
// when a peer asks. Needs the control lock.
class SharedFiles {
public:
    // Returns a new serial number, or zero if the file cannot be found again, as for MAP_SHARED | MAP_ANONYMOUS.
    std::uint32_t add(const FileRange& range, std::uint64_t address, std::uint64_t length);

    // Null if its region has gone.
    [[nodiscard]] const Share* find(std::uint32_t serial) const noexcept;
    void remove(std::uint32_t serial) noexcept { shares_.erase(serial); }

    struct Arena {
        Descriptor file;
        std::uint64_t size = 0;
    };
    std::shared_ptr<Arena> arena();
    // A child must not carve its parent's arena.
    void after_fork_child() noexcept { arena_.reset(); }

private:
    Descriptor guess_file(const FileRange& range);

    std::map<std::pair<dev_t, ino_t>, std::weak_ptr<const Descriptor>> files_;
    std::map<std::uint32_t, Share> shares_;
    std::weak_ptr<Arena> arena_;
    std::uint32_t last_serial_ = 0;
    int last_descriptor_ = 0;  // Of the program, at which a file was found.
};

// Zeroed, page-aligned and shareable. All such buffers are parts of one file, and so use one descriptor.
class ShareableBuffer {
public:
    // Under the control lock.
    ShareableBuffer(SharedFiles& files, std::size_t length);
    ShareableBuffer(const ShareableBuffer&) = delete;
    ShareableBuffer& operator=(const ShareableBuffer&) = delete;
    ~ShareableBuffer();

    [[nodiscard]] std::byte* data() const noexcept { return mapping_.as(); }
    [[nodiscard]] std::size_t size() const noexcept { return size_; }

private:
    std::shared_ptr<SharedFiles::Arena> arena_;
    std::uint64_t offset_ = 0;
    std::size_t size_;
    pid_t creator_;
    Mapping mapping_;
};

}  // namespace anyverbs::nic
