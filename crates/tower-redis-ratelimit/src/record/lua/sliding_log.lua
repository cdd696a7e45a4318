-- The sliding log: a sorted set in which every score is zero, so that members sort by their bytes.
-- The first member is "\0" and the record, without slices. Each other one is an entry: "\1", then
-- its section's id, its time and its amount as big-endian doubles, which sort as numbers do.
-- A section keeps its sum in `used`, and in `at` a time that none of its entries is older than.
local algorithm = {}

local PAGE = 500
-- The most entries that a reply lists one by one.
local MAX_LISTED = 100

local function bound(section, time)
  return pack('>c2dd', '[\1', section.id, time)
end

-- Up to `count` entries from `from` on, and before `to`.
local function entries(section, from, to, count)
  return call('ZRANGEBYLEX', section.key, bound(section, from), bound(section, to), 'LIMIT', 0, count)
end

local function read_entry(member)
  local time, amount = unpack('>dd', member, 10)
  return time, amount
end

-- Changes the entry at `time` by `change`, but not below zero. Returns the change made.
local function change_entry(section, time, change)
  local old = time + section.window <= section.expires and entries(section, time, time + 1, 1)[1]
  local had = 0
  if old then
    had = select(2, read_entry(old))
    call('ZREM', section.key, old)
  end
  change = max(change, -had)
  if had + change > 0 then
    call('ZADD', section.key, '0', pack('>c1ddd', '\1', section.id, time, had + change))
  end
  return change
end

function storage.read(key)
  local members, foreign = read_own_type('ZRANGEBYLEX', key, '-', '+', 'LIMIT', '0', '1')
  if foreign or not members[1] then return nil, foreign end
  return sub(members[1], 2), string.byte(members[1]) ~= 0
end

function storage.write(key, old, value, _, ttl)
  if old then call('ZREM', key, '\0' .. old) end
  call('ZADD', key, '0', '\0' .. value)
  call('PEXPIRE', key, ttl)
end

function storage.discard(section)
  call('ZREMRANGEBYLEX', section.key, bound(section, 0), bound(section, NEVER))
end

-- The slices that stand for a section in a reply: enough of its oldest entries to tell when `cost`
-- will fit, and the rest as one lump at the time of the newest. Also returns the lump.
function storage.summary(section, cost)
  local slices, rest = {}, section.used
  for index, member in ipairs(entries(section, 0, NEVER, min(cost, MAX_LISTED))) do
    local time, amount = read_entry(member)
    slices[index], rest = pack('<dd', time, amount), rest - amount
  end
  if rest > 0 then slices[#slices + 1] = pack('<dd', section.expires - section.window, rest) end
  return concat(slices), rest
end

function algorithm.advance(section, clock)
  local first_live = clock - section.window + 1
  if section.used == 0 or section.at >= first_live then return end
  local count = 2
  repeat
    -- Pages grow, since usually one entry or two have expired.
    local page = entries(section, section.at, NEVER, count)
    local done = #page < count
    for _, member in ipairs(page) do
      local time, amount = read_entry(member)
      if time >= first_live then
        section.at, done = time, true
        break
      end
      section.used, section.at = section.used - amount, time + 1
    end
    count = min(count * 4, PAGE)
  until done
  call('ZREMRANGEBYLEX', section.key, bound(section, 0), bound(section, first_live))
  section.must_save = true
end

function algorithm.falls_to(section, _, target)
  local used, from = section.used, 0
  repeat
    local page = entries(section, from, NEVER, min(used - target, PAGE))
    for _, member in ipairs(page) do
      local time, amount = read_entry(member)
      used, from = used - amount, time + 1
      if used <= target then return time + section.window end
    end
  until #page == 0
  return section.expires
end

function algorithm.book(section, time, amount)
  change_entry(section, time, amount)
  section.at = section.used == amount and time or min(section.at, time)
  section.expires = max(section.expires, time + section.window)
end

function algorithm.credit(section, _, amount, from)
  return -change_entry(section, from, -amount)
end

-- A summary does not say which entries are missing, so the shortfall is booked newest first.
function algorithm.merge(section, remembered, clock)
  local live, missing = {}, -section.used
  for at = 1, #remembered.slices, 16 do
    local time, amount = unpack('<dd', remembered.slices, at)
    if time + section.window > clock then live[#live + 1], missing = { time, amount }, missing + amount end
  end
  for index = #live, 1, -1 do
    local amount = min(missing, live[index][2])
    charge(section, live[index][1], amount)
    missing = missing - amount
  end
end

