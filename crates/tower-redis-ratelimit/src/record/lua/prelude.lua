-- Calls, replies and records are runs of doubles that hold whole numbers. They go through `struct`
-- and never through text, which would cut them to 14 digits. Times are epoch microseconds.
local pack, unpack, sub, call = struct.pack, struct.unpack, string.sub, redis.call

local FORMAT = 1
-- A record outlives its usage by this much, so that most writes can leave the TTL alone.
local SLACK = 1000000

