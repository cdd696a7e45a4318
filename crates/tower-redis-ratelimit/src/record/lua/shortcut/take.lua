-- The commonest call, without tables or further closures: one `take` that fits, on a record that
-- holds the call's sections in the call's order and nothing else. It writes exactly what the general
-- code would, and leaves any other call to that code by returning nothing.
--
-- The algorithm supplies `step(stored, first, now, amount, window, limit, <section's head>)`, where
-- `first` is the position of the section's slices. It returns the section after the charge: its
-- expires, used, at, carry and count, the old slices that stay, and the last slice if `SLICED`.
local function shortcut(key, request, now, own_clock)
  local nonce, seen_generation, seen_version, quotas, _, window, limit, capacity, ends =
    unpack('<ddddddddd', request, 9)
  -- A head, the quotas and one operation.
  if quotas == 0 or #request ~= 104 + 32 * quotas then return end
  local op, cost, requests = unpack('<ddd', request, 49 + 32 * quotas)
  local amount = cost * requests
  if op ~= 1 or amount == 0 then return end

  local stored = pcall_redis('GET', key)
  local format, generation, version, updated, expires, reset_at, blocked_until, blocked_at, turn =
    FORMAT, nonce, 0, 0, 0, 0, 0, 0, 0
  -- An error is a table, whose length is zero.
  local size = stored and #stored or 72
  if stored then
    if size < 72 then return end
    format, generation, version, updated, expires, reset_at, blocked_until, blocked_at, turn =
      unpack('<ddddddddd', stored)
  end
  if format ~= FORMAT or updated > now or blocked_until > now or turn > now then return end
  if seen_generation ~= 0 and (generation ~= seen_generation or version < seen_version) then return end

  -- The first section is packed together with the head, since every string costs.
  local a, b, c, d, e, f, g, h, i
  local position, needed, later_sections = 73, 0, ''
  for index = 1, quotas do
    if index > 1 then window, limit, capacity, ends = unpack('<dddd', request, 17 + 32 * index) end
    local id, lasts, used, at, carry, count, first = window, 0, 0, 0, 0, 0, position
    if stored then
      if position + 47 > size then return end
      id, lasts, used, at, carry, count, first = unpack('<dddddd', stored, position)
      position = first + 16 * count
    end
    if ends ~= 0 or id ~= window or position > size + 1 then return end
    local kept, time, last
    lasts, used, at, carry, count, kept, time, last =
      step(stored, first, now, amount, window, limit, lasts, used, at, carry, count)
    if not lasts or used > capacity then return end
    if lasts > needed then needed = lasts end
    if index == 1 then
      a, b, c, d, e, f, g, h, i = id, lasts, used, at, carry, count, kept, time, last
    else
      later_sections = pack(SLICED and '<c0ddddddc0dd' or '<c0dddddd',
        later_sections, id, lasts, used, at, carry, count, kept, time, last)
    end
  end
  if position ~= size + 1 then return end

  local extend = needed > expires
  if extend then expires = needed + SLACK end
  local reply = pack(SLICED and '<ddddddddddddddddddc0dd' or '<dddddddddddddddddd', now, requests, now,
    FORMAT, generation, (version + amount) % VERSIONS, now, expires, reset_at, blocked_until, blocked_at, turn,
    a, b, c, d, e, f, g, h, i)
  if quotas > 1 then reply = reply .. later_sections end
  if extend or not own_clock then
    call('SET', key, sub(reply, 25), 'PX', math.ceil((expires - now) / 1000))
  else
    call('SET', key, sub(reply, 25), 'KEEPTTL')
  end
  return reply
end

