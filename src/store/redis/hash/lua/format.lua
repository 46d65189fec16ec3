-- The stored format and the pending changes. Both scripts include this file.
--
-- KEYS[1] is a hash with these fields, which docs/stored-format.md specifies:
--   "header"          the format version, the epoch, the clock and the last token
--   "state"           the rest of the header, which a legacy process neither reads nor writes
--   "members"         each process that may hold a key, with its lease duration
--   "m" + process id  what that member has reported
--   "p" + process id  that process's lease
--   a key's digest    one claim for each process that holds or requests the key, oldest first
--
-- Times are in microseconds. They must stay numbers, because `..` and `tostring` round them.

local HASH = KEYS[1]
local pack, unpack_at, min, max = struct.pack, struct.unpack, math.min, math.max

local MAGIC, VERSION = 'tower-lock', 1
local HEADER, HEADER_SIZE = '<c10Bdddddddddddc40', 139
local STATE, STATE_SIZE = '<dddd', 32
local REPORT, REPORT_SIZE = '<dddd', 32
local LEASE, LEASE_SIZE = '<I6I6ddd', 36
local CLAIM, CLAIM_SIZE = '<c8I6I4I4dI6I4I4I4dB', 57
local GRANT, DIGEST_SIZE = '<I6I4dd', 16
local SWEEP_PAGE_SIZE, IDLE_SWEEP_INTERVAL, BUSY_SWEEP_INTERVAL = 100, 250000, 2000

-- `store_claims` decreases this. At 0, the rest of the batch or of the sweep's page is skipped.
local work_budget = $WORK_BUDGET

-- The leases that `get_lease` has read, by process.
local leases = {}
-- For write_changes.lua: field and value pairs, fields, and channel and payload pairs. Each `nil`
-- preallocates a slot.
local pending_writes, pending_deletes, pending_notifications = { nil, nil, nil, nil }, { nil }, {}

local function raise_format_error(problem)
  error({ err = 'FOREIGN the hash ' .. KEYS[1] .. ' ' .. problem })
end
