#include "nic/memory/address_space.hpp"

#include <fcntl.h>
#include <linux/futex.h>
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
#include <string_view>

#include "nic/base/libc_hooks.hpp"
#include "nic/base/refusal.hpp"
#include "nic/base/system.hpp"
#include "nic/memory/pages.hpp"

namespace anyverbs::nic {
namespace {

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

// A file of /proc.
class Lines {
public:
    explicit Lines(const char* path)
        : file_(static_cast<int>(syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC))) {}
    explicit operator bool() const noexcept { return static_cast<bool>(file_); }
    [[nodiscard]] int descriptor() const noexcept { return file_.get(); }

    std::optional<std::string> next() {
        std::size_t end = 0;
        while ((end = text_.find('\n')) == std::string::npos) {
            std::array<char, 4096> block;
            const long got = syscall(SYS_read, file_.get(), block.data(), block.size());
            if (got <= 0) return std::nullopt;
            text_.append(block.data(), static_cast<std::size_t>(got));
        }
        std::string line = text_.substr(0, end);
        text_.erase(0, end + 1);
        return line;
    }

private:
    Descriptor file_;
    std::string text_;
};

// Answers questions in rising order of address: by ioctl where the kernel has it, or else from the text.
class Maps {
public:
    explicit Maps(const char* path = "/proc/thread-self/maps") : file_(path) {}
    explicit operator bool() const noexcept { return static_cast<bool>(file_); }

    [[nodiscard]] bool is_only_text() const noexcept {
        MapQuery query{.size = sizeof query};
        return ioctl(file_.descriptor(), _IOWR('f', 17, MapQuery), &query) != 0 && errno != ENOENT;
    }

    std::optional<Area> covering(std::uint64_t address) {
        std::array<char, PATH_MAX> name;
        name[0] = '\0';
        MapQuery query{.size = sizeof query, .query_address = address};
        query.name_size = name.size();
        query.name_address = address_of(name.data());
        if (ioctl(file_.descriptor(), _IOWR('f', 17, MapQuery), &query) == 0) {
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
        const std::optional<std::string> line = file_.next();
        if (!line) return std::nullopt;
        Area area;
        std::array<char, 5> rights{};
        unsigned major = 0;
        unsigned minor = 0;
        std::uint64_t inode = 0;
        int path = 0;
        if (std::sscanf(line->c_str(), "%" SCNx64 "-%" SCNx64 " %4s %" SCNx64 " %x:%x %" SCNu64 " %n", &area.start,
                        &area.end, rights.data(), &area.file.offset, &major, &minor, &inode, &path) != 7) {
            return std::nullopt;
        }
        area.readable = rights[0] == 'r';
        area.shared = rights[3] == 's';
        area.file = {makedev(major, minor), inode, area.file.offset, rights[1] == 'w',
                     line->substr(static_cast<std::size_t>(path))};
        return area;
    }

    Lines file_;
};

// 0, or an errno. Where the kernel has no advice for it, an operation on a futex touches a page without a signal.
int populate(std::uint64_t address, std::uint64_t length, bool writing) noexcept {
    const PageRange pages = PageRange::around(address, length);
    if (pages.end < pages.start) return EFAULT;
    const int advice = writing ? populate_write : populate_read;
    long result = 0;
    while ((result = direct_call(SYS_madvise, pages.start, pages.length(), advice)) == -EINTR) {
    }
    if (result == 0 || direct_call(SYS_madvise, 0, 0, advice) == 0) return static_cast<int>(-result);
    for (std::uint64_t page = pages.start; page != pages.end; page += page_size()) {
        const std::uint32_t nobody = 0;
        constexpr int change_nothing = FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_LT, 0);
        if (writing ? direct_call(SYS_futex, &nobody, FUTEX_WAKE_OP_PRIVATE, 0, 0, page, change_nothing) == -EFAULT
                    : direct_call(SYS_futex, page, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0, &nobody, 0) == -EFAULT)
            return EFAULT;
    }
    return 0;
}

void populate_or_refuse(std::uint64_t address, std::uint64_t length, bool writing, const std::string& file) {
    const int error = populate(address, length, writing);
    if (error == ENOMEM && direct_call(SYS_msync, address - address % page_size(), length, MS_ASYNC) == 0)
        refuse(ENOMEM, "there is no memory for the pages of the {} bytes at {:#x}. Register less", length, address);
    if (error != 0 && !file.empty()) {
        refuse(EFAULT,
               "the {} bytes at {:#x} cannot all have pages: they run past the end of the file {}, or its file system "
               "is full. Extend the file, or make room",
               length, address, file);
    }
    if (error != 0) {
        refuse(EFAULT, "the {} bytes at {:#x} are not all mapped, {} and ordinary memory", length, address,
               writing ? "writable" : "readable");
    }
}

// For a page that is present. False unless it is sure to be in no file and no shared mapping.
bool is_private_page(std::uint64_t address) noexcept {
    constexpr std::uint64_t present = 1ULL << 63;
    constexpr std::uint64_t in_file = 1ULL << 61;
    const Descriptor pages(
        static_cast<int>(syscall(SYS_openat, AT_FDCWD, "/proc/thread-self/pagemap", O_RDONLY | O_CLOEXEC)));
    std::uint64_t entry = 0;
    direct_call(SYS_pread64, pages.get(), &entry, sizeof entry, address / page_size() * sizeof entry);
    return (entry & (present | in_file)) == present;
}

// Such a file system must hear of each page that is changed, which a card cannot tell it.
bool writes_back(const FileRange& file) {
    if (major(file.device) != 0) return true;
    if (file.path.starts_with("/memfd:")) return false;
    constexpr std::array<std::string_view, 5> in_memory{"tmpfs", "devtmpfs", "hugetlbfs", "ramfs", "sysfs"};
    const std::string device = fmt::format(" 0:{} ", minor(file.device));
    Lines mounts("/proc/thread-self/mountinfo");
    while (const auto line = mounts.next()) {
        const std::size_t dash = line->find(" - ");
        if (line->find(device) > line->find('/') || dash == std::string::npos) continue;
        const std::string_view rest = std::string_view(*line).substr(dash + 3);
        return std::ranges::count(in_memory, rest.substr(0, rest.find(' '))) == 0;
    }
    return false;  // One of the kernel's own, as for anonymous and System V memory.
}

bool continues(const FileRange& range, std::uint64_t range_start, const Area& area) noexcept {
    return area.shared && area.file.device == range.device && area.file.inode == range.inode &&
           area.file.offset - area.start == range.offset - range_start;
}

}  // namespace

PinnedRange examine_range(std::uint64_t address, std::uint64_t length, bool writing) {
    Maps maps;
    if (!maps) {  // There is no /proc, or no free descriptor.
        populate_or_refuse(address, length, writing, "");
        return {};
    }
    // The text lists every mapping below the range. It is needed only to find a file, or to explain a failure.
    if (maps.is_only_text() && populate(address, length, writing) == 0 && is_private_page(address)) return {};
    std::optional<FileRange> file;
    bool shared = true;
    for (std::uint64_t at = address; at < address + length;) {
        const auto area = maps.covering(at);
        if (!area) refuse(EFAULT, "{:#x}, among the {} bytes at {:#x}, is not mapped", at, length, address);
        if (writing && !area->file.writable) {
            throw OverLimit(EFAULT,
                            fmt::format("the memory at {:#x} is not writable, and the access flags allow writes", at));
        }
        if (!writing && !area->readable) refuse(EFAULT, "the memory at {:#x} is not readable", at);
        populate_or_refuse(at, std::min(area->end, address + length) - at, writing,
                           area->file.inode != 0 ? area->file.path : "");
        if (writing && area->shared && writes_back(area->file)) {
            refuse(EFAULT,
                   "the memory at {:#x} is a shared mapping of {}, and Linux does not pin a file on a disk for "
                   "writing. Put the file in /dev/shm, or use IBV_ACCESS_ON_DEMAND",
                   at, area->file.path);
        }
        shared = shared && area->shared;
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
    return {shared, file};
}

bool fault_in(std::uint64_t address, std::uint64_t length, bool writing) noexcept {
    return length == 0 || populate(address, length, writing) == 0;
}

std::uint64_t length_of_segment(std::uint64_t address) noexcept {
    try {
        Maps maps;
        std::optional<Area> area = maps ? maps.covering(address) : std::nullopt;
        if (!area || area->start != address || area->file.offset != 0 || !area->file.path.starts_with("/SYSV"))
            return 0;
        const FileRange segment = area->file;
        std::uint64_t end = address;
        for (; area && continues(segment, address, *area); area = maps.covering(end)) end = area->end;
        return end - address;
    } catch (const std::bad_alloc&) {
        return 0;
    }
}

std::optional<FileRange> file_mapped_by(pid_t process, std::uint64_t address) {
    Maps maps(fmt::format("/proc/{}/maps", process).c_str());
    std::optional<Area> area = maps ? maps.covering(address) : std::nullopt;
    if (!area || !area->shared) return std::nullopt;
    area->file.offset += address - area->start;
    return area->file;
}

}  // namespace anyverbs::nic
