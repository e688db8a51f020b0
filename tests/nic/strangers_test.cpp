// Processes that must not be talked to: those of another version of anyverbs, and those of another user.
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdlib>
#include <string>

#include "support/endpoint.hpp"
#include "support/user.hpp"

namespace anyverbs::test {
namespace {

constexpr Options impatient{.timeout = 12, .retries = 3};
constexpr std::uint32_t other_version = 999'999;  // Every version's messages start with its number.

// The socket by which a queue pair's process is reached, under the name that the calling user gives it.
class Door {
public:
    explicit Door(std::uint32_t qp_number) {
        const std::string name = "anyverbs/" + std::to_string(geteuid()) + "/" + std::getenv("ANYVERBS_FABRIC") +
                                 "/node/" + std::to_string(qp_number >> 8 & 1023);
        length_ = offsetof(sockaddr_un, sun_path) + 1 + name.copy(&address_.sun_path[1], name.size());
    }
    [[nodiscard]] Descriptor knock() const { return socket_for(connect); }
    [[nodiscard]] Descriptor occupy() const {
        Descriptor listener = socket_for(bind);
        must(listen(listener.get(), 16));
        return listener;
    }

private:
    Descriptor socket_for(int (*call)(int, const sockaddr*, socklen_t)) const {
        Descriptor made(socket(AF_UNIX, SOCK_SEQPACKET, 0));
        must(call(made.get(), reinterpret_cast<const sockaddr*>(&address_), length_));
        return made;
    }

    sockaddr_un address_{.sun_family = AF_UNIX};
    socklen_t length_;
};

// The first word of the next message, or 0 once the socket is closed.
std::uint32_t first_word(const Descriptor& socket) {
    std::uint32_t word = 0;
    if (!readable_within(patience(), socket.get())) give_up("the socket stays open and silent");
    return recv(socket.get(), &word, sizeof word, 0) > 0 ? word : 0;
}

void say_other_version(const Descriptor& socket) {
    send(socket.get(), &other_version, sizeof other_version, MSG_NOSIGNAL);
}

// On a node that nobody has.
Card card_beside(const Endpoint& end) { return {end.device.address(end.qp->qp_num ^ 0x400), end.memory.remote()}; }

// A child that holds the door of a queue pair that its parent names, until the parent has finished.
Part doorkeeper(const std::function<void()>& prepare, const std::function<void(const Descriptor&)>& meet) {
    return [=](Channel& parent) {
        const Door door(parent.hear<std::uint32_t>());
        prepare();
        const Descriptor listener = door.occupy();
        parent.barrier();
        int visits = 0;
        while (!parent.has_news() || readable_within({}, listener.get())) {
            if (!readable_within(a_while, listener.get())) continue;
            meet(Descriptor(accept(listener.get(), nullptr, nullptr)));
            ++visits;
        }
        EXPECT_GT(visits, 0);
    };
}

void write_to(Child& keeper) {
    const Device device;
    Endpoint end(device, impatient);
    keeper.channel().tell(card_beside(end).address.qp_number);
    keeper.channel().barrier();
    end.connect(card_beside(end));
    end.run(end.work(IBV_WR_RDMA_WRITE), IBV_WC_RETRY_EXC_ERR);
}

void expect_one_warning(const std::string& said, pid_t about) {
    const std::string warning =
        "process " + std::to_string(about) + " runs another version of anyverbs (protocol 999999";
    EXPECT_NE(said.find(warning), std::string::npos) << said;
    EXPECT_NE(said.find("--fabric"), std::string::npos) << said;
    EXPECT_EQ(said.find(warning), said.rfind(warning)) << said;
}

TEST(AnotherVersion, AsAResponderIsNamedOnceAndTheRequestFails) {
    in_a_process([] {
        Child keeper(doorkeeper([] {}, say_other_version));
        testing::internal::CaptureStderr();
        write_to(keeper);
        keeper.channel().tell('.');
        expect_one_warning(testing::internal::GetCapturedStderr(), keeper.pid());
    });
}

TEST(AnotherVersion, AsARequesterIsToldOursAndShutOut) {
    in_a_process([] {
        testing::internal::CaptureStderr();
        const Loopback pair;
        const Descriptor socket = Door(pair.a.qp->qp_num).knock();
        say_other_version(socket);
        const std::uint32_t ours = first_word(socket);
        EXPECT_TRUE(ours != 0 && ours != other_version) << ours;
        EXPECT_EQ(first_word(socket), 0U);
        expect_one_warning(testing::internal::GetCapturedStderr(), getpid());
        pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE));
    });
}

class AnotherUser : public testing::Test {
protected:
    void SetUp() override {
        Child probe([](Channel& parent) {
            parent.tell(geteuid() != nobody && seteuid(nobody) == 0);
            _exit(0);
        });
        if (!probe.channel().hear<bool>()) GTEST_SKIP() << "only root can start a process of another user";
    }

    // The leak checker needs the first user's rights at exit.
    static Part and_back(const std::function<void(Channel&)>& part) {
        return [=](Channel& other) {
            part(other);
            must(seteuid(getuid()));
            prctl(PR_SET_DUMPABLE, 1);
        };
    }
    static void become_nobody() { must(seteuid(nobody)); }

    static constexpr uid_t nobody = 65534;
};

TEST_F(AnotherUser, CannotReachAQueuePairOfAFabricOfTheSameName) {
    const auto attempt = [](Channel& other) {
        const Device device;
        Endpoint end(device, impatient);
        const Card peer = other.exchange(end.card());
        if (peer.address.qp_number == end.qp->qp_num) {  // Users number independently; do not talk to ourselves.
            end.qp = create_qp(device.context.get(),
                               describe_qp(impatient, device.pd.get(), end.send_cq.get(), end.receive_cq.get()));
        }
        end.connect(peer);
        fill(end.bytes(0, 8), 1);
        other.barrier();
        end.run(end.work(IBV_WR_RDMA_WRITE).to(end.peer.memory + 8), IBV_WC_RETRY_EXC_ERR);
        other.barrier();
        EXPECT_TRUE(untouched(end.bytes(8)));
    };
    in_two_processes(attempt, and_back([&](Channel& other) {
                         become_nobody();
                         attempt(other);
                     }));
}

TEST_F(AnotherUser, IsShutOutAtOurDoor) {
    in_two_processes(
        [](Channel& other) {
            const Loopback pair;
            other.tell(pair.a.qp->qp_num);
            other.barrier();
            pair.a.run(pair.a.work(IBV_WR_RDMA_WRITE));
        },
        and_back([](Channel& other) {
            const Door door(other.hear<std::uint32_t>());
            become_nobody();
            EXPECT_EQ(first_word(door.knock()), 0U);  // A process of our user would be waited for.
            other.barrier();
        }));
}

TEST_F(AnotherUser, IsToldNothingAtADoorWithOurName) {
    in_a_process([] {
        Child keeper(
            and_back(doorkeeper(become_nobody, [](const Descriptor& socket) { EXPECT_EQ(first_word(socket), 0U); })));
        write_to(keeper);
        keeper.channel().tell('.');
    });
}

// A server may open its device as root, and then become another user.
class FormerRoot : public AnotherUser {
protected:
    enum class Drop : std::uint8_t { never, first, after_opening, after_creating };

    static Part dropping(Drop when) {
        return [when](Channel& other) {
            if (when == Drop::first) become_ordinary_user();
            const Device device;
            if (when == Drop::after_opening) become_ordinary_user();
            Endpoint end(device);
            Endpoint own(device);
            if (when == Drop::after_creating) become_ordinary_user();
            end.connect(other);
            own.connect(own.card());
            end.receive();
            end.run(end.work(IBV_WR_SEND));
            end.run(end.work(IBV_WR_RDMA_WRITE, 8 * kib));
            end.received();
            own.run(own.work(IBV_WR_RDMA_WRITE));
            other.barrier();
        };
    }
};

TEST_F(FormerRoot, ReachesRootAndTheUserThatItHasBecome) {
    for (const Drop server : {Drop::after_opening, Drop::after_creating}) {
        for (const Drop client : {Drop::never, Drop::first, Drop::after_opening, Drop::after_creating}) {
            SCOPED_TRACE(testing::Message() << static_cast<int>(server) << ' ' << static_cast<int>(client));
            in_two_processes(dropping(server), dropping(client));
        }
    }
}

}  // namespace
}  // namespace anyverbs::test
