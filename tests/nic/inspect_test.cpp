// What the NIC tells a person: the causes of failures, and its counters.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "support/endpoint.hpp"

namespace anyverbs::test {
namespace {

// A file in memory that a child writes and the test reads.
class Transcript {
public:
    Transcript() = default;
    Transcript(const Transcript&) = delete;
    Transcript& operator=(const Transcript&) = delete;
    ~Transcript() { close(file_); }

    void take_stderr() const { dup2(file_, STDERR_FILENO); }
    [[nodiscard]] std::string path() const { return "/proc/self/fd/" + std::to_string(file_); }
    [[nodiscard]] std::string text() const {
        std::ostringstream all;
        all << std::ifstream(path()).rdbuf();
        return all.str();
    }

private:
    int file_ = memfd_create("transcript", 0);
};

std::string stderr_of_three_mistakes(const char* explain) {
    const Transcript transcript;
    in_a_process([&] {
        setenv("ANYVERBS_EXPLAIN", explain, 1);
        transcript.take_stderr();
        const Loopback pair({.depth = 2});
        const Endpoint fresh(pair.device);
        Transition transition = transition_to(IBV_QPS_INIT, pair.device, {}, {});
        transition.mask ^= IBV_QP_PORT | IBV_QP_SQ_PSN;
        EXPECT_EQ(transition.apply(fresh.qp.get()), EINVAL);

        for (const int expected : {0, 0, ENOMEM}) {
            EXPECT_EQ(pair.a.try_post(pair.a.work(IBV_WR_RDMA_WRITE).unsignalled()), expected);
        }
        pair.b.run(pair.b.work(IBV_WR_RDMA_WRITE).to(pair.b.peer.memory + (64 * kib - 4)), IBV_WC_REM_ACCESS_ERR);
    });
    return transcript.text();
}

TEST(Explain, NamesEachCause) {
    const std::string text = stderr_of_three_mistakes("1");
    for (const char* cause : {"from RESET to INIT, the mask lacks IBV_QP_PORT, and must not have IBV_QP_SQ_PSN",
                              "all 2 slots are held. None of those requests is signalled", "overrun it by 4 bytes"}) {
        EXPECT_NE(text.find(cause), std::string::npos) << cause << " is not in:\n" << text;
    }
}

TEST(Explain, TellsOfTheWaitsAndLossesThatNoCompletionReports) {
    const Transcript transcript;
    in_a_process([&] {
        setenv("ANYVERBS_EXPLAIN", "1", 1);
        transcript.take_stderr();
        const Loopback datagrams({.type = IBV_QPT_UD});
        datagrams.a.run(datagrams.a.work(IBV_WR_SEND).to(datagrams.a.ah.get(), 2, test_qkey));
        const Loopback pair;
        pair.a.post(pair.a.work(IBV_WR_SEND));
        wait_until([&] { return transcript.text().find("has had no receive posted") != std::string::npos; });
    });
    EXPECT_NE(transcript.text().find("a message to qp 0x2 is lost"), std::string::npos) << transcript.text();
}

TEST(Explain, IsSilentUnlessAsked) { EXPECT_EQ(stderr_of_three_mistakes("0"), ""); }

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
