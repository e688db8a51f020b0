#include "nic/inspect/capture/file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "nic/base/explain.hpp"
#include "settings/settings.hpp"

// The calls that libc makes cancellation points go through syscall() here: our callers hold the control lock.

namespace anyverbs::nic::capture {
namespace {

constexpr std::uint64_t longest_file = 1 << 30;
constexpr std::size_t buffer_size = 1 << 18;
constexpr std::uint64_t lock_timeout_ns = 200'000'000;
constexpr long lock_retry_ns = 10'000;
constexpr long write_time_ns = 20'000'000;
constexpr std::uint64_t smallest_block = 512;

struct FileHeader {
    std::uint32_t magic = settings::pcap_magic;
    std::uint16_t major_version = 2;
    std::uint16_t minor_version = 4;
    std::uint64_t reserved = 0;
    std::uint32_t longest_frame = 1 << 18;
    std::uint32_t link_type = 1;  // Ethernet.

    bool operator==(const FileHeader&) const = default;
};

struct RecordHeader {
    std::uint32_t seconds;
    std::uint32_t nanoseconds;
    std::uint32_t stored_length;
    std::uint32_t length;
};

template <class T>
bool read_at(const Descriptor& file, T& value, std::uint64_t offset) noexcept {
    return syscall(SYS_pread64, file.get(), &value, sizeof value, offset) == sizeof value;
}

// Byte 0 stands for the turn, and each later one for a mark. These locks never meet those of flock().
struct flock one_byte(short type, std::uint64_t offset) noexcept {
    return {.l_type = type, .l_whence = SEEK_SET, .l_start = static_cast<off_t>(offset), .l_len = 1};
}

bool set_lock(const Descriptor& file, short type, std::uint64_t offset) noexcept {
    struct flock range = one_byte(type, offset);
    return fcntl(file.get(), F_OFD_SETLK, &range) == 0;
}

// Null if the file may have that size. Past the process's own limit, a write would kill it with SIGXFSZ.
const char* check_operation(std::uint64_t size) noexcept {
    if (size > longest_file) return "it has reached the limit of 1 GiB. Record a shorter run";
    rlimit limit{};
    const bool over = getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur;
    return over ? "it has reached the file size limit. Raise it with `ulimit -f`" : nullptr;
}

}  // namespace

// A run without traffic leaves a valid file too. Until there is some, the program may close any descriptor.
File::File(std::string path) : path_(std::move(path)), records_(buffer_size) {
    open();
    file_ = {};
}

bool File::open() noexcept {
    if (file_ || stopped_) return !stopped_;
    constexpr int flags = O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK | O_NOCTTY;
    file_ = Descriptor(static_cast<int>(syscall(SYS_openat, AT_FDCWD, path_.c_str(), flags, 0666)));
    struct stat status {};
    if (!file_ || syscall(SYS_fstat, file_.get(), &status) != 0) return stop(std::strerror(errno));
    if (!S_ISREG(status.st_mode)) return stop("it is not a regular file. Name one, and follow it with `tail -f`");
    flock(file_.get(), LOCK_SH | LOCK_NB);  // Keeps another launcher from emptying it.
    if (status.st_size == 0) return write_header();
    FileHeader found;
    return (read_at(file_, found, 0) && found == FileHeader{}) ||
           stop("it holds something other than our capture. Remove it, or name another");
}

// Processes that race to do this store the same bytes in the same place, and none appends before it has.
bool File::write_header() noexcept {
    constexpr FileHeader header;
    if (const char* fault = check_operation(sizeof header)) return stop(fault);
    whole_until_ = 0;
    const bool written = fcntl(file_.get(), F_SETFL, 0) == 0 &&
                         syscall(SYS_pwrite64, file_.get(), &header, sizeof header, 0) == sizeof header &&
                         fcntl(file_.get(), F_SETFL, O_APPEND) == 0;
    return written || stop(std::strerror(errno));
}

// The lock only orders records, since each write is whole without it. So a holder that has been stopped is waited for
// once, and then passed.
void File::lock() noexcept {
    const int saved_errno = errno;
    const std::uint64_t deadline = patient_ ? now_ns() + lock_timeout_ns : 0;
    while (open() && !(locked_ = set_lock(file_, F_WRLCK, 0)) && now_ns() < deadline) sleep_ns(lock_retry_ns);
    patient_ = locked_;
    errno = saved_errno;
}

void File::unlock() noexcept {
    const int saved_errno = errno;
    flush();
    if (std::exchange(locked_, false) && file_) set_lock(file_, F_UNLCK, 0);
    errno = saved_errno;
}

std::span<std::byte> File::add(const Turn& /*turn*/, std::size_t length) noexcept {
    static_assert(sizeof(RecordHeader) + longest_frame <= buffer_size);
    if (used_ + sizeof(RecordHeader) + length > buffer_size) flush();
    const std::uint64_t now = now_ns(CLOCK_REALTIME);
    const RecordHeader header{static_cast<std::uint32_t>(now / 1'000'000'000),
                              static_cast<std::uint32_t>(now % 1'000'000'000), static_cast<std::uint32_t>(length),
                              static_cast<std::uint32_t>(length)};
    std::byte* record = &records_[std::exchange(used_, used_ + sizeof header + length)];
    std::memcpy(record, &header, sizeof header);
    return {record + sizeof header, length};
}

void File::flush() noexcept {
    const std::size_t length = std::exchange(used_, 0);
    if (length == 0 || stopped_) return;
    std::uint64_t start = size();
    if (start == 0 && !write_header()) return;  // Somebody has emptied it.
    if (locked_ && start % smallest_block == 0) start = cut_torn_record(size());
    if (const char* fault = check_operation(start + length)) return void(stop(fault));

    const long written = syscall(SYS_write, file_.get(), &records_[0], length);
    if (written < 0) return void(stop(std::strerror(errno)));
    if (static_cast<std::size_t>(written) == length) {
        whole_until_ = std::max<long>(lseek(file_.get(), 0, SEEK_CUR), 0);
    } else {
        if (locked_) cut_torn_record(size());
        stop(std::strerror(ENOSPC));
    }
}

// A full disk or SIGKILL can end a write at the end of a block, and readers would find nothing after such a record.
// Returns the new size.
std::uint64_t File::cut_torn_record(std::uint64_t found_size) noexcept {
    std::uint64_t end = whole_until_ != 0 && whole_until_ <= found_size ? whole_until_ : sizeof(FileHeader);
    RecordHeader header{};
    while (read_at(file_, header, end) && end + sizeof header + header.stored_length <= found_size)
        end += sizeof header + header.stored_length;
    if (end == found_size) return end;
    sleep_ns(write_time_ns);  // A process that has passed the lock may still be writing it.
    return size() == found_size && ftruncate(file_.get(), static_cast<off_t>(end)) == 0 ? end : size();
}

std::uint64_t File::size() const noexcept { return std::max<long>(lseek(file_.get(), 0, SEEK_END), 0); }

void File::mark(std::uint64_t name) noexcept {
    if (open()) set_lock(file_, F_RDLCK, 1 + name);
}

bool File::is_marked(std::uint64_t name) noexcept {
    struct flock range = one_byte(F_WRLCK, 1 + name);
    return open() && fcntl(file_.get(), F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
}

bool File::stop(std::string_view cause) noexcept {
    warn("--pcap records no more of this process in {}: {}", std::string_view(path_), cause);
    stopped_ = true;
    locked_ = false;
    file_ = {};
    return false;
}

}  // namespace anyverbs::nic::capture
