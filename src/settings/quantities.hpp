// Numbers as people type them. Each parser throws std::invalid_argument, whose text says what is accepted.
#pragma once

#include <cstdint>
#include <string_view>

namespace anyverbs::settings {

// In decimal, or after 0x.
std::uint64_t parse_whole_number(std::string_view text);
// In bytes: 4096, 4K, 4KB, 4KiB, 1.5M. All units are powers of 1024, as `ulimit` has them.
std::uint64_t parse_size(std::string_view text);
// Whether parse_size() accepts it.
bool is_size(std::string_view text);
// In bytes a second: 100MB/s, 100MiB/s, 10Gbit/s, 10Gb/s, 10Gbps. Only units with an i are powers of 1024.
std::uint64_t parse_rate(std::string_view text);
// In nanoseconds: 250us, 5ms, 1.5s, 2min.
std::uint64_t parse_duration(std::string_view text);
// Above 0, and at most 1: 10% or 0.1.
double parse_share(std::string_view text);

}  // namespace anyverbs::settings
