// The completion scripts. Each is a table of the options, and a fixed part that reads it.
#include "cli/completion.hpp"

#include <fmt/core.h>

#include <stdexcept>
#include <string_view>
#include <vector>

#include "settings/spelling.hpp"

namespace anyverbs::cli {
namespace {

using Kind = Values::Kind;

constexpr const char* bash_driver = R"bash(
# _anyverbs_offer TYPED KIND [WORD...]
_anyverbs_offer() {
    local typed=$1 kind=${2-} earlier='' paths IFS=$' \t\n'
    case $kind in
        file) compopt -o default ;;
        interface)
            paths=(/sys/class/net/*/)
            paths=("${paths[@]%/}")
            _anyverbs_offer "$typed" list "${paths[@]##*/}"
            ;;
        word | list)
            [[ $kind != list || $typed != *,* ]] || earlier=${typed%,*},
            mapfile -t COMPREPLY < <(compgen -P "$earlier" -W "${*:3}" -- "${typed#"$earlier"}")
            ;;
    esac
}

# _anyverbs_command INDEX: completes the command line that starts at that element of COMP_WORDS.
_anyverbs_command() {
    if declare -F _comp_command_offset >/dev/null; then
        local words=("${COMP_WORDS[@]}")  # It counts in its caller's words.
        _comp_command_offset "$1"
    elif declare -F _command_offset >/dev/null; then
        _command_offset "$1"
    else
        compopt -o default
        (($1 < COMP_CWORD)) || mapfile -t COMPREPLY < <(compgen -c -- "${COMP_WORDS[COMP_CWORD]}")
    fi
}

_anyverbs() {
    COMPREPLY=()
    # Bash splits words at '=' and ':' too. Join those pieces again.
    local line=${COMP_LINE:0:COMP_POINT} joined=() starts=() piece i
    for ((i = 0; i <= COMP_CWORD; i++)); do
        if [[ $i == 0 || $line == [[:space:]]* ]]; then joined+=('') starts+=("$i"); fi
        line=${line#"${line%%[![:space:]]*}"}
        piece=${line:0:${#COMP_WORDS[i]}}
        joined[-1]+=$piece
        line=${line:${#piece}}
    done

    local last=$((${#joined[@]} - 1)) typed=${joined[-1]} subcommand=''
    ((last < 2)) || subcommand=${joined[1]}
    local options=() operands=() command_after=''
    local -A values=() attached=()
    _anyverbs_define "$subcommand"

    local due='' seen=0 ended='' word
    for ((i = last < 2 ? 1 : 2; i <= last; i++)); do
        word=${joined[i]}
        if [[ -n $due ]]; then
            ((i == last)) || due=''
        elif [[ -z $ended && $word == -* ]]; then
            ((i < last)) || break
            [[ $word != -- ]] || ended=yes
            due=${values[$word]-}
        elif [[ $seen == "$command_after" ]]; then
            _anyverbs_command "${starts[i]}"
            return 0
        elif ((i < last)); then
            seen=$((seen + 1))
        fi
    done

    local offer=()
    if [[ -n $due ]]; then
        IFS=' ' read -ra offer <<<"$due"
    elif [[ $typed == --*=* ]]; then
        word=${typed%%=*} typed=${typed#*=}
        IFS=' ' read -ra offer <<<"${values[$word]-${attached[$word]-}}"
    elif [[ $typed == -* || (${#operands[@]} == 0 && -z $command_after) ]]; then
        offer=(word "${options[@]}")
    elif [[ $seen == 0 || ${operands[0]-} == list ]]; then
        offer=("${operands[@]}")
    fi
    _anyverbs_offer "$typed" "${offer[@]}"
}

complete -F _anyverbs anyverbs
)bash";

constexpr const char* zsh_driver = R"zsh(
# This file is either found in fpath, as the body of the function, or is given to eval or source.
if [[ ${funcstack[1]-} == _anyverbs ]]; then
    _anyverbs "$@"
else
    compdef _anyverbs anyverbs
fi
)zsh";

std::string spaced(const std::vector<std::string>& words) {
    std::string text;
    for (const std::string& word : words) text += (text.empty() ? "" : " ") + word;
    return text;
}

std::string in_quotes(std::string_view text) {
    std::string result = "'";
    for (const char letter : text) result += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
    return result + "'";
}

std::string bash_offer(const Values& values) {
    switch (values.kind) {
        case Kind::word: return "word " + spaced(values.words);
        case Kind::list: return "list " + spaced(values.words);
        case Kind::file: return "file";
        case Kind::interface: return "interface";
        default: return "unknown";
    }
}

std::string bash_case(const Command& command) {
    std::vector<std::string> names;
    std::string assignments;
    for (const Parameter& option : command.options) {
        names.push_back(option.name);
        if (option.placeholder.empty() && option.values.kind == Kind::unknown) continue;
        assignments += fmt::format("            {}[{}]={}\n", option.placeholder.empty() ? "attached" : "values",
                                   option.name, in_quotes(bash_offer(option.values)));
    }
    if (!command.operands.empty())
        assignments += fmt::format("            operands=({})\n", bash_offer(command.operands.front().values));
    if (command.takes_command) assignments += fmt::format("            command_after={}\n", command.takes_host ? 1 : 0);
    return fmt::format("        {})\n            options=({})\n{}            ;;\n", in_quotes(command.name),
                       spaced(names), assignments);
}

std::string bash_script(const Program& program) {
    Command first_word = program.command;
    first_word.name.clear();
    Values& names = first_word.operands.emplace_back().values;
    names.kind = Kind::word;
    std::string cases;
    for (const Command& subcommand : program.subcommands) {
        names.words.push_back(subcommand.name);
        cases += bash_case(subcommand);
    }
    return "# Completion of anyverbs for bash, written by `anyverbs completion bash`.\n\n"
           "_anyverbs_define() {\n    case $1 in\n" +
           bash_case(first_word) + cases + "    esac\n}\n" + bash_driver;
}

// For a field of a specification of _arguments.
std::string zsh_escaped(std::string_view text) {
    std::string result;
    for (const char letter : text) {
        if (std::string_view("[]:\\`$").find(letter) != std::string_view::npos) result += '\\';
        result += letter;
    }
    return result;
}

std::string zsh_action(const Values& values) {
    switch (values.kind) {
        case Kind::word: return "(" + spaced(values.words) + ")";
        case Kind::list: return "_sequence -d compadd - " + spaced(values.words);
        case Kind::file: return "_files";
        case Kind::interface: return "_sequence _net_interfaces";
        default: return " ";
    }
}

// Any option may be repeated.
std::vector<std::string> zsh_specifications(const Command& command) {
    std::vector<std::string> all;
    for (const Parameter& option : command.options) {
        const std::string help = zsh_escaped(option.help);
        const std::string action = zsh_action(option.values);
        if (!option.placeholder.empty()) {
            all.push_back(fmt::format("*{}=[{}]:{}:{}", option.name, help, zsh_escaped(option.placeholder), action));
        } else if (option.values.kind != Kind::unknown) {
            all.push_back(fmt::format("*{}=-[{}]::value:{}", option.name, help, action));
        } else {
            all.push_back(fmt::format("*{}[{}]", option.name, help));
        }
    }
    for (const Parameter& operand : command.operands) {
        all.push_back(fmt::format("{}:{}:{}", operand.values.kind == Kind::list ? "*" : "", operand.name,
                                  zsh_action(operand.values)));
    }
    if (command.takes_host) all.emplace_back(":HOST: ");
    if (command.takes_command) all.emplace_back("(-)*:::COMMAND:_normal");
    return all;
}

std::string zsh_call(std::string_view flags, const std::vector<std::string>& specifications, std::size_t indent) {
    std::string text = fmt::format("{:{}}_arguments {} :", "", indent, flags);
    for (const std::string& one : specifications) text += fmt::format(" \\\n{:{}}{}", "", indent + 4, in_quotes(one));
    return text;
}

std::string zsh_script(const Program& program) {
    std::vector<std::string> first = zsh_specifications(program.command);
    first.insert(first.end(), {"(-):SUBCOMMAND:->name", "(-)*::ARGUMENT:->arguments"});
    std::string names;
    std::string cases;
    for (const Command& subcommand : program.subcommands) {
        names += fmt::format("        {}\n", in_quotes(subcommand.name + ":" + subcommand.summary));
        cases +=
            fmt::format("        ({})\n{}\n            ;;\n", subcommand.name,
                        zsh_call(subcommand.takes_command ? "-S -A '-*'" : "-S", zsh_specifications(subcommand), 12));
    }
    return fmt::format(R"zsh(#compdef anyverbs
# Completion of anyverbs for zsh, written by `anyverbs completion zsh`.

_anyverbs() {{
    local curcontext=$curcontext state state_descr line
    local -A opt_args
    local -a subcommands=(
{}    )
{} && return
    if [[ $state == name ]]; then
        _describe subcommand subcommands
        return
    fi
    [[ $state == arguments ]] || return
    curcontext=${{curcontext%:*:*}}:anyverbs-$words[1]:
    case $words[1] in
{}    esac
}}
{})zsh",
                       names, zsh_call("-C", first, 4), cases, zsh_driver);
}

}  // namespace

std::string completion_script(const Program& program, const std::string& shell) {
    if (settings::folded(shell) == "bash") return bash_script(program);
    if (settings::folded(shell) == "zsh") return zsh_script(program);
    throw std::invalid_argument("there is no completion for '" + shell + "': use bash or zsh." +
                                settings::suggestion(shell, {shells.begin(), shells.end()}));
}

}  // namespace anyverbs::cli
