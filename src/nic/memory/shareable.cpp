#include "nic/memory/shareable.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>

#include "nic/base/refusal.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::size_t most_files_kept = 8;
constexpr int descriptors_guessed = 32;  // In each place.

Descriptor open_if_same(int folder, const char* path, const FileRange& range) noexcept {
    Descriptor file(openat(folder, path, O_PATH | O_CLOEXEC));
    struct stat status {};
    const bool same = file && fstat(file.get(), &status) == 0 && S_ISREG(status.st_mode) &&
                      status.st_dev == range.device && status.st_ino == range.inode;
    return same ? std::move(file) : Descriptor();
}

}  // namespace

Descriptor find_file(const FileRange& range, const std::string& process) {
    if (Descriptor file = open_if_same(AT_FDCWD, range.path.c_str(), range)) return file;
    const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(fmt::format("/proc/{}/fd", process).c_str()), closedir);
    if (!folder) return {};
    while (const dirent* entry = readdir(folder.get())) {
        if (Descriptor file = open_if_same(dirfd(folder.get()), &entry->d_name[0], range)) return file;
    }
    return {};
}

// As find_file(), in a time that does not depend on how many descriptors there are. A program has usually just opened
// the file, or opened it soon after the last one, or early on.
Descriptor SharedFiles::guess_file(const FileRange& range) {
    if (Descriptor file = open_if_same(AT_FDCWD, range.path.c_str(), range)) return file;
    const int lowest_free = Descriptor(open("/", O_PATH | O_CLOEXEC)).get();
    const auto arena = arena_.lock();
    for (const int first :
         {arena ? arena->file.get() : last_descriptor_, lowest_free - descriptors_guessed, last_descriptor_, 0}) {
        for (int number = std::max(first, 0); number < first + descriptors_guessed; ++number) {
            struct stat status {};
            // Not through libc: a race detector would report our look at a descriptor that another thread is closing.
            if (syscall(SYS_fstat, number, &status) != 0 || status.st_dev != range.device ||
                status.st_ino != range.inode)
                continue;
            last_descriptor_ = number;
            return open_if_same(AT_FDCWD, fmt::format("/proc/thread-self/fd/{}", number).c_str(), range);
        }
    }
    return {};
}

std::shared_ptr<const Descriptor> Share::open_path() const {
    return kept_path ? kept_path : std::make_shared<const Descriptor>(find_file(range));
}

std::uint32_t SharedFiles::add(const FileRange& range, std::uint64_t address, std::uint64_t length) {
    const std::pair identity{range.device, range.inode};
    const auto known = files_.find(identity);
    auto file = known != files_.end() ? known->second.lock() : nullptr;
    // Anonymous and System V memory has a file that no descriptor leads to.
    if (range.path.starts_with("/dev/zero") || range.path.starts_with("/SYSV")) return 0;
    std::erase_if(files_, [](const auto& entry) { return entry.second.expired(); });
    if (!file && files_.size() < most_files_kept) {
        if (Descriptor found = guess_file(range))
            files_[identity] = file = std::make_shared<const Descriptor>(std::move(found));
    }
    const std::uint32_t serial = ++last_serial_ != 0 ? last_serial_ : ++last_serial_;
    shares_[serial] = {range, std::move(file), address, length};
    return serial;
}

const Share* SharedFiles::find(std::uint32_t serial) const noexcept {
    const auto found = shares_.find(serial);
    return found != shares_.end() ? &found->second : nullptr;
}

std::shared_ptr<SharedFiles::Arena> SharedFiles::arena() {
    auto current = arena_.lock();
    if (!current) arena_ = current = std::make_shared<Arena>(Arena{make_memory_file("anyverbs-buffers", 0)});
    return current;
}

ShareableBuffer::ShareableBuffer(SharedFiles& files, std::size_t length) : size_(length), creator_(getpid()) {
    struct sysinfo machine {};
    sysinfo(&machine);
    const std::uint64_t limit = (std::uint64_t{machine.totalram} + machine.totalswap) * machine.mem_unit;
    if (length == 0) refuse(EINVAL, "a buffer must have at least one byte");
    if (length > limit) refuse(ENOMEM, "{} bytes are more than the machine's {} of memory and swap", length, limit);

    const std::size_t pages = round_up(length, page_size());
    arena_ = files.arena();
    offset_ = arena_->size;
    resize_memory_file(arena_->file, offset_ + pages);
    mapping_ = Mapping(arena_->file, pages, offset_);
    arena_->size += pages;
}

ShareableBuffer::~ShareableBuffer() {
    if (getpid() != creator_) return;  // The pages are still the parent's.
    fallocate(arena_->file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset_),
              static_cast<off_t>(mapping_.length()));
}

}  // namespace anyverbs::nic
