#include "nic/memory/address_space.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cinttypes>
#include <climits>
#include <cstdio>

#include "nic/base/refusal.hpp"
#include "nic/base/system.hpp"

namespace anyverbs::nic {
namespace {

constexpr int populate_read = 22;  // MADV_POPULATE_READ and MADV_POPULATE_WRITE, from Linux 5.14.
constexpr int populate_write = 23;

struct Area {
    std::uint64_t start = 0;
    std::uint64_t end = 0;
    bool readable = false;
    bool shared = false;
    FileRange file{};  // Its inode is zero for anonymous memory.
};

// The argument of the PROCMAP_QUERY ioctl, from Linux 6.11.
struct MapQuery {
    std::uint64_t size, query_flags, query_address;
    std::uint64_t start, end, flags, page_size, offset, inode;
    std::uint32_t major, minor, name_size, build_id_size;
    std::uint64_t name_address, build_id_address;
};

// Answers questions in rising order of address: by ioctl where the kernel has it, or else from the text.
class Maps {
public:
    Maps() : file_(static_cast<int>(syscall(SYS_openat, AT_FDCWD, "/proc/thread-self/maps", O_RDONLY | O_CLOEXEC))) {}
    explicit operator bool() const noexcept { return static_cast<bool>(file_); }

    std::optional<Area> covering(std::uint64_t address) {
        std::array<char, PATH_MAX> name;
        name[0] = '\0';
        MapQuery query{.size = sizeof query, .query_address = address};
        query.name_size = name.size();
        query.name_address = address_of(name.data());
        if (ioctl(file_.get(), _IOWR('f', 17, MapQuery), &query) == 0) {
            return Area{query.start, query.end, (query.flags & 1) != 0, (query.flags & 8) != 0,
                        FileRange{makedev(query.major, query.minor), query.inode, query.offset, (query.flags & 2) != 0,
                                  name.data()}};
        }
        if (errno == ENOENT) return std::nullopt;
        while (auto area = next_in_text()) {
            if (area->end > address) return area->start <= address ? area : std::nullopt;
        }
        return std::nullopt;
    }

private:
    std::optional<Area> next_in_text() {
        std::size_t end = 0;
        while ((end = text_.find('\n')) == std::string::npos) {
            std::array<char, 4096> block;
            const long got = syscall(SYS_read, file_.get(), block.data(), block.size());
            if (got <= 0) return std::nullopt;
            text_.append(block.data(), static_cast<std::size_t>(got));
        }
        const std::string line = text_.substr(0, end);
        text_.erase(0, end + 1);

        Area area;
        std::array<char, 5> rights{};
        unsigned major = 0;
        unsigned minor = 0;
        std::uint64_t inode = 0;
        int path = 0;
        if (std::sscanf(line.c_str(), "%" SCNx64 "-%" SCNx64 " %4s %" SCNx64 " %x:%x %" SCNu64 " %n", &area.start,
                        &area.end, rights.data(), &area.file.offset, &major, &minor, &inode, &path) != 7) {
            return std::nullopt;
        }
        area.readable = rights[0] == 'r';
        area.shared = rights[3] == 's';
        area.file = {makedev(major, minor), inode, area.file.offset, rights[1] == 'w',
                     line.substr(static_cast<std::size_t>(path))};
        return area;
    }

    Descriptor file_;
    std::string text_;
};

// 0, or the errno of the call. madvise and msync want a page boundary.
int on_pages(long call, std::uint64_t address, std::uint64_t length, int argument) noexcept {
    const std::uint64_t slack = address % page_size();
    return syscall(call, address - slack, length + slack, argument) == 0 ? 0 : errno;
}

bool continues(const FileRange& range, std::uint64_t range_start, const Area& area) noexcept {
    return area.shared && area.file.device == range.device && area.file.inode == range.inode &&
           area.file.offset - area.start == range.offset - range_start;
}

}  // namespace

std::optional<FileRange> examine_range(std::uint64_t address, std::uint64_t length, bool writing) {
    Maps maps;
    if (!maps) {
        // Without /proc or a free descriptor: fault the pages in, as pinning would. An old kernel can only say what is
        // mapped.
        const int advice = writing ? populate_write : populate_read;
        const bool can_populate = on_pages(SYS_madvise, 0, 0, advice) == 0;
        if ((can_populate ? on_pages(SYS_madvise, address, length, advice)
                          : on_pages(SYS_msync, address, length, MS_ASYNC)) != 0) {
            refuse(EFAULT, "the {} bytes at {:#x} are not all mapped and {}", length, address,
                   writing ? "writable" : "readable");
        }
        return std::nullopt;
    }
    std::optional<FileRange> file;
    for (std::uint64_t at = address; at < address + length;) {
        const auto area = maps.covering(at);
        if (!area) refuse(EFAULT, "{:#x}, among the {} bytes at {:#x}, is not mapped", at, length, address);
        if (writing && !area->file.writable) {
            refuse(EFAULT, "the memory at {:#x} is not writable, and the access flags allow writes", at);
        }
        if (!writing && !area->readable) refuse(EFAULT, "the memory at {:#x} is not readable", at);
        const std::uint64_t last = std::min(area->end, address + length) - 1;
        if (area->file.inode != 0 && on_pages(SYS_madvise, last, 1, populate_read) == EFAULT) {
            refuse(EFAULT, "{:#x} lies past the end of the file {}. Extend the file first", last, area->file.path);
        }
        if (at == address && area->shared) {
            file = area->file;
            file->offset += address - area->start;
        } else if (file && continues(*file, address, *area)) {
            file->writable = file->writable && area->file.writable;
        } else {
            file.reset();
        }
        at = area->end;
    }
    return file;
}

bool fault_in(std::uint64_t address, std::uint64_t length, bool writing) noexcept {
    if (length == 0) return true;
    const int error = on_pages(SYS_madvise, address, length, writing ? populate_write : populate_read);
    if (error != EINVAL) return error == 0;
    // That means either the wrong protection or a kernel without this advice.
    try {
        examine_range(address, length, writing);
        return true;
    } catch (const std::exception&) {
        return false;
    }
}

}  // namespace anyverbs::nic
