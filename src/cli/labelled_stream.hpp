// Passes on what a program writes to a pipe, in whole lines that each begin with a label.
#pragma once

#include <string>

namespace anyverbs::cli {

class LabelledStream {
public:
    // `target` is a descriptor of ours.
    LabelledStream(std::string label, int target);
    LabelledStream(const LabelledStream&) = delete;
    LabelledStream& operator=(const LabelledStream&) = delete;
    ~LabelledStream();

    // In the program's process: makes the pipe its `target`.
    void connect() const;
    // In ours, once the program has been started.
    void let_go_of_other_end();

    // Negative once it has ended.
    [[nodiscard]] int descriptor() const { return reading_; }
    // Takes some of what is there. False if there was nothing.
    bool pump();
    // Passes on what is left, and closes the pipe.
    void finish();

private:
    void pass_on(bool partial_line_too);

    std::string label_;
    std::string unfinished_;
    int target_;
    int reading_ = -1;
    int writing_ = -1;
};

}  // namespace anyverbs::cli
