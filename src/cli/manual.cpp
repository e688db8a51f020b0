// The manual pages, in the macros of man(7).
#include "cli/manual.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstdlib>
#include <ctime>
#include <fstream>
#include <string_view>
#include <system_error>
#include <vector>

#include "settings/lists.hpp"
#include "settings/quantities.hpp"

namespace anyverbs::cli {
namespace {

// Options and examples must survive being copied from the page. What --help puts in backquotes becomes bold.
std::string escaped(std::string_view text) {
    std::string result = text.starts_with('.') ? "\\&" : "";
    bool is_bold = false;
    for (const char letter : text) {
        switch (letter) {
            case '\\': result += "\\e"; break;
            case '-': result += "\\-"; break;
            case '\'': result += "\\(aq"; break;
            case '"': result += "\\(dq"; break;
            case '~': result += "\\(ti"; break;
            case '`':
                is_bold = !is_bold;
                result += is_bold ? "\\fB" : "\\fR";
                break;
            default: result += letter;
        }
    }
    return result;
}

// Source lines that start with each sentence and stay short, as the formatters prefer.
std::string prose(std::string_view text) {
    constexpr std::size_t max_columns = 78;
    std::string lines;
    std::string line;
    settings::for_each_item(text, ' ', [&](std::string_view word) {
        const std::string next = escaped(word);
        if (!line.empty() && (line.ends_with('.') || line.size() + next.size() >= max_columns)) {
            lines += line + "\n";
            line.clear();
        }
        line += (line.empty() ? "" : " ") + next;
    });
    return lines + line + "\n";
}

std::string sentence(const std::string& text) { return text.ends_with('.') ? text : text + "."; }

// A reproducible build gives the date in SOURCE_DATE_EPOCH.
std::string date() {
    const char* given = std::getenv("SOURCE_DATE_EPOCH");
    const std::time_t time = given != nullptr && *given != '\0'
                                 ? static_cast<std::time_t>(settings::parse_whole_number(given))
                                 : std::time(nullptr);
    std::tm parts{};
    gmtime_r(&time, &parts);
    return fmt::format("{}-{:02}-{:02}", parts.tm_year + 1900, parts.tm_mon + 1, parts.tm_mday);
}

std::string entry(const Parameter& parameter) {
    std::string text = ".TP\n";
    if (!parameter.short_name.empty()) text += "\\fB" + escaped(parameter.short_name) + "\\fR, ";
    const bool is_option = parameter.name.starts_with('-');
    text += (is_option ? "\\fB" : "\\fI") + escaped(parameter.name) + "\\fR";
    if (!parameter.placeholder.empty()) {
        text += " \\fI" + escaped(parameter.placeholder) + "\\fR";
    } else if (is_option && !parameter.values.words.empty()) {
        text += parameter.values.kind == Values::Kind::list ? "[=\\fILIST\\fR]" : "[=\\fIVALUE\\fR]";
    }
    text += "\n" + prose(sentence(parameter.help));

    const std::vector<std::string>& words = parameter.values.words;
    if (std::ranges::any_of(words,
                            [&](const std::string& word) { return parameter.help.find(word) == std::string::npos; })) {
        std::string listed;
        for (const std::string& word : words) listed += (listed.empty() ? "" : ", ") + word;
        text += prose("The values are " + listed + ".");
    }
    if (!parameter.variable.empty()) text += "Its environment variable is\n.BR " + parameter.variable + " .\n";
    return text;
}

struct Details {
    std::string description;
    std::string examples;
};

Details split(std::string_view footer) {
    Details details;
    bool starts_paragraph = true;
    settings::for_each_item(footer, '\n', [&](std::string_view line) {
        if (line.starts_with("  ")) {
            details.examples += escaped(line.substr(2)) + "\n";
        } else if (line.empty() || line == "Example:" || line == "Examples:") {
            starts_paragraph = true;
        } else {
            details.description += (starts_paragraph ? ".PP\n" : "") + prose(line);
            starts_paragraph = false;
        }
    });
    return details;
}

std::string page_name(const Program& program, const Command& command) {
    return program.command.name + (&command == &program.command ? "" : "-" + command.name);
}

std::string page(const Program& program, const Command& command) {
    const bool is_main = &command == &program.command;
    const std::string name = page_name(program, command);
    std::string title = name;
    for (char& letter : title) letter = static_cast<char>(std::toupper(letter));
    std::string summary = command.summary.substr(0, command.summary.find(':'));
    summary.front() = static_cast<char>(std::tolower(summary.front()));
    const Details details = split(command.details);

    std::string text = fmt::format(".TH {} 1 {} \"anyverbs {}\" \"User Commands\"\n", title, date(), ANYVERBS_VERSION);
    text += ".nh\n.ad l\n";
    text += fmt::format(".SH NAME\n{} \\- {}\n", escaped(name), escaped(summary));
    text += fmt::format(".SH SYNOPSIS\n.B {}{}\n{}\n", program.command.name, is_main ? "" : " " + command.name,
                        escaped(command.arguments));
    text += ".SH DESCRIPTION\n" + prose(sentence(command.summary)) + details.description;
    if (is_main) {
        text += ".SH SUBCOMMANDS\n";
        for (const Command& subcommand : program.subcommands)
            text += ".TP\n.B " + subcommand.name + "\n" + prose(sentence(subcommand.summary));
    }
    if (!command.operands.empty()) text += ".SH ARGUMENTS\n";
    for (const Parameter& operand : command.operands) text += entry(operand);
    text += ".SH OPTIONS\n";
    for (const Parameter& option : command.options) text += entry(option);
    if (!details.examples.empty()) text += ".SH EXAMPLES\n.nf\n" + details.examples + ".fi\n";

    text += ".SH SEE ALSO\n";
    if (!is_main) return text + ".BR " + program.command.name + " (1)\n";
    for (const Command& subcommand : program.subcommands) {
        const bool is_last = &subcommand == &program.subcommands.back();
        text += ".BR " + escaped(page_name(program, subcommand)) + (is_last ? " (1)\n" : " (1),\n");
    }
    return text;
}

}  // namespace

void write_manual(const Program& program, const std::string& folder) {
    const auto write = [&](const Command& command) {
        const std::string path = folder + "/" + page_name(program, command) + ".1";
        if (!(std::ofstream(path) << page(program, command) << std::flush))
            throw std::system_error(errno, std::generic_category(), "cannot write " + path);
    };
    write(program.command);
    for (const Command& subcommand : program.subcommands) write(subcommand);
}

}  // namespace anyverbs::cli
