#include "cli/top_terminal.hpp"

#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <string>

namespace anyverbs::cli {
namespace {

// The alternate screen, and the cursor.
constexpr std::string_view enter_codes = "\x1b[?1049h\x1b[?25l";
constexpr std::string_view leave_codes = "\x1b[?25h\x1b[?1049l";
constexpr std::array handled_signals{SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH};

// Signal handlers need these.
termios usual_mode;
bool has_keys = false;

void put(std::string_view text) {
    while (!text.empty()) {
        const ssize_t written = write(STDOUT_FILENO, text.data(), text.size());
        if (written < 0 && errno != EINTR) return;
        text.remove_prefix(std::max<ssize_t>(written, 0));
    }
}

void take_screen() {
    termios mode = usual_mode;
    mode.c_lflag &= ~static_cast<tcflag_t>(ICANON | ECHO);
    mode.c_cc[VMIN] = 1;
    mode.c_cc[VTIME] = 0;
    if (has_keys) tcsetattr(STDIN_FILENO, TCSANOW, &mode);
    put(enter_codes);
}

void give_screen_back() {
    put(leave_codes);
    if (has_keys) tcsetattr(STDIN_FILENO, TCSANOW, &usual_mode);
}

void on_signal(int number);

void handle(int number, void (*handler)(int)) {
    struct sigaction action {};
    action.sa_handler = handler;
    action.sa_flags = SA_NODEFER | SA_RESTART;
    sigaction(number, &action, nullptr);
}

void on_signal(int number) {
    if (number == SIGWINCH) return;  // It only has to end a wait.
    const int saved_errno = errno;
    give_screen_back();
    if (number == SIGINT) _exit(EXIT_SUCCESS);
    handle(number, SIG_DFL);
    sigset_t this_one;  // ThreadSanitizer blocks it in a handler, despite SA_NODEFER.
    sigemptyset(&this_one);
    sigaddset(&this_one, number);
    sigprocmask(SIG_UNBLOCK, &this_one, nullptr);
    raise(number);  // Returns only from a stop.
    handle(number, on_signal);
    take_screen();
    errno = saved_errno;
}

}  // namespace

Terminal::Terminal() : keys_(tcgetattr(STDIN_FILENO, &usual_mode) == 0 ? STDIN_FILENO : -1) {
    has_keys = keys_ >= 0;
    for (const int number : handled_signals) handle(number, on_signal);
    take_screen();
}

Terminal::~Terminal() {
    give_screen_back();
    for (const int number : handled_signals) handle(number, SIG_DFL);
}

bool Terminal::is_present() {
    const char* kind = std::getenv("TERM");
    return isatty(STDOUT_FILENO) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

Window Terminal::window() const {
    winsize size{};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    return size.ws_row != 0 && size.ws_col != 0 ? Window{size.ws_row, size.ws_col} : Window{24, 80};
}

// Each line is erased just before it is written: erasing after a full one would take its last character.
void Terminal::draw(std::string_view text) const {
    const std::size_t rows = std::ranges::count(text, '\n') + 1;
    std::string screen = "\x1b[H\x1b[K";
    for (const char letter : text) screen += letter == '\n' ? "\r\n\x1b[K" : std::string(1, letter);
    put(rows < window().rows ? screen + "\r\n\x1b[J" : screen);
}

Terminal::Event Terminal::wait_until(std::chrono::steady_clock::time_point deadline) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now()).count();
    pollfd input{keys_, POLLIN, 0};
    const int ready = left > 0 ? poll(&input, 1, static_cast<int>(left)) : 0;
    if (ready <= 0) return ready == 0 ? Event::deadline : Event::redraw;
    char key = 0;
    return read(keys_, &key, 1) != 1 || key == 'q' || key == 'Q' ? Event::quit : Event::redraw;
}

}  // namespace anyverbs::cli
