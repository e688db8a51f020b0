// Makes the software NIC fail in the middle of a test.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace anyverbs {

// One rule of `anyverbs run --fault`, in force in this process for as long as the object lives:
//     const anyverbs::Fault fault("fail=ENOMEM call=ibv_reg_mr nth=2");
// Its counts and times start now. Under `anyverbs run` it also applies to code that calls libibverbs itself.
class Fault {
public:
    // Throws EINVAL for a bad rule, pointing at the place, and EOPNOTSUPP on hardware.
    explicit Fault(std::string_view rule);
    Fault(Fault&& other) noexcept;
    Fault& operator=(Fault other) noexcept;
    ~Fault() { lift(); }

    // How often it has fired, also after it is lifted.
    [[nodiscard]] std::uint64_t fired() const noexcept;
    // Ends it early. A port that it has taken down comes up, and a device that it has killed takes calls again.
    void lift() noexcept;

private:
    int (*count_)(std::uint32_t, std::uint64_t*) = nullptr;
    int (*remove_)(std::uint32_t) = nullptr;
    std::optional<std::uint32_t> id_;
    std::uint64_t fired_ = 0;
};

}  // namespace anyverbs
