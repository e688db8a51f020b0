// The two links cannot be told apart.
#include "support/differential.hpp"

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

TEST(Differential, LinksAgree) { expect_the_same({{.name = "the wire", .responder = Variant::Responder::other_host}}); }

}  // namespace
}  // namespace anyverbs::test
