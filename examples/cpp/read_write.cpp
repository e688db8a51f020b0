// Remote read and write through the connection manager. The server makes no call while its memory is used.
#include <anyverbs/anyverbs.hpp>
#include <cctype>
#include <cstdio>
#include <string>

#include "processes.hpp"

namespace av = anyverbs;
namespace cm = anyverbs::cm;

constexpr std::size_t descriptor_size = av::RemoteBuffer::serialized_size;

void server(Line line) {
    cm::Id listener(cm::PortSpace::tcp);
    listener.bind("", 0);
    listener.listen();
    line.tell(listener.local_address().port);

    cm::Id id = listener.next_request();
    id.create_queue_pair();
    std::string question = "written by one process, read by another";
    std::string answer(question.size(), '?');
    const av::MemoryRegion readable = id.register_for_read(question);
    const av::MemoryRegion writable = id.register_for_write(answer);

    cm::Parameters reply;  // Its private data says where the two buffers are.
    for (const av::MemoryRegion* region : {&readable, &writable}) {
        for (const std::byte byte : region->remote().serialize()) reply.private_data.push_back(byte);
    }
    id.accept(reply);
    line.meet();
    std::printf("%s\n", answer.c_str());
    id.disconnect();
}

void client(Line line) {
    cm::Id id(cm::PortSpace::tcp);
    id.resolve_address("", line.hear<std::uint16_t>());
    id.resolve_route();
    id.create_queue_pair();
    id.connect();
    const av::Bytes told = id.last_event().parameters.private_data;
    const auto question = av::RemoteBuffer::parse(told.first(descriptor_size));
    const auto answer = av::RemoteBuffer::parse(told.subspan(descriptor_size, descriptor_size));

    std::string text(question.length, ' ');
    const av::MemoryRegion region = id.register_for_messages(text);
    id.post(av::Work::read(region, question)).check();
    id.send_completions().next().check();
    for (char& letter : text) letter = static_cast<char>(std::toupper(letter));
    id.post(av::Work::write(region, answer)).check();
    id.send_completions().next().check();
    line.meet();
    id.disconnect();
}

int main() { return in_two_processes(server, client); }
