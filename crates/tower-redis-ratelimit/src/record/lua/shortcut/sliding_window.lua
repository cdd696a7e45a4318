-- The sliding window's step in `take.lua`.
local SLICED = true

local function step(stored, first, now, amount, window, _, expires, used, _, _, count)
  -- Something is booked ahead, so the new slice might not be the last.
  if expires > now + window then return end
  if expires <= now then return now + window, amount, 0, 0, 1, '', now, amount end

  local last = first + 16 * count - 16
  local time, held = unpack('<dd', stored, first)
  while time + window <= now do
    if first == last then return end
    used, count, first = used - held, count - 1, first + 16
    time, held = unpack('<dd', stored, first)
  end
  if first < last then time, held = unpack('<dd', stored, last) end
  if time < now - now % ((window - window % 100) / 100) then
    held, count, last = 0, count + 1, last + 16
  end
  return now + window, used + amount, 0, 0, count, first < last and sub(stored, first, last - 1) or '', now, held + amount
end

