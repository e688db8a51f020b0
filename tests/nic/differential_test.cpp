// The paths and routes of one host cannot be told apart.
#include "support/differential.hpp"

#include "confinement.hpp"
#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

TEST(Differential, PathsAndRoutesAgree) {
    expect_the_same({
        // No work takes a fast path while there is a fault rule. This one never applies.
        {.name = "the slow path", .setting = {"ANYVERBS_FAULT", "drop qp=999"}},
        {.name = "the work builders", .builders = true},
        {.name = "the ring alone", .setting = {"ANYVERBS_DIRECT_COPY", "off"}},
        {.name = "mapped memory", .memory = Memory::dev_shm},
        {.name = "one process", .responder = Variant::Responder::same_process},
    });
}

TEST(Differential, AProxyAgreesWithTheResponder) {
    if (!direct_copy_works()) GTEST_SKIP() << "a proxy needs process_vm_writev";
    expect_the_same({{.name = "a stopped responder", .responder = Variant::Responder::stopped},
                     {.name = "a stopped responder with mapped memory",
                      .responder = Variant::Responder::stopped,
                      .memory = Memory::dev_shm}});
}

}  // namespace
}  // namespace anyverbs::test
