// From pieces, pages and tensors to the ranges that a connection moves.
#include "anyverbs/connection/batch.hpp"

#include <fmt/format.h>

#include <string_view>

#include "api/failure.hpp"

namespace anyverbs {

using namespace detail;

namespace {

constexpr const char* call = "Batch";

std::string text_of(const std::vector<std::int64_t>& numbers) { return fmt::format("[{}]", fmt::join(numbers, ", ")); }

// The stride of an axis with one element means nothing.
bool has_same_layout(const RemoteTensor& ours, const RemoteTensor& theirs, std::size_t first_axis) {
    for (std::size_t axis = first_axis; axis < ours.shape.size(); ++axis) {
        if (ours.shape[axis] != 1 && ours.strides[axis] != theirs.strides.at(axis)) return false;
    }
    return true;
}

// Zero if it has no page, or empty ones.
std::uint64_t page_size_of(const RemoteTensor& tensor, const char* where) {
    if (tensor.memory.length == 0 || tensor.shape[0] <= 0) return 0;
    std::uint64_t elements = 1;
    for (std::size_t axis = 1; axis != tensor.shape.size(); ++axis)
        elements *= static_cast<std::uint64_t>(tensor.shape[axis]);
    const auto count = static_cast<std::uint64_t>(tensor.shape[0]);
    if (tensor.memory.length % count != 0 || (count != 1 && std::cmp_not_equal(tensor.strides.at(0), elements))) {
        fail(call, EINVAL,
             "tensor {:?} has the strides {} {}, so its pages do not each lie in one piece. Make its first axis the "
             "slowest",
             tensor.name, text_of(tensor.strides), where);
    }
    return tensor.memory.length / count;
}

void check_match(const RemoteTensor& ours, const RemoteTensor& theirs, bool by_pages) {
    const auto differs = [&](const char* what, const std::string& here, const std::string& there, const char* remedy) {
        fail(call, EINVAL, "tensor {:?} has the {} {} here, and {} at the peer. {}", ours.name, what, here, there,
             remedy);
    };
    const std::size_t first_axis = by_pages ? 1 : 0;
    if (ours.shape.size() < first_axis)
        fail(call, EINVAL, "tensor {:?} has no axis, and so no pages. Leave it out", ours.name);
    if (ours.type != theirs.type)
        differs("type", fmt::format("{:?}", ours.type), fmt::format("{:?}", theirs.type),
                "A transfer converts nothing");
    if (ours.shape.size() != theirs.shape.size() ||
        !std::ranges::equal(std::span(ours.shape).subspan(first_axis), std::span(theirs.shape).subspan(first_axis)))
        differs("shape", text_of(ours.shape), text_of(theirs.shape), "Make them equal, or leave it out");
    if (ours.memory.length != 0 && !has_same_layout(ours, theirs, first_axis))
        differs("strides", text_of(ours.strides), text_of(theirs.strides), "Give both the same layout in memory");
    if (!by_pages && ours.memory.length != theirs.memory.length)
        differs("size in bytes", std::to_string(ours.memory.length), std::to_string(theirs.memory.length),
                "Make them equal");
}

}  // namespace

std::string Batch::Contents::name_of(std::size_t piece) const {
    if (piece < tensors.size()) return fmt::format("tensor {:?}", tensors[piece]);
    return fmt::format("piece {}", piece);
}

Batch::Batch(const std::vector<std::pair<Slice, RemoteBuffer>>& pieces) {
    contents_.moves.reserve(pieces.size());
    for (const auto& [local, remote] : pieces) add(local, remote);
}

Batch::Batch(const Tensors& local, const RemoteTensors& remote, const std::optional<std::vector<std::string>>& names,
             const std::optional<Pages>& pages) {
    if (pages && pages->size != 0)
        fail(call, EINVAL, "the pages of tensors lie along their first axis. Leave the page size out");
    std::unordered_map<std::string_view, const RemoteTensor*> theirs;
    for (const RemoteTensor& tensor : remote.tensors) theirs.emplace(tensor.name, &tensor);
    const auto add_named = [&](const std::string& name) {
        const auto here = local.places_.find(name);
        const auto there = theirs.find(name);
        const bool is_here = here != local.places_.end();
        if (!is_here || there == theirs.end()) {
            fail(call, EINVAL, "there is no tensor {:?} {}. To move only some, give the names that both sides have",
                 name,
                 is_here                 ? "at the peer"
                 : there == theirs.end() ? "on either side"
                                         : "here");
        }
        add_tensor(local.regions_[here->second], local.description_.tensors[here->second], *there->second, pages);
    };
    if (names) {
        std::ranges::for_each(*names, add_named);
        return;
    }
    for (const RemoteTensor& tensor : local.description_.tensors) add_named(tensor.name);
    for (std::size_t i = 0; remote.tensors.size() != local.regions_.size() && i != remote.tensors.size(); ++i) {
        if (!local.places_.contains(remote.tensors[i].name)) add_named(remote.tensors[i].name);
    }
}

void Batch::add_tensor(const MemoryRegion& region, const RemoteTensor& ours, const RemoteTensor& theirs,
                       const std::optional<Pages>& pages) {
    check_match(ours, theirs, pages.has_value());
    contents_.tensors.push_back(ours.name);
    const auto require = [&](Access right, std::optional<Error>& objection) {
        if (has(theirs.access, right) || objection) return;
        objection.emplace(
            call, EINVAL,
            fmt::format("the peer has registered tensor {:?} without the access {}", ours.name, to_string(right)));
    };
    require(Access::remote_read, contents_.against_reading);
    require(Access::remote_write, contents_.against_writing);
    if (!pages) return void(add(region, theirs.memory));
    const std::uint64_t size = std::max(page_size_of(ours, "here"), page_size_of(theirs, "at the peer"));
    if (size != 0) add_pages(region, theirs.memory, *pages, size);
    end_piece(region);
}

Batch& Batch::add(const Extent& local, const RemoteBuffer& remote) {
    if (local.length > remote.length) {
        fail(call, EMSGSIZE,
             "{} has {} bytes here, and the remote buffer is shorter, with {}. Pass a slice of the local memory",
             contents_.name_of(contents_.pieces), local.length, remote.length);
    }
    if (local.length != 0)
        contents_.moves.push_back(
            {local.address, remote.address, local.length, local.key, remote.key, contents_.pieces});
    end_piece(local);
    return *this;
}

Batch& Batch::add(const Extent& local, const RemoteBuffer& remote, const Pages& pages) {
    if (pages.size == 0) fail(call, EINVAL, "the page size is 0, and must be at least 1 byte");
    add_pages(local, remote, pages, pages.size);
    end_piece(local);
    return *this;
}

void Batch::add_pages(const Extent& local, const RemoteBuffer& remote, const Pages& pages, std::uint64_t size) {
    const std::vector<std::uint64_t>& theirs = pages.remote ? *pages.remote : pages.local;
    if (theirs.size() != pages.local.size())
        fail(call, EINVAL, "there are {} local pages and {} remote ones. Give as many of each", pages.local.size(),
             theirs.size());
    const auto check = [&](const std::vector<std::uint64_t>& numbers, std::uint64_t count, const char* where) {
        const auto outside = std::ranges::find_if(numbers, [count](std::uint64_t page) { return page >= count; });
        if (outside == numbers.end()) return;
        fail(call, ERANGE, "{} has no page {} {}: it holds {} pages of {} bytes, numbered from 0",
             contents_.name_of(contents_.pieces), *outside, where, count, size);
    };
    check(pages.local, local.length / size, "here");
    check(theirs, remote.length / size, "at the peer");
    std::vector<Move>& moves = contents_.moves;
    for (std::size_t i = 0; i != theirs.size(); ++i) {
        if (i != 0 && pages.local[i] == pages.local[i - 1] + 1 && theirs[i] == theirs[i - 1] + 1) {
            moves.back().length += size;
        } else {
            moves.push_back({local.address + pages.local[i] * size, remote.address + theirs[i] * size, size, local.key,
                             remote.key, contents_.pieces});
        }
    }
}

void Batch::end_piece(const Extent& local) {
    if (!local.is_writable && !contents_.against_reading) {
        contents_.against_reading.emplace(
            call, EFAULT,
            fmt::format("{} is read-only here. Register writable memory with the access local_write",
                        contents_.name_of(contents_.pieces)));
    }
    ++contents_.pieces;
}

Batch& Batch::notify(Bytes message) {
    contents_.notification.emplace(message.begin(), message.end());
    return *this;
}

}  // namespace anyverbs
