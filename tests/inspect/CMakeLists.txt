anyverbs_add_pytest(inspect-command)
include(show.cmake)
