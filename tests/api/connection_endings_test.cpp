// What becomes of messages when a connection is closed, or its peer, device or process goes away.
#include <sys/wait.h>
#include <unistd.h>

#include <anyverbs/fault.hpp>
#include <thread>

#include "api/connections.hpp"

namespace anyverbs::test {
namespace {

TEST(Connections, ReportAKilledPeerAfterItsMessages) {
    Child server([](Channel& parent) {
        Connection connection = accepted(parent);
        connection.send("last words", patience());
        connection.flush(patience());
        parent.tell('.');
        parent.barrier();
    });
    const auto port = server.channel().hear<std::uint16_t>();
    Child client([&](Channel& parent) {
        Connection connection = connect("", port, patience(), on_rails());
        parent.barrier();
        wait_until([&] { return !connection.is_connected(); });
        EXPECT_EQ(text_of(connection.receive()), "last words");
        EXPECT_ERROR(ECONNRESET, "has gone", connection.receive());
    });
    server.channel().hear<char>();
    server.kill();
    client.channel().barrier();
}

TEST(Connections, NeverSkipAMessageThatWasLeftBehind) {
    connected(
        [](Connection& connection, Channel& peer) {
            connection.send("first", patience());
            peer.barrier();
            connection.send(pattern(100'000, 1));
            connection.send("third");
            connection.close();
            peer.barrier();
        },
        [](Connection& connection, Channel& peer) {
            EXPECT_EQ(connection.try_peek(patience()), 5U);
            peer.barrier();
            peer.barrier();
            EXPECT_EQ(text_of(connection.receive(patience())), "first");
            EXPECT_ERROR(ECONNRESET, "before all of its messages", connection.receive(patience()));
        },
        {.receive_buffer = 0, .linger = no_wait});
}

// The peer has no buffer, so a long message stays here.
TEST(Connections, FlushToAMarkWhileLaterMessagesWait) {
    connected(
        [](Connection& connection, Channel& peer) {
            connection.send("early");
            const Mark mark = connection.mark();
            peer.barrier();
            connection.send(pattern(100'000, 1));
            wait_until([&] { return connection.try_flush(mark); });
            EXPECT_FALSE(connection.try_flush());
            EXPECT_ERROR(EINVAL, "ahead", connection.try_flush(Mark{.messages = 3}));
            connection.disconnect();
            peer.barrier();
        },
        [](Connection& connection, Channel& peer) {
            EXPECT_EQ(text_of(connection.receive(patience())), "early");
            peer.barrier();
            peer.barrier();
        },
        {.receive_buffer = 0});
}

TEST(Connections, DeliverALongMessageToAPeerThatMakesNoCall) {
    connected(
        [](Connection& connection, Channel& peer) {
            connection.send(pattern(9 * mib, 1), patience());
            EXPECT_TRUE(connection.close());
            peer.barrier();
        },
        [](Connection& connection, Channel& peer) {
            peer.barrier();
            EXPECT_EQ(connection.receive(patience()), pattern(9 * mib, 1));
        });
}

TEST(Connections, SayWhenTheirLingerRunsOut) {
    for (const bool closes : {true, false}) {
        connected(
            [=](Connection& connection, Channel& peer) {
                peer.barrier();
                connection.send(pattern(100'000, 1));
                testing::internal::CaptureStderr();
                const bool arrived = closes && connection.close();
                connection = Connection();
                EXPECT_NE(testing::internal::GetCapturedStderr().find("linger of 0.02 s"), std::string::npos);
                EXPECT_FALSE(arrived);
                peer.barrier();
            },
            [](Connection& connection, Channel& peer) {
                peer.barrier();
                peer.barrier();
                EXPECT_TRUE(connection.close());
            },
            {.receive_buffer = 0, .linger = a_while});
    }
}

TEST(Connections, SayWhenTheyEndedWithAMessageUnread) {
    for (const bool has_asked : {false, true}) {
        connected(
            [=](Connection& connection, Channel& peer) {
                peer.barrier();
                connection.send(pattern(100'000, 1));
                peer.barrier();
                if (has_asked) {
                    EXPECT_ERROR(ECONNRESET, "has gone", connection.flush(patience()));
                }
                testing::internal::CaptureStderr();
                connection = Connection();
                EXPECT_EQ(testing::internal::GetCapturedStderr().find("ended before") == std::string::npos, has_asked);
            },
            [](Connection&, Channel& peer) {
                peer.barrier();
                peer.barrier();
                _exit(0);
            },
            {.receive_buffer = 0});
    }
}

// exit() destroys no local. The second message is sent later than the library's own handler of atexit() runs.
TEST(Connections, DeliverWhatTheyAcceptedBeforeTheExit) {
    in_two_processes(
        [](Channel& peer) {
            static Connection* open = nullptr;
            must(std::atexit([] { open->send(pattern(100'000, 2)); }));
            Connection connection = accepted(peer);
            open = &connection;
            peer.barrier();
            connection.send(pattern(100'000, 1));
            peer.barrier();
            std::exit(0);
        },
        [](Channel& peer) {
            Connection connection =
                connect("", peer.hear<std::uint16_t>(), patience(), on_rails({.receive_buffer = 0}));
            peer.barrier();
            peer.barrier();
            for (const unsigned seed : {1, 2}) {
                std::this_thread::sleep_for(5 * a_while);
                EXPECT_EQ(connection.receive(patience()), pattern(100'000, seed));
            }
        });
}

// Once a queue pair has failed, some devices refuse work where others flush it.
TEST(RcConnections, KeepTheirMessagesWhenTheDeviceRefusesWork) {
    for (const bool refuses_receives : {false, true}) {
        connected(
            [](Connection& connection, Channel& peer) {
                for (int i = 0; i < 20; ++i) connection.send(std::to_string(i), patience());
                connection.flush(patience());
                peer.barrier();
                EXPECT_ERROR(ECONNRESET, "", connection.receive(patience()));
            },
            [&](Connection& connection, Channel& peer) {
                peer.barrier();
                ibv_context_ops& device = connection.domain().raw()->context->ops;
                device.post_send = [](ibv_qp*, ibv_send_wr*, ibv_send_wr**) { return EINVAL; };
                if (refuses_receives) device.post_recv = [](ibv_qp*, ibv_recv_wr*, ibv_recv_wr**) { return EINVAL; };
                for (int i = 0; i < 20; ++i) ASSERT_EQ(text_of(connection.receive(patience())), std::to_string(i));
                EXPECT_ERROR(ECONNRESET, "", connection.receive(patience()));
            });
    }
}

// On hardware the child's handles name the parent's objects.
TEST(RcConnections, StayWithTheParentAtAFork) {
    in_two_processes(
        [](Channel& peer) {
            Listener listener = listen("", 0);
            peer.tell(listener.local_address().port);
            Connection connection = listener.accept(patience());
            auto region = open_memory(connection, 8);
            connection.send(region.remote(), patience());
            const pid_t child = fork();
            if (child == 0) {
                EXPECT_ERROR(EBADF, "parent process", connection.try_receive());
                EXPECT_ERROR(EBADF, "parent process", listener.try_accept());
                EXPECT_FALSE(connection.is_connected());
                connection.close();
                listener.close();
                region.close();
                _exit(testing::Test::HasFailure() ? 1 : 0);
            }
            int status = -1;
            waitpid(child, &status, 0);
            EXPECT_EQ(status, 0);
            peer.barrier();
            EXPECT_EQ(text_of(connection.receive(patience())), "added");
            EXPECT_EQ(region.as<std::uint64_t>()[0], 5U);
        },
        [](Channel& peer) {
            Connection connection = connect("", peer.hear<std::uint16_t>(), patience());
            const RemoteBuffer word = connection.receive_remote(patience());
            peer.barrier();
            connection.fetch_add(word, 5, patience());
            connection.send("added", patience());
        });
}

TEST(SoftwareConnections, SayThatTheirDeviceHasBeenRemoved) {
    in_two_processes(
        [](Channel& peer) {
            Listener listener = listen("127.0.0.1", 0);
            peer.tell(listener.local_address().port);
            Connection connection = listener.accept(patience());
            connection.receive(patience());
            const anyverbs::Fault fault("kill");
            EXPECT_ERROR(ENODEV, "removed", connection.receive(patience()));
            for (int i = 0; i < 2; ++i) EXPECT_ERROR(ENODEV, "removed", listener.accept(patience()));
            peer.barrier();
        },
        [](Channel& peer) {
            Connection connection = connect("127.0.0.1", peer.hear<std::uint16_t>(), patience());
            connection.send("hello", patience());
            peer.barrier();
            connection.disconnect();
        });
}

}  // namespace
}  // namespace anyverbs::test
