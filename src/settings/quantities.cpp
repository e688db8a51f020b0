#include "settings/quantities.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "settings/spelling.hpp"

namespace anyverbs::settings {
namespace {

struct Measure {
    double number;
    std::string unit;  // In lower case.
};

Measure split(std::string_view text, const char* remedy) {
    const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789."));
    double number = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number, std::chars_format::fixed);
    if (error != std::errc() || end != digits.end()) throw std::invalid_argument(remedy);
    text.remove_prefix(std::min(text.find_first_not_of(' ', digits.size()), text.size()));
    return {number, folded(text)};
}

bool take_suffix(std::string& unit, std::initializer_list<std::string_view> suffixes) {
    for (const std::string_view suffix : suffixes) {
        if (!unit.ends_with(suffix)) continue;
        unit.resize(unit.size() - suffix.size());
        return true;
    }
    return false;
}

double multiplier(std::string_view prefix, double base, const char* remedy) {
    if (prefix.empty()) return 1;
    const std::size_t power = prefix.size() == 1 ? std::string_view("kmgt").find(prefix) : std::string_view::npos;
    if (power == std::string_view::npos) throw std::invalid_argument(remedy);
    return std::pow(base, static_cast<double>(power + 1));
}

std::uint64_t whole(double value, const char* remedy) {
    if (value >= 0x1p62) throw std::invalid_argument(remedy);
    return static_cast<std::uint64_t>(std::llround(value));
}

}  // namespace

std::uint64_t parse_whole_number(std::string_view text) {
    const bool hexadecimal = folded(text).starts_with("0x");
    if (hexadecimal) text.remove_prefix(2);
    std::uint64_t number = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), number, hexadecimal ? 16 : 10);
    if (error != std::errc() || end != text.end())
        throw std::invalid_argument("use a whole number from 0 to 2^64 - 1, in decimal or after 0x.");
    return number;
}

std::uint64_t parse_size(std::string_view text) {
    constexpr const char* remedy = "use a size below 2^62 bytes, such as 65536, 64K or 8MiB.";
    auto [number, unit] = split(text, remedy);
    take_suffix(unit, {"ib", "b", "i"});
    return whole(number * multiplier(unit, 1024, remedy), remedy);
}

bool is_size(std::string_view text) {
    try {
        parse_size(text);
        return true;
    } catch (const std::invalid_argument&) {
        return false;
    }
}

std::uint64_t parse_rate(std::string_view text) {
    constexpr const char* remedy = "use a rate of at least 1 byte a second, such as 100MB/s or 10Gbit/s.";
    const bool capital_b = text.ends_with("Bps");
    const std::size_t small_b = text.find('b');  // As in Gb/s. All in one case, it is taken for bytes.
    const bool marks_bits =
        small_b != std::string_view::npos && small_b != 0 && text[small_b - 1] >= 'A' && text[small_b - 1] <= 'Z';
    auto [number, unit] = split(text, remedy);
    take_suffix(unit, {"/s"});
    if (take_suffix(unit, {"bits", "bit", "bps"}) ? !capital_b : marks_bits) number /= 8;
    take_suffix(unit, {"b"});
    const double base = take_suffix(unit, {"i"}) ? 1024 : 1000;
    const std::uint64_t rate = whole(number * multiplier(unit, base, remedy), remedy);
    if (rate == 0) throw std::invalid_argument(remedy);
    return rate;
}

std::uint64_t parse_duration(std::string_view text) {
    constexpr const char* remedy = "use a time with its unit, such as 250us, 5ms, 1.5s or 2min.";
    const auto [number, unit] = split(text, remedy);
    constexpr std::pair<std::string_view, double> units[] = {{"ns", 1},  {"us", 1e3},  {"µs", 1e3},   {"ms", 1e6},
                                                             {"s", 1e9}, {"sec", 1e9}, {"min", 60e9}, {"h", 3600e9}};
    for (const auto& [name, nanoseconds] : units) {
        if (unit == name) return whole(number * nanoseconds, remedy);
    }
    if (number != 0 || !unit.empty()) throw std::invalid_argument(remedy);
    return 0;
}

double parse_share(std::string_view text) {
    constexpr const char* remedy = "use a share above 0 and up to 100%, such as 10% or 0.1.";
    const auto [number, unit] = split(text, remedy);
    const double share = unit == "%" ? number / 100 : number;
    if ((!unit.empty() && unit != "%") || share <= 0 || share > 1) throw std::invalid_argument(remedy);
    return share;
}

}  // namespace anyverbs::settings
