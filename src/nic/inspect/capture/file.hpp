// A pcap file that any number of processes append to. Its first failure gives one warning, and ends the recording.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "nic/base/system.hpp"
#include "nic/base/zeroed_array.hpp"

namespace anyverbs::nic::capture {

class File {
public:
    static constexpr std::size_t longest_frame = 65536 + 128;

    // While one lives, other processes wait to append, though never for long. They may be nested.
    class Turn {
    public:
        explicit Turn(File& file) noexcept : file_(file) {
            if (file_.turns_++ == 0) file_.lock();
        }
        Turn(const Turn&) = delete;
        Turn& operator=(const Turn&) = delete;
        ~Turn() {
            if (--file_.turns_ == 0) file_.unlock();
        }

    private:
        File& file_;
    };

    explicit File(std::string path);

    [[nodiscard]] bool has_stopped() const noexcept { return stopped_; }

    // Room for the next Ethernet frame, which the caller fills. It is in the file by the end of the turn.
    std::span<std::byte> add(const Turn& turn, std::size_t length) noexcept;

    // A mark is seen by the other processes that have this file, for as long as the one that made it lives.
    void mark(std::uint64_t name) noexcept;
    [[nodiscard]] bool is_marked(std::uint64_t name) noexcept;

    // Locks belong to the open file, so a child needs its own.
    void after_fork_child() noexcept { file_ = {}; }

private:
    bool open() noexcept;
    void lock() noexcept;
    void unlock() noexcept;
    void flush() noexcept;
    bool write_header() noexcept;
    std::uint64_t cut_torn_record(std::uint64_t found_size) noexcept;
    [[nodiscard]] std::uint64_t size() const noexcept;
    bool stop(std::string_view cause) noexcept;

    std::string path_;
    Descriptor file_;
    ZeroedArray<std::byte> records_;
    std::size_t used_ = 0;
    std::uint64_t whole_until_ = 0;  // The end of some record in the file.
    std::uint32_t turns_ = 0;
    bool locked_ = false;
    bool patient_ = true;
    bool stopped_ = false;
};

}  // namespace anyverbs::nic::capture
