// listen() and connect(), and what a connection carries, on any device.
#include <unistd.h>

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
