-- Calls, replies and records are runs of doubles that hold whole numbers. They go through `struct`
-- and never through text, which would cut them to 14 digits. Times are epoch microseconds.
local pack, unpack, sub, call, pcall_redis = struct.pack, struct.unpack, string.sub, redis.call, redis.pcall

local FORMAT = 1
-- A record outlives its usage by this much, so that most writes can leave the TTL alone.
local SLACK = 1000000
-- A write raises a record's version by what it charges, and by one at least. So after a rollback,
-- new writes hide the loss only once they have made up for it. Wrapping round only causes a repair.
local VERSIONS = 2 ^ 52

