// The input and the output of a command, and how the device refuses one.
#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "nic/base/refusal.hpp"
#include "nic/profiles/mlx5/devx/fields.hpp"

namespace anyverbs::nic::mlx5::devx {

enum class Opcode : std::uint16_t {
    query_hca_cap = 0x100,
    create_mkey = 0x200,
    query_mkey = 0x201,
    create_cq = 0x400,
    query_cq = 0x402,
    create_qp = 0x500,
    reset_to_init = 0x502,
    init_to_rtr = 0x503,
    rtr_to_rts = 0x504,
    rts_to_rts = 0x505,
    to_error = 0x507,
    to_reset = 0x50a,
    query_qp = 0x50b,
    init_to_init = 0x50e,
    create_dct = 0x710,
    query_dct = 0x713,
    query_roce_address = 0x760,
    query_hca_vport_context = 0x762,
    query_lag = 0x842,
    create_rmp = 0x90c,
    query_rmp = 0x90f,
};

enum class Status : std::uint8_t {
    bad_opcode = 2,
    bad_parameter = 3,
    bad_resource = 5,
    over_limit = 8,
    bad_queue_pair_state = 0x10,
    bad_input_length = 0x50,
    bad_output_length = 0x51,
};

// What the firmware would refuse, and not the kernel.
struct CommandRefusal : Refusal {
    CommandRefusal(int code, Status its_status, const std::string& cause) : Refusal(code, cause), status(its_status) {}
    Status status;
};

template <class... Arguments>
[[noreturn, gnu::cold]] void reject(Status status, fmt::format_string<Arguments...> cause, Arguments... arguments) {
    throw CommandRefusal(EREMOTEIO, status, fmt::vformat(cause, fmt::make_format_args(arguments...)));
}

// For what a card has, and we lack.
[[noreturn, gnu::cold]] void reject_unsupported(Status status, const std::string& cause);

// Past its end it reads zeros.
class Input {
public:
    explicit Input(std::span<const std::byte> bytes) noexcept : bytes_(bytes) {}

    [[nodiscard]] std::span<const std::byte> bytes() const noexcept { return bytes_; }
    [[nodiscard]] Input from(const Field& structure) const noexcept { return from(structure.offset / 8U); }
    [[nodiscard]] Input from(std::size_t offset) const noexcept;
    [[nodiscard]] Opcode opcode() const noexcept { return static_cast<Opcode>(get(header::opcode)); }

    [[nodiscard]] std::uint64_t get(const Field& field) const noexcept;
    [[nodiscard]] bool has(const Field& field) const noexcept { return get(field) != 0; }
    // For a field that has no more bits than T.
    template <class T>
    [[nodiscard]] T as(const Field& field) const noexcept {
        return static_cast<T>(get(field));
    }
    void copy(const Field& field, void* to) const noexcept;

    // These two refuse any other value. The second is for a feature that the capabilities do not offer.
    std::uint32_t within(const Field& field, std::uint32_t least, std::uint32_t most) const;  // NOLINT(*-nodiscard)
    void require_zero(const Field& field, const char* feature) const;

private:
    std::span<const std::byte> bytes_;
};

// What lies past its end is left out.
class Output {
public:
    explicit Output(std::span<std::byte> bytes) noexcept : bytes_(bytes) {}

    [[nodiscard]] std::size_t length() const noexcept { return bytes_.size(); }
    [[nodiscard]] Output from(const Field& structure) const noexcept;

    void set(const Field& field, std::uint64_t value) const noexcept;
    // From the start of the field.
    void copy(const Field& field, std::span<const std::byte> bytes) const noexcept;

private:
    std::span<std::byte> bytes_;
};

}  // namespace anyverbs::nic::mlx5::devx
