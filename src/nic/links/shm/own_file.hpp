// The one file that a process shares with its peers: its directory, its counters, and its channels to them.
#pragma once

#include <fcntl.h>

#include <bit>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "nic/base/system.hpp"
#include "nic/links/shm/layout.hpp"
#include "nic/transport/counters.hpp"

namespace anyverbs::nic::shm {

class OwnFile {
public:
    static constexpr const char* label = "anyverbs-link";

    [[nodiscard]] const Descriptor& descriptor() const noexcept { return file_; }
    [[nodiscard]] Directory& directory() const noexcept { return *directory_->as<Directory>(); }
    [[nodiscard]] const std::shared_ptr<Mapping>& directory_mapping() const noexcept { return directory_; }
    [[nodiscard]] CounterMemory::Sharing::Place place_of_counters() const noexcept {
        const settings::Visitors& visitors = directory().visitors;
        return {&file_, counters_offset(), address_of(&visitors) - address_of(&directory()), &visitors};
    }

    // Where the next channel goes. It is all zeros.
    [[nodiscard]] std::uint64_t find_room() {
        if (free_.empty()) {
            free_.reserve(std::bit_ceil(size_ / channel_size()));  // So that give_back() allocates nothing.
            resize_memory_file(file_, size_ + channel_size());
            free_.push_back(std::exchange(size_, size_ + channel_size()));
        }
        return free_.back();
    }
    void take_room() noexcept { free_.pop_back(); }
    // Once its peer has gone.
    void give_back(std::uint64_t offset) noexcept {
        if (fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
                      static_cast<off_t>(channel_size())) == 0)
            free_.push_back(offset);
    }

private:
    static std::uint64_t counters_offset() noexcept { return round_up(sizeof(Directory), page_size()); }
    static std::uint64_t channel_size() noexcept { return round_up(sizeof(Channel), page_size()); }

    std::uint64_t size_ = counters_offset() + round_up(sizeof(settings::AllWorkers), page_size());
    Descriptor file_ = make_memory_file(label, size_);
    std::shared_ptr<Mapping> directory_ = std::make_shared<Mapping>(file_, sizeof(Directory));
    std::vector<std::uint64_t> free_;
};

}  // namespace anyverbs::nic::shm
