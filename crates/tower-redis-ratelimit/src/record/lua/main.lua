-- Runs each key's call, and returns one reply for one key or a list of them for several.
local KEYS, ARGV = KEYS, ARGV
local redis_time, general, replies

for index = 1, #KEYS do
  local key, request = KEYS[index], ARGV[index]
  local time = unpack('<d', request)
  local own_clock = time == 0
  if own_clock then
    -- Read once: on some versions TIME advances within a script.
    if not redis_time then
      local parts = call('TIME')
      redis_time = parts[1] * 1000000 + parts[2]
    end
    time = redis_time
  end

  local reply = shortcut and shortcut(key, request, time, own_clock)
  if not reply then
    general = general or load_general()
    reply = general(key, request, time, own_clock)
  end
  if #KEYS == 1 then return reply end
  replies = replies or {}
  replies[index] = reply
end
return replies
