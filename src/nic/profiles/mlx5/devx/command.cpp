#include "nic/profiles/mlx5/devx/command.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace anyverbs::nic::mlx5::devx {
namespace {

std::byte mask_of(std::size_t bit) noexcept { return std::byte{0x80} >> bit % 8; }

}  // namespace

void reject_unsupported(Status status, const std::string& cause) { throw CommandRefusal(EOPNOTSUPP, status, cause); }

Input Input::from(std::size_t offset) const noexcept { return Input(bytes_.subspan(std::min(offset, bytes_.size()))); }

std::uint64_t Input::get(const Field& field) const noexcept {
    std::uint64_t value = 0;
    for (std::size_t bit = field.offset; bit != std::size_t{field.offset} + field.width; ++bit)
        value = value << 1 | (bit / 8 < bytes_.size() && (bytes_[bit / 8] & mask_of(bit)) != std::byte{} ? 1 : 0);
    return value;
}

void Input::copy(const Field& field, void* to) const noexcept {
    const auto rest = from(field).bytes_;
    std::memset(to, 0, field.width / 8);
    std::ranges::copy(rest.first(std::min<std::size_t>(rest.size(), field.width / 8)), static_cast<std::byte*>(to));
}

std::uint32_t Input::within(const Field& field, std::uint32_t least, std::uint32_t most) const {
    const auto value = as<std::uint32_t>(field);
    if (value != least && least == most)
        reject(Status::bad_parameter, "{} is {}, and must be {}", field.name, value, least);
    if (value < least || value > most)
        reject(Status::bad_parameter, "{} is {}, and must be {} to {}", field.name, value, least, most);
    return value;
}

void Input::require_zero(const Field& field, const char* feature) const {
    if (has(field))
        reject(Status::bad_parameter, "{} is {}, and must be 0: the device does not offer {}", field.name, get(field),
               feature);
}

Output Output::from(const Field& structure) const noexcept {
    return Output(bytes_.subspan(std::min<std::size_t>(structure.offset / 8, bytes_.size())));
}

void Output::set(const Field& field, std::uint64_t value) const noexcept {
    for (std::size_t bit = std::size_t{field.offset} + field.width; bit-- != field.offset; value >>= 1) {
        if (bit / 8 >= bytes_.size()) continue;
        std::byte& byte = bytes_[bit / 8];
        byte = (value & 1) != 0 ? byte | mask_of(bit) : byte & ~mask_of(bit);
    }
}

void Output::copy(const Field& field, std::span<const std::byte> bytes) const noexcept {
    const auto rest = from(field).bytes_;
    std::ranges::copy(bytes.first(std::min(bytes.size(), rest.size())), rest.begin());
}

}  // namespace anyverbs::nic::mlx5::devx
