// The suite of tests in which one process acts for another that is stopped.
#pragma once

#include <gtest/gtest.h>

#include "confinement.hpp"

namespace anyverbs::test {

class Stopped : public testing::Test {
    void SetUp() override {
        if (!direct_copy_works()) GTEST_SKIP() << "acting for a stopped peer needs process_vm_writev";
    }
};

}  // namespace anyverbs::test
