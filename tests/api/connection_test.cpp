// listen() and connect(), on any device.
#include <sys/wait.h>
#include <unistd.h>

#include <anyverbs/fault.hpp>
#include <set>
#include <thread>

#include "api/connections.hpp"

namespace anyverbs::test {
namespace {

// Sizes on both sides of every threshold.
std::size_t size_of(unsigned message) {
    constexpr std::array<std::size_t, 10> sizes{0, 1, 64, 65, 1000, 8191, 8192, 8193, 20'000, 100'000};
    return sizes.at(std::minstd_rand(message + 1)() / 7 % sizes.size());
}

void send_numbered(Connection& connection, unsigned count) {
    for (unsigned i = 0; i < count; ++i) connection.send(pattern(size_of(i), i), patience());
}

void receive_numbered(Connection& connection, unsigned count) {
    for (unsigned i = 0; i < count; ++i) {
        std::vector<std::byte> message = connection.receive(patience());
        ASSERT_EQ(message.size(), size_of(i)) << i;
        ASSERT_TRUE(holds(message, i)) << i;
    }
}

// Offers a region, and keeps it until the peer closes.
void serve_memory(Connection& connection, Channel& /*peer*/) {
    const auto region = open_memory(connection, 1U << 16U);
    connection.send(region.remote(), patience());
    EXPECT_ERROR(EPIPE, "peer has closed", connection.receive(patience()));
}

TEST(Connections, CarryMessagesOfAnySizeUpToTheClose) {
    connected([](Connection& connection, Channel&) { send_numbered(connection, 300); },
              [](Connection& connection, Channel&) {
                  receive_numbered(connection, 300);
                  EXPECT_ERROR(EPIPE, "peer has closed", connection.receive(patience()));
                  EXPECT_ERROR(EPIPE, "peer has closed", connection.send("more"));
                  EXPECT_FALSE(connection.is_connected());
              });
}

// Soft-RoCE reads at most 8 MiB at a time.
TEST(Connections, CarryAMessageLargerThanTheirBuffers) {
    static constexpr std::size_t size = 21 * mib + 1;
    connected([](Connection& connection, Channel&) { connection.send(pattern(size, 1), patience()); },
              [](Connection& connection, Channel&) {
                  std::vector<std::byte> message = connection.receive(patience());
                  EXPECT_EQ(message.size(), size);
                  EXPECT_TRUE(holds(message, 1));
              },
              {.send_buffer = mib, .receive_buffer = mib});
}

TEST(Connections, LetBothSidesSendBeforeEitherReceives) {
    const auto play = [](Connection& connection, Channel&) {
        send_numbered(connection, 200);
        connection.flush(patience());
        receive_numbered(connection, 200);
    };
    connected(play, play);
}

TEST(Connections, HoldBackASenderButNotItsWrites) {
    connected(
        [](Connection& connection, Channel& peer) {
            const RemoteBuffer remote = connection.receive_remote(patience());
            unsigned count = 0;
            while (count < 1000 && connection.try_send(std::span(&count, 1), count < 8 ? patience() : a_while)) ++count;
            EXPECT_LT(count, 1000U);
            EXPECT_ERROR(ETIMEDOUT, "Connection::send", connection.send("lost", a_while));
            connection.write(open_memory(connection, 8), remote, patience());
            peer.tell(count);
            connection.send("last", patience());
        },
        [](Connection& connection, Channel& peer) {
            const auto region = open_memory(connection, 8);
            connection.send(region.remote());
            const auto count = peer.hear<unsigned>();
            for (unsigned i = 0, number = 0; i < count; ++i) {
                ASSERT_EQ(connection.receive_into(std::span(&number, 1), patience()), sizeof number);
                ASSERT_EQ(number, i);
            }
            EXPECT_EQ(text_of(connection.receive(patience())), "last");
        });
}

TEST(Connections, WorkWithNoBuffersToSpare) {
    connected([](Connection& connection, Channel&) { send_numbered(connection, 100); },
              [](Connection& connection, Channel&) { receive_numbered(connection, 100); },
              {.send_buffer = 0, .receive_buffer = 0});
}

TEST(Connections, KeepAMessageThatWasAskedForWrongly) {
    connected(
        [](Connection& connection, Channel& peer) {
            peer.barrier();
            connection.send("eleven long");
        },
        [](Connection& connection, Channel& peer) {
            EXPECT_ERROR(ETIMEDOUT, "Connection::receive", connection.receive(a_while));
            peer.barrier();
            std::string buffer(10, ' ');
            EXPECT_ERROR(EMSGSIZE, "has 11 bytes, and the buffer only 10", connection.receive_into(buffer, patience()));
            EXPECT_ERROR(EBADMSG, "24 bytes", connection.receive_remote());
            EXPECT_EQ(connection.try_peek(), 11U);
            EXPECT_EQ(text_of(connection.receive()), "eleven long");
        });
}

TEST(Connections, QueueAnyNumberOfOperations) {
    connected(serve_memory, [](Connection& connection, Channel&) {
        const RemoteBuffer remote = connection.receive_remote(patience());
        const auto region = MemoryRegion::allocate(connection.domain(), 16'000);
        fill(region.as().first(8000), 1);
        for (std::size_t i = 0; i < 1000; ++i) {
            const std::array list{region.slice(8 * i, 8)};
            ASSERT_EQ(connection.start(Work::write(list, remote.slice(8 * i)).signaled(false)), i + 1);
        }
        connection.read(region.slice(8000), remote, patience());
        EXPECT_EQ(connection.finished(), 1001U);
        EXPECT_TRUE(holds(region.as().subspan(8000), 1));

        const RemoteBuffer word = remote.slice(8000);
        if (has_atomics(connection)) {
            EXPECT_EQ(connection.compare_swap(word, 0, 7, patience()), 0U);
            EXPECT_EQ(connection.fetch_add(word, 1, patience()), 7U);
            EXPECT_ERROR(EINVAL, "aligned", connection.fetch_add(word.slice(1), 1));
        } else {
            EXPECT_ERROR(EOPNOTSUPP, "has no atomics", connection.fetch_add(word, 1));
        }
        EXPECT_ERROR(EMSGSIZE, "shorter", connection.write(region, remote.slice(0, 8)));
        EXPECT_ERROR(EINVAL, "no immediate", connection.start(Work().immediate(1)));
        EXPECT_ERROR(EINVAL, "no ticket 5000", connection.wait(5000));
        EXPECT_TRUE(connection.is_connected());
    });
}

TEST(Connections, EndWithTheCauseOfAFailedOperation) {
    connected(
        [](Connection& connection, Channel& peer) {
            const auto region = MemoryRegion::allocate(connection.domain(), 8, Access::remote_read);
            connection.send(region.remote(), patience());
            EXPECT_ERROR(ECONNRESET, "", connection.receive(patience()));
            peer.barrier();
        },
        [](Connection& connection, Channel& peer) {
            const auto region = MemoryRegion::allocate(connection.domain(), 8);
            const RemoteBuffer remote = connection.receive_remote(patience());
            const Ticket good = connection.start(Work::read(region, remote));
            connection.wait(good, patience());
            connection.start(Work::write(region, remote));
            EXPECT_ERROR(EIO, "operation 2 of the connection: remote_access_error", connection.flush(patience()));
            EXPECT_TRUE(connection.try_wait(good));
            EXPECT_EQ(connection.finished(), 2U);
            peer.barrier();
        });
}

TEST(RcConnections, ServeManyThreadsAtOnce) {
    constexpr unsigned count = 200;
    connected(
        [](Connection& connection, Channel&) {
            const auto region = open_memory(connection, 8);
            connection.send(region.remote(), patience());
            for (unsigned i = 0; i < count; ++i) connection.send(connection.receive(patience()), patience());
            EXPECT_ERROR(EPIPE, "peer has closed", connection.receive(patience()));
        },
        [](Connection& connection, Channel&) {
            const RemoteBuffer word = connection.receive_remote(patience());
            std::array<std::set<std::uint64_t>, 2> seen;
            const auto add = [&](std::size_t self) {
                for (unsigned i = 0; i < count; ++i) seen.at(self).insert(connection.fetch_add(word, 1, patience()));
            };
            std::array threads{std::thread(add, 0), std::thread(add, 1),
                               std::thread([&] { send_numbered(connection, count); })};
            receive_numbered(connection, count);
            for (std::thread& thread : threads) thread.join();
            seen[0].merge(seen[1]);
            EXPECT_EQ(seen[0].size(), 2 * count);

            const auto wait_for_ever = [&] { EXPECT_ERROR(EPIPE, "this side", connection.receive()); };
            std::array sleepers{std::thread(wait_for_ever), std::thread(wait_for_ever)};
            std::this_thread::sleep_for(a_while);
            connection.disconnect();
            for (std::thread& thread : sleepers) thread.join();
        });
}

TEST(Connections, RunInAnEventLoop) {
    const auto until = [](Connection& connection, const std::function<bool()>& attempt) {
        while (!attempt()) {
            if (connection.arm() && !readable_within(patience(), connection.descriptor())) give_up("no wake-up came");
        }
    };
    in_two_processes(
        [&](Channel& peer) {
            Listener listener = listen("", 0, on_rails());
            EXPECT_FALSE(listener.try_accept());
            EXPECT_FALSE(listener.try_accept(Timeout::min()));
            peer.tell(listener.local_address().port);
            ASSERT_TRUE(readable_within(patience(), listener.descriptor()));
            Connection connection = listener.accept(patience());
            for (unsigned i = 0; i < 150; ++i)
                until(connection, [&] { return connection.try_send(pattern(size_of(i), i)); });
            until(connection, [&] { return connection.try_flush(); });
            peer.barrier();
        },
        [&](Channel& peer) {
            Connection connection = start_connect("", peer.hear<std::uint16_t>(), on_rails());
            until(connection, [&] { return connection.try_establish(); });
            for (unsigned i = 0; i < 150; ++i) {
                until(connection, [&] { return connection.try_peek().has_value(); });
                ASSERT_EQ(connection.receive(no_wait), pattern(size_of(i), i));
            }
            // The last completions may still come, but then it must fall quiet.
            wait_until([&] { return connection.arm() && !readable_within(a_while, connection.descriptor()); });
            peer.barrier();
            EXPECT_ERROR(EPIPE, "closed", until(connection, [&] { return connection.try_peek().has_value(); }));
        });
}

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

TEST(RcConnections, AreMadeOnlyWithTheirOwnKind) {
    in_two_processes(
        [](Channel& peer) {
            accepted(peer).close();
            cm::Id plain(cm::PortSpace::tcp);
            plain.bind("", 0);
            plain.listen();
            peer.tell(plain.local_address().port);
            cm::Id id = plain.next_request(patience());
            id.create_queue_pair();
            id.accept({}, no_wait);
            peer.barrier();
            peer.barrier();
        },
        [](Channel& peer) {
            const auto port = peer.hear<std::uint16_t>();
            cm::Id stranger(cm::PortSpace::tcp);
            stranger.resolve_address("", port);
            stranger.resolve_route();
            stranger.create_queue_pair();
            EXPECT_ERROR(ECONNREFUSED, "rejected", stranger.connect({}, patience()));
            EXPECT_ERROR(EPIPE, "closed", connect("", port, patience()).receive(patience()));

            const auto other = peer.hear<std::uint16_t>();
            EXPECT_ERROR(EPROTO, "not a Listener", connect("", other, patience()));
            peer.barrier();
            EXPECT_ERROR(ETIMEDOUT, "did not accept", connect("", other, a_while));
            EXPECT_ERROR(ECONNREFUSED, "nobody listens", connect("", port, patience()));
            peer.barrier();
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

TEST(SoftwareConnections, ThatAreGivenUpDoNotEndTheListener) {
    in_a_process([] {
        Listener listener = listen("", 0);
        const std::uint16_t port = listener.local_address().port;
        EXPECT_ERROR(ETIMEDOUT, "did not accept", connect("", port, 5 * a_while));
        std::this_thread::sleep_for(a_while);
        if (auto abandoned = listener.try_accept(a_while)) {
            EXPECT_ERROR(ECONNRESET, "gone", abandoned->receive(patience()));
        }
    });
}

}  // namespace
}  // namespace anyverbs::test
