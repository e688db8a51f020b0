# Shared by the command, the core and nothing else: the one thing both halves of the stack know.
add_library(anyverbs-settings OBJECT fault_names.cpp fault_rule.cpp network.cpp quantities.cpp run_record.cpp
                                     settings.cpp)
set_target_properties(anyverbs-settings PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
