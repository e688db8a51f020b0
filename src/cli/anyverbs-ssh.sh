#!/bin/sh
# `anyverbs ssh`, for launchers that take only one word as their remote shell.
exec "$(dirname "$(readlink -f "$0")")/anyverbs" ssh "$@"
