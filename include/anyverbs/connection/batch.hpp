// Many pieces of memory that a Connection writes or reads as one operation.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "anyverbs/connection/tensors.hpp"
#include "anyverbs/verbs/memory.hpp"

namespace anyverbs {

// Equal parts of two buffers, by their numbers.
struct Pages {
    std::vector<std::uint64_t> local;
    std::optional<std::vector<std::uint64_t>> remote{};  // By default the same as here.
    std::uint64_t size = 0;  // In bytes. Leave it out for tensors, whose pages lie along their first axis.
};

namespace detail {

// A slice or a region, of any length.
struct Extent {
    Extent(const Slice& slice) noexcept : address(slice.address), length(slice.length), key(slice.key) {}
    Extent(const MemoryRegion& region)
        : Extent(region.remote().address, region.size(), region.slice(0, 0).key,
                 has(region.access(), Access::local_write)) {}
    Extent(std::uint64_t start, std::uint64_t size, std::uint32_t local_key, bool writable) noexcept
        : address(start), length(size), key(local_key), is_writable(writable) {}

    std::uint64_t address;
    std::uint64_t length;
    std::uint32_t key;
    bool is_writable = true;
};

// Bytes that lie together on both sides.
struct Move {
    std::uint64_t local;
    std::uint64_t remote;
    std::uint64_t length;
    std::uint32_t local_key;
    std::uint32_t remote_key;
    std::size_t piece;  // Its number among those that the caller gave.
};

}  // namespace detail

// Like Work it owns no memory. Whatever does not fit together throws as it is added, and names the piece or tensor.
class Batch {
public:
    Batch() = default;
    Batch(const detail::Extent& local, const RemoteBuffer& remote) { add(local, remote); }
    Batch(const detail::Extent& local, const RemoteBuffer& remote, const Pages& pages) { add(local, remote, pages); }
    Batch(const std::vector<std::pair<Slice, RemoteBuffer>>& pieces);
    // Those with these names, or else all, which both sides must then have. Types, shapes and strides must be equal,
    // except for the number of pages.
    Batch(const Tensors& local, const RemoteTensors& remote, const std::optional<std::vector<std::string>>& names = {},
          const std::optional<Pages>& pages = {});

    // A slice or a region, which moves to or from the start of `remote`.
    Batch& add(const detail::Extent& local, const RemoteBuffer& remote);
    Batch& add(const detail::Extent& local, const RemoteBuffer& remote, const Pages& pages);
    // A copy of the message follows all the data, and the peer receives it like any other.
    Batch& notify(Bytes message);
    // Comes back as Error::id().
    Batch& id(std::uint64_t value) noexcept {
        id_ = value;
        return *this;
    }

private:
    friend detail::Inside;

    struct Contents {
        [[nodiscard]] std::string name_of(std::size_t piece) const;

        std::vector<detail::Move> moves;
        std::size_t pieces = 0;
        std::vector<std::string> tensors;  // The names of the first pieces.
        std::optional<std::vector<std::byte>> notification;
        // Why it cannot go in that direction, if it cannot.
        std::optional<Error> against_reading;
        std::optional<Error> against_writing;
    };

    void add_tensor(const MemoryRegion& region, const RemoteTensor& ours, const RemoteTensor& theirs,
                    const std::optional<Pages>& pages);
    void add_pages(const detail::Extent& local, const RemoteBuffer& remote, const Pages& pages, std::uint64_t size);
    void end_piece(const detail::Extent& local);

    Contents contents_;
    std::uint64_t id_ = 0;
};

}  // namespace anyverbs
