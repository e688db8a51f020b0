# What both halves of the stack know: the core below the verbs ABI, and the command and the benchmark above it.
add_library(anyverbs-settings OBJECT
    collection.cpp count_record.cpp fault_names.cpp fault_rule.cpp liberties.cpp network.cpp quantities.cpp
    run_record.cpp settings.cpp shared_rules.cpp suppressions.cpp)
set_target_properties(anyverbs-settings PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
