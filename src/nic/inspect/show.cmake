target_sources(anyverbs-nic PRIVATE
    ../roce/recorded_medium.cpp
    capture.cpp
    capture/connections.cpp
    capture/file.cpp
    capture/frames.cpp
    capture/segment.cpp
    status.cpp
)
