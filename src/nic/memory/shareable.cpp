#include "nic/memory/shareable.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "nic/base/refusal.hpp"
#include "nic/engine.hpp"

namespace anyverbs::nic {
namespace {

constexpr std::size_t most_files_kept = 8;

Descriptor open_if_same(int folder, const char* path, const FileRange& range) noexcept {
    Descriptor file(openat(folder, path, O_PATH | O_CLOEXEC));
    struct stat status {};
    const bool same = file && fstat(file.get(), &status) == 0 && S_ISREG(status.st_mode) &&
                      status.st_dev == range.device && status.st_ino == range.inode;
    return same ? std::move(file) : Descriptor();
}

// By its path; or, for a memfd or a removed file, through a descriptor that the program still holds.
Descriptor find_file(const FileRange& range) noexcept {
    if (Descriptor file = open_if_same(AT_FDCWD, range.path.c_str(), range)) return file;
    const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir("/proc/thread-self/fd"), closedir);
    if (!folder) return {};
    while (const dirent* entry = readdir(folder.get())) {
        if (Descriptor file = open_if_same(dirfd(folder.get()), &entry->d_name[0], range)) return file;
    }
    return {};
}

}  // namespace

std::shared_ptr<const Descriptor> Share::open_path() const {
    return kept_path ? kept_path : std::make_shared<const Descriptor>(find_file(range));
}

std::uint32_t SharedFiles::add(const FileRange& range, std::uint64_t address, std::uint64_t length) {
    const std::pair identity{range.device, range.inode};
    const auto known = files_.find(identity);
    auto file = known != files_.end() ? known->second.lock() : nullptr;
    if (!file) {
        file = std::make_shared<const Descriptor>(find_file(range));
        if (!*file) return 0;
        std::erase_if(files_, [](const auto& entry) { return entry.second.expired(); });
        if (files_.size() < most_files_kept) {
            files_[identity] = file;
        } else {
            file.reset();
        }
    }
    const std::uint32_t serial = engine().next_serial();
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

ShareableBuffer::ShareableBuffer(std::size_t length) : size_(length), creator_(getpid()) {
    struct sysinfo machine {};
    sysinfo(&machine);
    const std::uint64_t limit = (std::uint64_t{machine.totalram} + machine.totalswap) * machine.mem_unit;
    if (length == 0) refuse(EINVAL, "a buffer must have at least one byte");
    if (length > limit) refuse(ENOMEM, "{} bytes are more than the machine's {} of memory and swap", length, limit);

    const std::size_t pages = round_up(length, page_size());
    const Guard guard(engine().lock);
    arena_ = engine().shared_files.arena();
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
