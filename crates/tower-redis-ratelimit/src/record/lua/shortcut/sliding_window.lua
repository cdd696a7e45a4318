-- The commonest call, without tables or closures: one `take` that fits, under one quota, on a
-- record that holds nothing else. It writes exactly what the general code would, and leaves any
-- other call to that code by returning nothing.
local function shortcut(key, request, now, own_clock)
  -- A head, one quota and one operation.
  if #request ~= 136 then return end
  local nonce, seen_generation, seen_version, _, _, window, _, capacity, ends, op, cost, count =
    unpack('<dddddddddddd', request, 9)
  local amount = cost * count
  if op ~= 1 or ends ~= 0 or amount == 0 then return end

  local stored = redis.pcall('GET', key)
  local generation, version, expires, reset_at, blocked_at, used, slices, kept
  local in_slice = amount
  if not stored then
    if seen_generation ~= 0 then return end
    generation, version, expires, reset_at, blocked_at, used, slices, kept = nonce, 0, 0, 0, 0, 0, 0, ''
  else
    -- An error is a table, whose length is zero.
    local size = #stored
    if size < 136 then return end
    local format, updated, blocked_until, turn, id, section_expires, oldest, oldest_amount
    format, generation, version, updated, expires, reset_at, blocked_until, blocked_at, turn,
      id, section_expires, used, _, _, slices, oldest, oldest_amount = unpack('<ddddddddddddddddd', stored)
    if format ~= FORMAT or id ~= window or size ~= 120 + 16 * slices
      or updated > now or blocked_until + turn ~= 0 or section_expires > now + window
      or (seen_generation ~= 0 and (generation ~= seen_generation or version < seen_version))
    then return end

    local first = 121
    while oldest + window <= now do
      used, slices, first = used - oldest_amount, slices - 1, first + 16
      if slices == 0 then break end
      oldest, oldest_amount = unpack('<dd', stored, first)
    end
    local newest, newest_amount = unpack('<dd', stored, size - 15)
    if newest >= now - now % ((window - window % 100) / 100) then
      in_slice, slices, size = amount + newest_amount, slices - 1, size - 16
    end
    kept = slices > 0 and sub(stored, first, size) or ''
  end
  if used + amount > capacity then return end

  local needed = now + window
  local extend = needed > expires
  if extend then expires = needed + SLACK end
  local reply = pack('<ddddddddddddddddddc0dd', now, count, now,
    FORMAT, generation, version + 1, now, expires, reset_at, 0, blocked_at, 0,
    window, needed, used + amount, 0, 0, slices + 1, kept, now, in_slice)
  if extend or not own_clock then
    call('SET', key, sub(reply, 25), 'PX', math.ceil((expires - now) / 1000))
  else
    call('SET', key, sub(reply, 25), 'KEEPTTL')
  end
  return reply
end

