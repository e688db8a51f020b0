target_sources(anyverbs-nic PRIVATE
    flow_rule.cpp headers.cpp offloads.cpp rss.cpp)
