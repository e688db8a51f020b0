// What --counters writes.
#include "inspect/transcript.hpp"

namespace anyverbs::test {
namespace {

TEST(Counters, AddUpWhenTheLastContextCloses) {
    const Transcript transcript;
    in_a_process([&] {
        setenv("ANYVERBS_COUNTERS", transcript.path().c_str(), 1);
        const Loopback pair;
        pair.b.receive(100);
        pair.a.run(pair.a.work(IBV_WR_SEND, 100));
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE, 20));
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE).to(Remote{0, 1}), IBV_WC_REM_ACCESS_ERR);
    });
    const std::string text = transcript.text();
    EXPECT_NE(text.find(R"("requests":2,"request_bytes":120,"receives":1,"receive_bytes":100,"errors":1,)"),
              std::string::npos)
        << text;
    EXPECT_EQ(text.find('\n'), text.size() - 1);
}

}  // namespace
}  // namespace anyverbs::test
