-- The operations, and the run of one call on one record. `op.rs` describes each operation.
local DONE, LOST, FOREIGN = 0, -1, -2
-- A lease takes at most one part in this many of what remains.
local LEASE_SHARE = 10

-- How much fits every quota now. It is negative while blocked, in debt or behind waiting requests.
local function room(record)
  if max(record.turn, record.blocked_until) > record.now then return -1 end
  local least = NEVER
  for _, section in ipairs(record.named) do least = min(least, section.capacity - section.used) end
  return least
end

local function ready_at(record, cost)
  local ready = max(record.clock, record.blocked_until)
  for _, section in ipairs(record.named) do
    local target = section.capacity - cost
    if target < 0 then return NEVER end
    if section.used > target then
      ready = max(ready, min(section.expires, section.rule.falls_to(section, record.clock, target)))
    end
  end
  return ready
end

local function force(record, amount)
  for _, section in ipairs(record.named) do charge(section, record.clock, amount) end
  seal(record)
end

local function take(record, cost, count, wait)
  record.largest_cost = max(record.largest_cost, cost)
  local free = room(record)
  local granted = free >= cost * count and count or free < cost and 0 or floor(free / cost)
  if granted > 0 then force(record, granted * cost) end
  if granted == count then return granted, record.now end
  local ready = ready_at(record, cost)
  if wait == 0 or ready == NEVER or ready - record.now > wait then return granted, ready end
  record.turn = ready
  advance(record, ready)
  force(record, cost)
  return 1, ready
end

local function lease(record, want, life)
  local granted = min(want, floor(room(record) / LEASE_SHARE))
  if granted < 2 then return end
  local ends = record.now + life
  for _, section in ipairs(record.named) do
    if section.rule == counter then ends = min(ends, window_end(section, record.now)) end
  end
  for _, section in ipairs(record.named) do section.rule.hold(section, record.now, granted, ends) end
  seal(record)
  return granted, ends
end

local function release(record, unspent, spent, ends, age, reset_at)
  if reset_at < record.reset_at then return end
  for _, section in ipairs(record.named) do
    section.rule.release(section, record.clock, unspent, spent, ends, min(ends, record.now - age))
  end
  seal(record)
end

local function give_back(record, amount, from, to, level, reset_at, only)
  if reset_at < record.reset_at then return end
  for index, section in ipairs(record.named) do
    if only == 0 or only == index then refund(section, record.clock, amount, from, to, level) end
  end
  seal(record)
end

local function raise(record, used)
  for _, section in ipairs(record.named) do charge(section, record.clock, used - section.used) end
  seal(record)
end

local function set_block(record, blocked_until)
  record.blocked_until, record.blocked_at = blocked_until, max(record.now, record.blocked_at + 1)
  seal(record)
end

local function reset(record)
  clear_usage(record)
  record.turn, record.reset_at = 0, max(record.now, record.reset_at + 1)
  record.clock = record.now
  -- The reset must stay on record for as long as an instance could bring older usage back.
  for _, section in ipairs(record.named) do
    section.at, record.needed = 0, max(record.needed or 0, record.now + section.window)
  end
  advance(record, record.now)
  set_block(record, 0)
end

local operations = {
  take, lease, release, give_back, force, raise, reset,
  function(record, span) set_block(record, max(record.blocked_until, record.now + span)) end,
  function(record) set_block(record, 0) end,
  function() end,
}

local function run(key, request, time, own_clock)
  local nonce, seen_generation, seen_version, quotas, ops, at = unpack('<ddddd', request, 9)
  local stored, foreign = storage.read(key)
  local record = not foreign and parse(key, stored or pack('<ddddddddd', FORMAT, 0, 0, 0, 0, 0, 0, 0, 0), 1)
  if not record then return pack('<d', FOREIGN) end

  -- Nothing runs on a record that has lost writes until the caller sends what it remembers.
  local rolled_back = record.generation == seen_generation and record.version < seen_version
  local lost = rolled_back or (seen_generation ~= 0 and record.generation ~= seen_generation)
  local remembered = lost and parse(key, request, at + 32 * quotas + 56 * ops)
  if lost and not remembered then return pack('<d', LOST) end

  record.now, record.largest_cost = max(time, record.updated), 1
  for _ = 1, quotas do
    open(record, key, unpack('<dddd', request, at))
    at = at + 32
  end
  advance(record, max(record.now, record.turn))
  if remembered then repair(record, remembered) end

  local reply = { pack('<dd', DONE, record.now) }
  for index = 1, ops do
    local granted, when = operations[unpack('<d', request, at)](record, unpack('<dddddd', request, at + 8))
    reply[index + 1], at = pack('<dd', granted or 0, when or 0), at + 56
  end

  local value = stored
  if record.changed then
    -- A new generation also tells the other instances, whose versions this one may overtake.
    if rolled_back or not stored then record.generation = nonce end
    value = save(record, key, stored, time, own_clock)
  end
  reply[ops + 2] = storage.summary and encode(record, record.largest_cost) or value or encode(record)
  return concat(reply)
end

