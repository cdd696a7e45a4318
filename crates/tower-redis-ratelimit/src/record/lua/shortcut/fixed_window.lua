-- The fixed window's step in `take.lua`.
local SLICED = false

local function step(_, _, now, amount, window, _, expires, used)
  if expires <= now then return now - math.fmod(now, window) + window, amount, 0, 0, 0 end
  return expires, used + amount, 0, 0, 0
end

