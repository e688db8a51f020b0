// The command line as plain data, from which the manual pages and the completion scripts are written.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace anyverbs::cli {

// What a shell can offer for a value.
struct Values {
    enum class Kind : std::uint8_t {
        unknown,
        word,  // One of `words`.
        list,  // Some of them, with commas between.
        file,
        interface,
    };

    Kind kind = Kind::unknown;
    std::vector<std::string> words;
};

// An option or an operand.
struct Parameter {
    std::string name;
    std::string short_name;
    std::string placeholder;  // Empty for a flag, which takes a value only after '='.
    std::string help;
    std::string variable;
    Values values;
};

struct Command {
    std::string name;
    std::string summary;
    std::string arguments;  // As in the usage line.
    std::string details;    // The end of --help: paragraphs, and indented examples.
    std::vector<Parameter> options;
    std::vector<Parameter> operands;
    bool takes_command = false;  // Another program's command line ends its own.
    bool takes_host = false;     // Before that command.
};

struct Program {
    Command command;
    std::vector<Command> subcommands;
};

}  // namespace anyverbs::cli
