// The cost of a large memory region, and what happens at the limits of a device.
#include "verbs_scale.hpp"

namespace anyverbs::bench {
namespace {

template <typename Create>
void expect_refusal(const std::string& what, const Create& create) {
    errno = 0;
    if (const Owned<std::remove_pointer_t<decltype(create())>> object{create()}) {
        throw std::runtime_error("the device granted " + what);
    }
    if (errno != ENOMEM && errno != EINVAL) {
        throw std::runtime_error(what + " was refused with errno " + std::to_string(errno) + ", not ENOMEM or EINVAL");
    }
}

// Creates all `available` objects, is refused the next, and gets it once another has been destroyed.
template <typename Create>
void exhaust(const char* limit, int available, const Create& create) {
    std::vector<decltype(own(create(), limit))> objects;
    objects.reserve(static_cast<std::size_t>(available));
    while (std::ssize(objects) < available) objects.push_back(own(create(), limit));
    expect_refusal(std::string("one object more than ") + limit, create);
    objects.pop_back();
    objects.push_back(own(create(), limit));
}

}  // namespace

void measure_registration(std::size_t bytes) {
    const Device device;
    const Pages<char> memory(bytes, MAP_PRIVATE);
    const double peak_before = status_bytes("VmHWM");
    const double shared_before = status_bytes("RssShmem");
    Owned<ibv_mr> region;
    const double seconds = seconds_of([&] {
        constexpr int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
        region = own(ibv_reg_mr(device.pd.get(), memory.data(), bytes, access), "ibv_reg_mr");
    });
    report("seconds", seconds);
    // A copy raises the peak. One that replaces the pages piece by piece shows up as shared memory instead.
    report("added_bytes", std::max(status_bytes("VmHWM") - peak_before, status_bytes("RssShmem") - shared_before));
}

void check_limits() {
    const Device device;
    ibv_context* context = device.context.get();
    ibv_device_attr limits{};
    check(ibv_query_device(context, &limits), "ibv_query_device");
    const auto create_cq = [&](int depth) { return ibv_create_cq(context, depth, nullptr, nullptr, 0); };
    const auto cq = own(create_cq(1), "ibv_create_cq");
    const auto create_qp = [&](int depth, int sges) {
        return create_queue_pair(device, cq.get(), static_cast<std::uint32_t>(depth), static_cast<std::uint32_t>(sges));
    };
    char byte = 0;
    ibv_srq_init_attr srq{.srq_context = nullptr, .attr = {.max_wr = 1, .max_sge = 1, .srq_limit = 0}};

    expect_refusal("a CQ deeper than max_cqe", [&] { return create_cq(limits.max_cqe + 1); });
    expect_refusal("a queue deeper than max_qp_wr", [&] { return create_qp(limits.max_qp_wr + 1, 1); });
    expect_refusal("more entries than max_sge", [&] { return create_qp(1, limits.max_sge + 1); });
    // One protection domain and one CQ exist already.
    exhaust("max_pd", limits.max_pd - 1, [&] { return ibv_alloc_pd(context); });
    exhaust("max_cq", limits.max_cq - 1, [&] { return create_cq(1); });
    exhaust("max_mr", limits.max_mr, [&] { return ibv_reg_mr(device.pd.get(), &byte, 1, IBV_ACCESS_LOCAL_WRITE); });
    exhaust("max_srq", limits.max_srq, [&] { return ibv_create_srq(device.pd.get(), &srq); });
    exhaust("max_qp", limits.max_qp, [&] { return create_qp(1, 1); });
    report("max_qp", limits.max_qp);
}

}  // namespace anyverbs::bench
