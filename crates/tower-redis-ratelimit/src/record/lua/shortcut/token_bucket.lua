-- The token bucket's step in `take.lua`, for a bucket without leases.
local SLICED = false

local function step(_, _, now, amount, window, limit, expires, used, at, carry, leases)
  if leases > 0 or limit == 0 then return end
  local parts = (now - at) * limit + carry
  local tokens = math.floor(parts / window)
  if expires <= now or tokens >= used then
    used, carry = amount, 0
  else
    used, carry = used - tokens + amount, math.floor(parts - tokens * window)
  end
  local lasts = math.ceil((used * window - carry) / limit)
  -- The general code bounds these. A year is well within its bound.
  if carry < 0 or lasts < 1 or lasts > 365 * 86400e6 then return end
  return now + lasts, used, now, carry, 0
end

